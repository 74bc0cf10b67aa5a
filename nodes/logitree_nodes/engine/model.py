"""A built model's two graphs, and the pool that they share.

The trunk computes new tokens. It stops at the last layer's keys and values, and leaves that
layer's input in the pool beside them. The head finishes any token from there, then or later, so
the last attention, the last MLP and the projection run only for rows that are scored.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
from onnxruntime import OrtValue

from logitree_nodes.arrays import Ints
from logitree_nodes.card import HEAD_FILE, TRUNK_FILE, Card
from logitree_nodes.engine.device import Device
from logitree_nodes.engine.reducer import make_reducer
from logitree_nodes.engine.session import Session
from logitree_nodes.engine.tiles import Run, Tiling, layout, one_by_one
from logitree_nodes.node import ModelError

_FIRST_COLUMN = np.zeros(1, np.int64)


class Model:
    """A mask does not stop NaN, so a run that makes one is repeated with no future to mask."""

    def __init__(self, folder: Path, card: Card, device: Device) -> None:
        self._device = device
        self._trunk = Session(folder / TRUNK_FILE, device)
        self._head = Session(folder / HEAD_FILE, device)
        self._slot = {  # Each tensor of the pool, with the width and the type of a row.
            name: (cast(int, port.shape[1]), np.dtype(port.dtype))
            for name, port in self._trunk.inputs.items()
            if name.startswith("pool.")
        }
        self._pool: dict[str, OrtValue] = {}
        self._tiling = Tiling(device.plan, card.head_size, 2 * 4 * self._slot["pool.keys.0"][0])
        self.reducer = make_reducer(device, "float32")
        self.slot_bytes = sum(width * dtype.itemsize for width, dtype in self._slot.values())
        self.head_rows = max(device.plan.logits_bytes // (4 * card.vocabulary), 1)

    def allocate(self, slots: int) -> None:
        """All at once, so that a pool that cannot fit fails now, and not amid users' calls."""
        try:
            for name, (width, dtype) in self._slot.items():
                self._pool[name] = self._device.empty((slots, width), dtype)
        except Exception:  # ONNX Runtime's errors have no common base.
            raise ModelError(
                f"{self._device} has no room for the {slots * self.slot_bytes / 1e9:.1f} GB that "
                "the cache and one full context take: lower --cache-mb or --context"
            ) from None

    def fill(self, runs: Sequence[Run], ids: Ints) -> None:
        """Compute the runs' slots. Their ancestors must be filled, or be among the runs."""
        if np.isnan(self._fill(runs, ids)):
            self._fill(one_by_one(runs), ids)

    def logits(self, runs: Sequence[Run]) -> OrtValue:
        """The logits of up to `head_rows` filled tokens, for the reducer to read."""
        logits = self._logits(runs)
        if np.isnan(self.reducer.take(logits, _FIRST_COLUMN, axis=1)).any():
            return self._logits(one_by_one(runs))
        return logits

    def _fill(self, runs: Sequence[Run], ids: Ints) -> float:
        inputs = self._inputs(self._trunk, runs) | {"ids": ids}
        # The same tensor in and out makes the trunk's scatter write in place.
        updated = {f"{name}.out": tensor for name, tensor in self._pool.items()}
        [checksum] = self._trunk.run(inputs, "checksum", into=updated)
        return float(checksum[0])

    def _logits(self, runs: Sequence[Run]) -> OrtValue:
        return self._head.run_on_device(self._inputs(self._head, runs), "logits")

    def _inputs(self, graph: Session, runs: Sequence[Run]) -> dict[str, Ints | OrtValue]:
        """What a graph takes depends on its family, and on the format that it was built in."""
        offered = layout(runs, self._tiling) | self._pool
        return {name: tensor for name, tensor in offered.items() if name in graph.inputs}
