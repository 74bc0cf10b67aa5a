"""Queues a lowered graph, on tensors that are on the GPU already.

ONNX Runtime's own copies would wait for all that is queued, and so would the end of its run.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import onnxruntime as ort

from logitree_nodes.backends.cuda.driver import Buffer
from logitree_nodes.backends.cuda.staging import Placed
from logitree_nodes.backends.device import Device
from logitree_nodes.backends.onnx.pool import POOLS
from logitree_nodes.backends.onnx.session import Session
from logitree_nodes.graphs.graph import data_type

_NO_WAIT = ort.RunOptions()
_NO_WAIT.add_run_config_entry("disable_synchronize_execution_providers", "1")
_onnx_type = cache(lambda dtype: int(data_type(dtype)))


class Lowered(NamedTuple):
    graph: bytes
    buffers: list[Buffer]  # The kernels' weights.


class Runner:
    def __init__(self, lowered: Lowered, device: Device, stored: Path | None = None) -> None:
        """ONNX Runtime's own operators find their weights beside the `stored` graph."""
        self.session = Session(stored or b"", device, rewritten=lowered.graph, launches=True)
        self._buffers = lowered.buffers
        self.inputs = [name for name in self.session.inputs if not name.startswith(POOLS)]
        self._results = [name for name in self.session.outputs if not name.startswith(POOLS)]
        self._where = device.kind, device.index
        self.use({})

    def use(self, pools: Mapping[str, Placed]) -> None:
        """For all later runs. A graph updates a pool in place."""
        self._binding, self._pools = self.session.runtime.io_binding(), pools
        self._bind_results()
        for name in pools.keys() & self.session.inputs.keys():
            self._binding.bind_input(name, *self._where, *_described(pools[name]))
            if f"{name}.out" in self.session.outputs:
                self._binding.bind_output(f"{name}.out", *self._where, *_described(pools[name]))

    def queue(self, inputs: Mapping[str, Placed]) -> list[ort.OrtValue]:
        """The outputs that are no pools, which last until the next run."""
        for name, placed in inputs.items():
            self._binding.bind_input(name, *self._where, *_described(placed))
        self._bind_results()
        self.session.runtime.run_with_iobinding(self._binding, _NO_WAIT)
        outputs = self._binding.get_outputs_as_ortvaluevector()
        return [ort.OrtValue(outputs[at]) for at in range(len(self._results))]

    def _bind_results(self) -> None:
        for name in self._results:
            self._binding.bind_output(name, *self._where)


def _described(placed: Placed) -> tuple[int, list[int], int]:
    return _onnx_type(placed.tensor.dtype), list(placed.shape), placed.tensor.address
