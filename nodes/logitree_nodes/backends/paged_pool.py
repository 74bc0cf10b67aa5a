"""The memory of a paged model. One tensor has a layer's pages of keys, and then its slots."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import numpy as np

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.memory import MOST_NUMBERS, Memory
from logitree_nodes.backends.pages import Moves
from logitree_nodes.backends.session import Call, Session, Tensor, View, in_place
from logitree_nodes.runtime.arrays import Array
from logitree_nodes.runtime.card import MOVER_FILE, TURNER_FILE, Card

_SLOTS_PER_PAGE_ROW = 4
_MOST_MOVES = 1 << 14  # In one call, whose copies and indices take ten bytes a number.


class PagedPool:
    def __init__(
        self, folder: Path, trunk: Session, card: Card, device: Device, page_tokens: int
    ) -> None:
        self._card, self._page = card, page_tokens
        self._heads = {  # Their number and their size.
            name: cast(list[int], port.shape[2:])
            for name, port in trunk.inputs.items()
            if name.startswith(("pool.keys", "pool.values"))
        }
        self._hidden_width = cast(int, trunk.inputs["pool.hidden"].shape[1])
        self._row_bytes = 2 * sum(map(math.prod, self._heads.values()))
        self.slot_bytes = self._row_bytes + 4 * self._hidden_width
        self._mover, self._turner = (Session(folder / x, device) for x in (MOVER_FILE, TURNER_FILE))
        self.tensors: dict[str, Tensor] = {}  # As the trunk and the head take them.
        self._flat: dict[str, Tensor] = {}
        self._first_slot = 0

    @property
    def most_slots(self) -> int:
        rows = MOST_NUMBERS // max(map(math.prod, self._heads.values())) - self._page
        beside_pages = min(rows - self._card.context, rows - rows // _SLOTS_PER_PAGE_ROW)
        return min(beside_pages, MOST_NUMBERS // self._hidden_width)

    def pages(self, slots: int) -> int:
        """Any one sequence fits them."""
        return -(-max(self._card.context, slots // _SLOTS_PER_PAGE_ROW) // self._page)

    def size(self, slots: int) -> int:
        return slots * self.slot_bytes + self.pages(slots) * self._page * self._row_bytes

    def allocate(self, memory: Memory, slots: int) -> None:
        self._first_slot = (pages := self.pages(slots)) * self._page
        for name, heads in self._heads.items():
            flat = memory.zeros((self._first_slot + slots, math.prod(heads)), self._card.precision)
            self._flat[name], self.tensors[name] = flat, View(flat, (pages, self._page, *heads))
        self.tensors["pool.hidden"] = memory.zeros((slots, self._hidden_width), "float32")

    def loading(self, moves: Moves) -> Iterator[Call]:
        return self._moving(self._first_slot + moves.slots, moves.rows, moves.shifts)

    def saving(self, moves: Moves) -> Iterator[Call]:
        return self._moving(moves.rows, self._first_slot + moves.slots, moves.shifts)

    def _moving(self, sources: Array, targets: Array, shifts: Array) -> Iterator[Call]:
        for session, chosen in (self._mover, shifts == 0), (self._turner, shifts != 0):
            index = np.flatnonzero(chosen)
            for part in (index[at : at + _MOST_MOVES] for at in range(0, len(index), _MOST_MOVES)):
                inputs = {
                    "sources": sources[part],
                    "targets": targets[part],
                    "shifts": shifts[part],
                }
                yield session.call(inputs | self._flat, into=in_place(self._flat))
