"""The `Backend` of a model in float32 or int16: two graphs, and the pool that they share.

The trunk computes new tokens. It stops at the last layer's keys and values, and leaves that
layer's input in the pool beside them. The head finishes any token from there, then or later, so
the last attention, the last MLP and the projection run only for rows that are scored.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.memory import MOST_NUMBERS, Memory, no_room
from logitree_nodes.backends.reducer import Reductions, make_reducer
from logitree_nodes.backends.segments import StatePool, parents, segments
from logitree_nodes.backends.session import Session, Tensor, in_place
from logitree_nodes.backends.tiles import Tiling, layout, one_by_one
from logitree_nodes.engine.backend import Results, Run, Work
from logitree_nodes.runtime import digests
from logitree_nodes.runtime.arrays import Array, Floats, Ints
from logitree_nodes.runtime.card import GRAPH_FILES, HEAD_FILE, TRUNK_FILE, Card
from logitree_nodes.scoring.summary import Entries, Summary


class PooledBackend:
    """A weight of 0 does not stop a NaN value, so a pass that makes one is repeated token by token.

    `device.isa` says whether the kernels run the graphs' operators, or their standard bodies do.
    """

    overlaps = False

    def __init__(self, folder: Path, card: Card, device: Device) -> None:
        digests.check(folder, *GRAPH_FILES)
        self._device, self._vocabulary = device, card.vocabulary
        self._trunk = Session(folder / TRUNK_FILE, device)
        self._head = Session(folder / HEAD_FILE, device)
        self._slot = {  # Each tensor of the pool, with the width and the type of a row.
            name: (cast(int, port.shape[1]), np.dtype(port.dtype))
            for name, port in self._trunk.inputs.items()
            if name.startswith("pool.")
        }
        self._pool: dict[str, Tensor] = {}
        self._states = StatePool(self._trunk)
        self.state_bytes = self._states.row_bytes
        self.most_slots = MOST_NUMBERS // max(width for width, _ in self._slot.values())
        kv_bytes = 2 * 4 * max(x for name, (x, _) in self._slot.items() if "keys" in name)
        self._tiling = None if device.isa else Tiling(device.plan, card.head_size, kv_bytes)
        # The standard body of a head's own reducer is slow, and its bits move with the batch.
        reduces = "row_max" in self._head.outputs and device.isa
        self._reducer = None if reduces else make_reducer(device, "float32")
        self.slot_bytes = sum(width * dtype.itemsize for width, dtype in self._slot.values())
        self.head_rows = max(device.plan.logits_bytes // (4 * card.vocabulary), 1)

    def pool_bytes(self, slots: int) -> int:
        return slots * self.slot_bytes

    def allocate(self, slots: int, states: int) -> None:
        memory = Memory(self._device)
        try:
            for name, (width, dtype) in self._slot.items():
                self._pool[name] = memory.zeros((slots, width), dtype.name)
            self._pool |= self._states.allocate(memory, states)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise no_room(
                self._device, self.pool_bytes(slots) + states * self.state_bytes, error
            ) from None

    def start(self, work: Work) -> Results:
        if work.runs:
            self.fill(work)
        return (self.read(each.runs(), each.whole, each.entries) for each in work.readings)

    def fill(self, work: Work) -> None:
        if np.isnan(self._fill(work.runs, work)):
            self._fill(one_by_one(work.runs), work)

    def read(self, runs: Sequence[Run], whole: Ints, entries: Entries) -> tuple[Floats, Summary]:
        logits, summary = self._read(runs, whole, entries)
        if np.isnan(logits[:, 0]).any() or np.isnan(summary.row_exp_sum).any():
            return self._read(one_by_one(runs), whole, entries)
        return logits, summary

    def _fill(self, runs: Sequence[Run], work: Work) -> float:
        inputs = self._inputs(runs, {"ids": work.ids})
        if self.state_bytes:
            slots = np.concatenate([run.path[run.positions] for run in runs])
            inputs["segments"] = segments(slots, parents(work.runs), work.states)
        [checksum] = self._trunk.run(inputs, "checksum", into=in_place(self._pool))
        return float(checksum[0])

    def _read(self, runs: Sequence[Run], whole: Ints, entries: Entries) -> tuple[Floats, Summary]:
        if self._reducer:
            every_row = np.arange(sum(len(run.positions) for run in runs))
            inputs = self._inputs(runs, Reductions.least().inputs | {"whole_rows": every_row})
            return self._reducer.run(self._head.run_on_device(inputs, "logits"), whole, entries)
        reductions = Reductions(entries, self._vocabulary)
        inputs = self._inputs(runs, reductions.inputs | {"whole_rows": whole})
        logits, *reduced = self._head.run(inputs, "logits", *reductions.outputs)
        return logits, reductions.summary(*reduced)

    def _inputs(
        self, runs: Sequence[Run], others: Mapping[str, Array]
    ) -> dict[str, Array | Tensor]:
        """Which of them a graph takes depends on its family, and on the format of its build."""
        return {**layout(runs, self._tiling), **self._pool, **others}
