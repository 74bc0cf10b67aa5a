"""The `Backend` of the C kernels and the standard bodies: two graphs, and the pool that they share.

The trunk computes new tokens. It stops at the last layer's keys and values, and leaves that
layer's input in the pool beside them. The head finishes any token from there, then or later, so
the last attention, the last MLP and the projection run only for rows that are scored.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from onnxruntime import OrtValue

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.onnx.memory import Memory
from logitree_nodes.backends.onnx.pool import Pool
from logitree_nodes.backends.onnx.reducer import Reductions, make_reducer
from logitree_nodes.backends.onnx.segments import parents, segments
from logitree_nodes.backends.onnx.session import Session, in_place
from logitree_nodes.backends.onnx.tiles import Tiling, layout, one_by_one
from logitree_nodes.engine.backend import ModelInput, Results, Run
from logitree_nodes.runtime import digests
from logitree_nodes.runtime.arrays import Array, Floats, Ints
from logitree_nodes.runtime.card import GRAPH_FILES, HEAD_FILE, TRUNK_FILE, Card
from logitree_nodes.scoring.summary import Entries, Summary


class OnnxBackend:
    """A weight of 0 does not stop a NaN value, so a pass that makes one is repeated token by token.

    `device.isa` says whether the C kernels run the graphs' operators, or their standard bodies do.
    """

    overlaps = False

    def __init__(self, folder: Path, card: Card, device: Device) -> None:
        digests.check(folder, *GRAPH_FILES)
        self._device, self._vocabulary = device, card.vocabulary
        self._trunk, self._head = _sessions(folder, card, device)
        self.pool, self._tensors = Pool(self._trunk, device), dict[str, OrtValue]()
        self.slot_bytes, self.state_bytes = self.pool.slot_bytes, self.pool.state_bytes
        tiling = Tiling(device.profile, card.head_size, self.pool.gathered_bytes)
        self._tiling = None if device.isa else tiling
        # The standard body of a head's own reducer is slow, and its bits move with the batch.
        reduces = "row_max" in self._head.outputs and device.isa
        self._reducer = None if reduces else make_reducer(device, "float32")
        self.head_rows = device.profile.head_rows(card.vocabulary)

    def allocate(self, slots: int, states: int) -> None:
        self._tensors = {}
        self._tensors = self.pool.allocate(Memory(self._device).zeros, slots, states)

    def start(self, model_input: ModelInput) -> Results:
        if model_input.runs:
            self.fill(model_input)
        return (
            self.read(each.runs(), each.whole, each.entries, hidden=each.hidden)
            for each in model_input.readings
        )

    def fill(self, model_input: ModelInput) -> None:
        if np.isnan(self._fill(model_input.runs, model_input)):
            self._fill(one_by_one(model_input.runs), model_input)

    def read(
        self, runs: Sequence[Run], whole: Ints, entries: Entries, *, hidden: bool = False
    ) -> tuple[Floats, Summary]:
        read = self._read_hidden if hidden else self._read
        logits, summary = read(runs, whole, entries)
        if np.isnan(logits[:, 0]).any() or np.isnan(summary.row_exp_sum).any():
            return read(one_by_one(runs), whole, entries)
        return logits, summary

    def _fill(self, runs: Sequence[Run], model_input: ModelInput) -> float:
        inputs = self._inputs(runs, {"ids": model_input.ids})
        if self.state_bytes:
            slots = np.concatenate([run.path[run.positions] for run in runs])
            inputs["segments"] = segments(slots, parents(model_input.runs), model_input.states)
        [checksum] = self._trunk.run(inputs, "checksum", into=in_place(self._tensors))
        return float(checksum.sum())

    def _read(self, runs: Sequence[Run], whole: Ints, entries: Entries) -> tuple[Floats, Summary]:
        if self._reducer:
            every_row = np.arange(sum(len(run.positions) for run in runs))
            inputs = self._inputs(runs, Reductions.least().inputs | {"whole_rows": every_row})
            return self._reducer.run(self._head.run_on_device(inputs, "logits"), whole, entries)
        reductions = Reductions(entries, self._vocabulary)
        inputs = self._inputs(runs, reductions.inputs | {"whole_rows": whole})
        logits, *reduced = self._head.run(inputs, "logits", *reductions.outputs)
        return logits, reductions.summary(*reduced)

    def _read_hidden(
        self, runs: Sequence[Run], whole: Ints, entries: Entries
    ) -> tuple[Floats, Summary]:
        asked = Reductions.asking_little(self._vocabulary, self._device, whole[:1])
        [rows] = self._head.run(self._inputs(runs, asked), "hidden")
        return rows[whole], entries.blank()

    def _inputs(
        self, runs: Sequence[Run], others: Mapping[str, Array]
    ) -> dict[str, Array | OrtValue]:
        """Which of them a graph takes depends on its family, and on the format of its build."""
        return {**layout(runs, self._tiling), **self._tensors, **others}


def _sessions(folder: Path, card: Card, device: Device) -> tuple[Session, Session]:
    trunk = head = None
    if card.paged:
        from logitree_nodes.graphs import paged  # It takes a second to import.

        trunk, head = paged.trunk(folder), paged.head(folder)
    return (
        Session(folder / TRUNK_FILE, device, rewritten=trunk),
        Session(folder / HEAD_FILE, device, rewritten=head),
    )
