"""An ONNX graph on a device, run through IO binding so that large tensors stay there."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import onnxruntime as ort

from logitree_nodes.backends import cuda, webgpu
from logitree_nodes.backends.device import Device
from logitree_nodes.backends.weights import lend_copies
from logitree_nodes.kernels.loader import library
from logitree_nodes.runtime.arrays import Array
from logitree_nodes.runtime.node import ModelError

ONNX_TYPES = {"float32": 1, "float16": 10, "bfloat16": 16}
_DTYPES = {"float": "float32", "double": "float64"}  # numpy names the others as ONNX does.
_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": cuda.PROVIDER, "webgpu": webgpu.PROVIDER}

_NO_WAIT = ort.RunOptions()
_NO_WAIT.add_run_config_entry("disable_synchronize_execution_providers", "1")


class Port(NamedTuple):
    """An input or an output. A size that may vary is a name, or None."""

    dtype: str
    shape: list[int | str | None]


class View:
    """The start of a tensor, in another shape."""

    def __init__(self, whole: ort.OrtValue, shape: Sequence[int]) -> None:
        self._whole, self._shape = whole, list(shape)
        self.layout = whole.element_type(), self._shape, whole.data_ptr()

    def shape(self) -> list[int]:
        return self._shape

    def numpy(self) -> Array:
        return (
            np.asarray(self._whole.numpy()).ravel()[: math.prod(self._shape)].reshape(self._shape)
        )


Tensor: TypeAlias = ort.OrtValue | View


class Call:
    """One run, in steps. A copy to or from a GPU waits for all that it has been given, so a pass
    does its uploads first, then starts its calls, and fetches their results last."""

    def __init__(
        self,
        session: "Session",
        inputs: Mapping[str, Array | Tensor],
        outputs: Sequence[str],
        into: Mapping[str, Tensor],
    ) -> None:
        self._session, self._outputs = session.runtime, len(outputs)
        self._where = session.device.kind, session.device.index
        self._binding = binding = session.runtime.io_binding()
        self._arrays: dict[str, Array] = {}
        self._late: dict[str, Tensor] = {}  # To bind these copies them, so they must be ready.
        for name, value in inputs.items():
            if isinstance(value, np.ndarray):
                self._arrays[name] = np.require(value, requirements="C")
            elif name in session.read_by_host:
                self._late[name] = value
            else:
                self._bind(name, value)
        for name in outputs:
            binding.bind_output(name, *self._where)
        for name, value in into.items():
            if isinstance(value, View):
                binding.bind_output(name, *self._where, *value.layout)
            else:
                binding.bind_ortvalue_output(name, value)

    def upload(self) -> None:
        for name, array in self._arrays.items():
            self._binding.bind_cpu_input(name, array)

    def start(self, *, wait: bool = False) -> None:
        for name, value in self._late.items():
            self._bind(name, value)
        self._session.run_with_iobinding(self._binding, None if wait else _NO_WAIT)

    def _bind(self, name: str, value: Tensor) -> None:
        if isinstance(value, View):
            self._binding.bind_input(name, *self._where, *value.layout)
        else:
            self._binding.bind_ortvalue_input(name, value)

    def held(self) -> ort.OrtValue:
        """The first output, where it was computed."""
        return self._binding.get_outputs()[0]

    def fetch(self) -> list[Array]:
        results = self._binding.get_outputs_as_ortvaluevector()
        return [results[at].numpy() for at in range(self._outputs)]


class Session:
    def __init__(
        self,
        graph: Path | bytes,
        device: Device,
        *,
        exact: bool = False,
        settings: Mapping[str, str] | None = None,
    ) -> None:
        self.device, provider, options = device, _PROVIDERS[device.kind], _options(device)
        for key, value in (settings or {}).items():
            options.add_session_config_entry(key, value)
        providers = {
            "cpu": [provider],
            "cuda": [(provider, cuda.options(device.index, exact=exact))],
        }
        try:
            if isinstance(graph, Path) and device.kind == "cpu" and device.swappable:
                self._weights = lend_copies(graph, options)
            self.runtime = ort.InferenceSession(
                graph, options, providers.get(device.kind), enable_fallback=0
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
        places = zip(self.inputs, self.runtime.get_input_memory_infos(), strict=True)
        self.read_by_host = {name for name, place in places if place.name == "Cpu"}
        self.outputs = {arg.name: _port(arg) for arg in self.runtime.get_outputs()}

    def call(
        self,
        inputs: Mapping[str, Array | Tensor],
        *outputs: str,
        into: Mapping[str, Tensor] | None = None,
    ) -> Call:
        """Other outputs are written `into` the given tensors. Inputs that it lacks are left out."""
        taken = {name: value for name, value in inputs.items() if name in self.inputs}
        return Call(self, taken, outputs, into or {})

    def run(
        self,
        inputs: Mapping[str, Array | Tensor],
        *outputs: str,
        into: Mapping[str, Tensor] | None = None,
    ) -> list[Array]:
        return _ended(self.call(inputs, *outputs, into=into)).fetch()

    def run_on_device(self, inputs: Mapping[str, Array | Tensor], name: str) -> ort.OrtValue:
        return _ended(self.call(inputs, name)).held()


def in_place(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The outputs that update these inputs. The same tensor in and out makes a graph copy none."""
    return {f"{name}.out": tensor for name, tensor in tensors.items()}


def cause(error: BaseException) -> str:
    """What ONNX Runtime says, without the C++ signatures around it."""
    text = str(error.__cause__ or error).strip()
    brief = re.search(r"CUDA (failure|error) [^;]+|(?<=Status Message: ).+", text)
    return (brief[0] if brief else text.splitlines()[0].rpartition(" : ")[2]).strip(" .")


def _ended(call: Call) -> Call:
    call.upload()
    call.start(wait=True)
    return call


def _options(device: Device) -> ort.SessionOptions:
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
        options.register_custom_ops_library(str(library().path))
    if device.kind == "webgpu":
        webgpu.add(options, device.index)
    return options


def _port(arg: ort.NodeArg) -> Port:
    name = arg.type.removeprefix("tensor(").removesuffix(")")
    return Port(_DTYPES.get(name, name), arg.shape)
