"""An ONNX graph on a device, run through IO binding so that large tensors stay there."""

import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import onnxruntime as ort
from onnxruntime import OrtValue

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.onnx import cuda_provider as cuda
from logitree_nodes.backends.onnx import webgpu
from logitree_nodes.backends.onnx.weights import lend_copies
from logitree_nodes.kernels.loader import library
from logitree_nodes.runtime.arrays import Array
from logitree_nodes.runtime.node import ModelError

ONNX_TYPES = {"float32": 1, "float16": 10, "bfloat16": 16}
_DTYPES = {"float": "float32", "double": "float64"}  # numpy names the others as ONNX does.
Inputs: TypeAlias = Mapping[str, Array | OrtValue]
T = TypeVar("T")


class Port(NamedTuple):
    """An input or an output. A size that may vary is a name, or None."""

    dtype: str
    shape: list[int | str | None]


class Session:
    def __init__(
        self,
        graph: Path | bytes,
        device: Device,
        *,
        exact: bool = False,
        rewritten: bytes | None = None,
        launches: bool = False,
    ) -> None:
        """A `rewritten` graph runs in place of the file's, with its weights. It may have nodes that
        launch CUDA kernels."""
        self.device, provider, options = device, _provider(device), _options(device, launches)
        settings = cuda.options(device.index, exact=exact) if device.kind == "cuda" else {}
        self._turn = webgpu.TURN if device.kind == "webgpu" else nullcontext()
        try:
            if isinstance(graph, Path):
                folder = "session.model_external_initializers_file_folder_path"
                if rewritten:
                    options.add_session_config_entry(folder, str(graph.parent))
                if device.kind == "cpu" and device.swappable:
                    self._weights = lend_copies(graph, options)
            providers = None if device.kind == "webgpu" else [(provider, settings)]
            with self._turn:
                self.runtime = self._own(
                    ort.InferenceSession(rewritten or graph, options, providers, enable_fallback=0)
                )
        except Exception as error:  # ONNX Runtime's errors have no common base.
            name = graph if isinstance(graph, Path) else "a graph"
            raise ModelError(
                f"cannot load {name} on {device} ({str(error).strip()}): unless memory is short, "
                "export or build the model again"
            ) from error
        if provider not in self.runtime.get_providers():
            raise ModelError(f"ONNX Runtime did not start its {provider}: its log above says why")
        self.inputs = {arg.name: _port(arg) for arg in self.runtime.get_inputs()}
        self.outputs = {arg.name: _port(arg) for arg in self.runtime.get_outputs()}

    def run(
        self, inputs: Inputs, *outputs: str, into: Mapping[str, OrtValue] | None = None
    ) -> list[Array]:
        """Other outputs are written `into` the given tensors. Inputs that it lacks are left out."""
        with self._turn:
            return _arrays(self._ended(inputs, outputs, into or {}), len(outputs))

    def run_on_device(self, inputs: Inputs, name: str) -> OrtValue:
        with self._turn:
            return self._own(self._ended(inputs, [name], {}).get_outputs()[0])

    def _own(self, owner: T) -> T:
        if self.device.kind == "webgpu":
            webgpu.free_in_turn(owner)
        return owner

    def _ended(
        self, inputs: Inputs, outputs: Sequence[str], into: Mapping[str, OrtValue]
    ) -> ort.IOBinding:
        binding = self._own(self.runtime.io_binding())
        for name in inputs.keys() & self.inputs.keys():
            if isinstance(value := inputs[name], np.ndarray):
                binding.bind_cpu_input(name, np.require(value, requirements="C"))
            else:
                binding.bind_ortvalue_input(name, value)
        for name in outputs:
            binding.bind_output(name, self.device.kind, self.device.index)
        for name, value in into.items():
            binding.bind_ortvalue_output(name, value)
        self.runtime.run_with_iobinding(binding)
        return binding


def in_place(tensors: Mapping[str, OrtValue]) -> dict[str, OrtValue]:
    """The outputs that update these inputs. The same tensor in and out makes a graph copy none."""
    return {f"{name}.out": tensor for name, tensor in tensors.items()}


def cause(error: BaseException) -> str:
    """What ONNX Runtime says, without the C++ signatures around it."""
    text = str(error.__cause__ or error).strip()
    brief = re.search(r"CUDA (failure|error) [^;]+|(?<=Status Message: ).+", text)
    return (
        brief[0] if brief else (text or repr(error)).splitlines()[0].rpartition(" : ")[2]
    ).strip(" .")


def _arrays(binding: ort.IOBinding, count: int) -> list[Array]:
    results = binding.get_outputs_as_ortvaluevector()
    return [results[at].numpy() for at in range(count)]


def _provider(device: Device) -> str:
    return {"cuda": cuda.PROVIDER, "webgpu": webgpu.PROVIDER}.get(
        device.kind, "CPUExecutionProvider"
    )


def _options(device: Device, launches: bool) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = device.threads
    options.enable_mem_pattern = False  # It keeps a plan per shape, and ours never repeat.
    options.log_severity_level = 4  # We raise its errors, and users cannot act on its warnings.
    # The trunk, the head and the reducer take turns, so none may spin once it is done.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Weights stay out of the arena, which grows by doubling.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    # Standard bodies unpack their weights as they load, and a head's may be past the usual limit.
    limit = "optimization.constant_folding_max_output_size_in_bytes"
    options.add_session_config_entry(limit, str(1 << 40))
    if device.isa:
        options.add_session_config_entry("logitree.isa", device.isa)
        options.add_session_config_entry("logitree.threads", str(device.threads))
    if launches:
        options.add_session_config_entry("logitree.launches", _provider(device))
    if device.isa or launches:
        options.register_custom_ops_library(str(library().path))
    if device.kind == "webgpu":
        webgpu.add(options, device.index)
    return options


def _port(arg: ort.NodeArg) -> Port:
    name = arg.type.removeprefix("tensor(").removesuffix(")")
    return Port(_DTYPES.get(name, name), arg.shape)
