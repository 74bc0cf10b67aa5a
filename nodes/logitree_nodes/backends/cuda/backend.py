"""The `Backend` of a build for CUDA. A pass is queued whole, and is waited for only once."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

from onnxruntime import OrtValue

from logitree_nodes.backends.cuda import driver
from logitree_nodes.backends.cuda.driver import Buffer, OutOfMemory
from logitree_nodes.backends.cuda.gpu import gpu_at
from logitree_nodes.backends.cuda.lowering import lower
from logitree_nodes.backends.cuda.metadata import AttentionMetadata
from logitree_nodes.backends.cuda.program import Tensor, itemsize
from logitree_nodes.backends.cuda.runner import Runner
from logitree_nodes.backends.cuda.staging import Placed, Staging
from logitree_nodes.backends.device import Device
from logitree_nodes.backends.onnx.pool import Pool
from logitree_nodes.backends.onnx.reducer import make_reducer
from logitree_nodes.backends.onnx.tiles import Tiling
from logitree_nodes.engine.backend import ModelInput, Reading, Results
from logitree_nodes.runtime import digests
from logitree_nodes.runtime.arrays import Array, Floats
from logitree_nodes.runtime.card import GRAPH_FILES, Card
from logitree_nodes.runtime.node import ModelError
from logitree_nodes.scoring.summary import Summary

_Pending = tuple[Floats, Callable[[], Summary]]
_PASSES = 3  # One runs, one is queued, and one is being handed out.


class CudaBackend:
    overlaps = True

    def __init__(self, folder: Path, card: Card, device: Device) -> None:
        digests.check(folder, *GRAPH_FILES)
        self._gpu, self._depth = gpu_at(device.index), card.hidden_size
        self._gpu.enter()
        try:
            self._trunk, self._rest, self._head = lower(folder, self._gpu, device)
        except OutOfMemory:
            raise ModelError(
                f"{device} has no room for the model's weights: free it, or use 16 bits"
            ) from None
        self._stagings = deque(Staging(self._gpu) for _ in range(_PASSES))
        self.pool = Pool(self._trunk.session, device)
        self.slot_bytes, self.state_bytes = self.pool.slot_bytes, self.pool.state_bytes
        profile = device.profile
        self.head_rows = profile.pass_tokens if self._head else profile.head_rows(card.vocabulary)
        # These serve only the operators that have given way to their standard bodies.
        self._tiling = Tiling(profile, card.head_size, self.pool.gathered_bytes)
        self._reducer = make_reducer(device, "float32")

    def allocate(self, slots: int, states: int) -> None:
        self._gpu.enter()
        for runner in self._trunk, self._rest:
            runner.use({})
        pools = self.pool.allocate(self._zeros, slots, states)
        for runner in self._trunk, self._rest:
            runner.use(pools)

    def start(self, model_input: ModelInput) -> Results:
        self._gpu.enter()  # The node's thread need not be the one that loaded the model.
        self._stagings.rotate()
        with self._stagings[0] as staging:
            if model_input.runs:
                self._queue(
                    self._trunk,
                    staging,
                    AttentionMetadata(model_input.runs, model_input.states),
                    ids=model_input.ids,
                )
            pending = [self._read(staging, reading) for reading in model_input.readings]
        return self._results(staging, pending)

    def _results(self, staging: Staging, pending: list[_Pending]) -> Results:
        self._gpu.enter()
        staging.wait()
        yield from ((logits, summary()) for logits, summary in pending)

    def _read(self, staging: Staging, reading: Reading) -> _Pending:
        results = self._queue(self._rest, staging, AttentionMetadata(reading.runs()))
        hidden = Tensor(results[-1].data_ptr())
        if reading.hidden:  # They may be too many for pinned memory, so this waits for them.
            rows = driver.fetch(hidden.address, (len(reading.slots), self._depth), "float32")
            return rows[reading.whole], reading.entries.blank
        if not self._head:
            logits, summary = self._reducer.run(results[0], reading.whole, reading.entries)
            return logits, lambda: summary
        logits = self._head.take(staging, hidden, reading.whole)
        return logits, self._head.summarise(staging, hidden, reading.entries)

    def _queue(
        self, runner: Runner, staging: Staging, layout: AttentionMetadata, **others: Array
    ) -> list[OrtValue]:
        inputs = layout.inputs([x for x in runner.inputs if x not in others], self._tiling)
        return runner.queue(staging.send(inputs | others))

    def _zeros(self, shape: Sequence[int], dtype: str) -> Placed:
        buffer = Buffer(self._gpu, math.prod(shape) * itemsize(dtype), zeros=True)
        return Placed(Tensor(buffer, dtype), shape)
