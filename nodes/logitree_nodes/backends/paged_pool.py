"""The memory of a paged model. One tensor has a layer's pages of keys, and then its slots."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.memory import Memory
from logitree_nodes.backends.pages import Moves
from logitree_nodes.backends.session import Call, Session, Tensor, View, in_place
from logitree_nodes.graphs.paged.mover import mover
from logitree_nodes.runtime.arrays import Array
from logitree_nodes.runtime.card import Card, Paging

_SLOTS_PER_PAGE_ROW = 4
_MOST_MOVES = 1 << 14  # In one call, whose copies and indices take ten bytes a number.


class PagedPool:
    def __init__(self, trunk: Session, card: Card, device: Device, page_tokens: int) -> None:
        self._card, self._paging, self._page = card, cast(Paging, card.paging), page_tokens
        self._names = [x for x in trunk.inputs if x.startswith(("pool.keys", "pool.values"))]
        self._heads = cast(int, trunk.inputs[self._names[0]].shape[2])
        self._width = self._heads * card.head_size
        self._hidden_width = cast(int, trunk.inputs["pool.hidden"].shape[1])
        self._row_bytes = 2 * self._width * len(self._names)
        self.slot_bytes = self._row_bytes + 4 * self._hidden_width
        shape = self._names, card.precision, self._width
        self._mover = self._turner = Session(mover(*shape).to_bytes(), device)
        if pairs := len(self._paging.frequencies):
            order = int(self._paging.interleaved)
            turner = mover(*shape, heads=self._heads, pairs=pairs, interleaved=order)
            self._turner = Session(turner.to_bytes(), device)
        self.tensors: dict[str, Tensor] = {}  # As the trunk and the head take them.
        self._flat: dict[str, Tensor] = {}
        self._first_slot = 0

    def pages(self, slots: int) -> int:
        """Any one sequence fits them."""
        return -(-max(self._card.context, slots // _SLOTS_PER_PAGE_ROW) // self._page)

    def size(self, slots: int) -> int:
        return slots * self.slot_bytes + self.pages(slots) * self._page * self._row_bytes

    def allocate(self, memory: Memory, slots: int) -> None:
        paged = self.pages(slots), self._page, self._heads, self._card.head_size
        self._first_slot = paged[0] * paged[1]
        for name in self._names:
            flat = memory.zeros((self._first_slot + slots, self._width), self._card.precision)
            self._flat[name], self.tensors[name] = flat, View(flat, paged)
        self.tensors["pool.hidden"] = memory.zeros((slots, self._hidden_width), "float32")

    def loading(self, moves: Moves) -> Iterator[Call]:
        return self._moving(self._first_slot + moves.slots, moves.rows, moves.shifts)

    def saving(self, moves: Moves) -> Iterator[Call]:
        return self._moving(moves.rows, self._first_slot + moves.slots, moves.shifts)

    def _moving(self, sources: Array, targets: Array, shifts: Array) -> Iterator[Call]:
        for session, chosen in (self._mover, shifts == 0), (self._turner, shifts != 0):
            index = np.flatnonzero(chosen)
            for part in (index[at : at + _MOST_MOVES] for at in range(0, len(index), _MOST_MOVES)):
                inputs = {"sources": sources[part], "targets": targets[part]}
                if shifts[part[0]]:
                    inputs |= self._waves(shifts[part])
                yield session.call(inputs | self._flat, into=in_place(self._flat))

    def _waves(self, shifts: Array) -> dict[str, Array]:
        distinct, index = np.unique(shifts.astype(np.float32), return_inverse=True)
        angles = np.outer(distinct, np.array(self._paging.frequencies, np.float32))
        cosines, sines = (
            f(angles, dtype=float).astype(np.float32)[index] for f in (np.cos, np.sin)
        )
        return {"cosines": cosines, "sines": sines}
