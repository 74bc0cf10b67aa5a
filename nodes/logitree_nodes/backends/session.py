"""An ONNX graph on a device, run through IO binding so that large tensors stay there."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from logitree_nodes.backends.device import Device
from logitree_nodes.kernels.loader import library
from logitree_nodes.runtime.arrays import Array
from logitree_nodes.runtime.node import ModelError

_DTYPES = {"float": "float32", "double": "float64"}  # numpy names the others as ONNX does.


class Port(NamedTuple):
    """An input or an output. A size that may vary is a name, or None."""

    dtype: str
    shape: list[int | str | None]


class Session:
    def __init__(self, graph: Path | bytes, device: Device) -> None:
        self._device = device
        provider, _ = device.provider
        try:
            self._session = ort.InferenceSession(
                graph, _options(device), [device.provider], enable_fallback=0
            )
        except Exception as error:  # ONNX Runtime's errors have no common base.
            name = graph if isinstance(graph, Path) else "a graph"
            raise ModelError(
                f"cannot load {name} on {device} ({str(error).strip()}): unless memory is short, "
                "export or build the model again"
            ) from None
        if provider not in self._session.get_providers():
            raise ModelError(f"ONNX Runtime did not start its {provider}: its log above says why")
        self.inputs = {arg.name: _port(arg) for arg in self._session.get_inputs()}
        self.outputs = {arg.name: _port(arg) for arg in self._session.get_outputs()}

    def run(
        self,
        inputs: Mapping[str, Array | ort.OrtValue],
        *fetched: str,
        into: Mapping[str, ort.OrtValue] | None = None,
    ) -> list[Array]:
        """Copies the `fetched` outputs to the host, and writes others `into` the given tensors."""
        binding = self._bind(inputs)
        for name in fetched:
            binding.bind_output(name)
        for name, value in (into or {}).items():
            binding.bind_ortvalue_output(name, value)
        self._session.run_with_iobinding(binding)
        results = binding.get_outputs_as_ortvaluevector()
        return [results[at].numpy() for at in range(len(fetched))]

    def run_on_device(self, inputs: Mapping[str, Array | ort.OrtValue], name: str) -> ort.OrtValue:
        """One output, which stays where it was computed."""
        binding = self._bind(inputs)
        binding.bind_output(name, self._device.kind, self._device.index)
        self._session.run_with_iobinding(binding)
        return binding.get_outputs()[0]

    def _bind(self, inputs: Mapping[str, Array | ort.OrtValue]) -> ort.IOBinding:
        binding = self._session.io_binding()
        for name, value in inputs.items():
            if isinstance(value, np.ndarray):
                binding.bind_cpu_input(name, np.require(value, requirements="C"))
            else:
                binding.bind_ortvalue_input(name, value)
        return binding


def _options(device: Device) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = device.threads
    options.enable_mem_pattern = False  # It keeps a plan per shape, and ours never repeat.
    options.log_severity_level = 3  # Its warnings are about graphs, which users cannot act on.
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
    return options


def _port(arg: ort.NodeArg) -> Port:
    name = arg.type.removeprefix("tensor(").removesuffix(")")
    return Port(_DTYPES.get(name, name), arg.shape)
