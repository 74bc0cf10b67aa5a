"""A recurrent model's states, each of which belongs to the slot of the last token that it has seen.

One is as large as hundreds of slots, so few tokens have one: those where sequences fork, every so
many, and the last of a sequence that will go on. A sequence starts from the latest state on its
path, and computes the tokens after it again.
"""

import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from logitree_nodes.engine.leases import SECONDS
from logitree_nodes.engine.sequence import Seq
from logitree_nodes.engine.strands import counting
from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.pages import untouched_zeros

_WORKING = 8  # Rows beside those of the cache.
_NEEDED = 3  # By one sequence in a pass, at most: to start from, at its fork, and to go on from.
_LEAST_INTERVAL = 64


class _Claim(NamedTuple):
    """A lease's, on the state at the end of its sequence."""

    row: int  # 0 if there was no room.
    renewed: float
    renewed_before: float


class States:
    """The least recently used gives way, unless a sequence is about to go on from it."""

    def __init__(self, slots: int, cached: int, interval: int) -> None:
        self.rows = 1 + _WORKING + cached  # Row 0 is the state before any token.
        self.interval = max(interval, _LEAST_INTERVAL)
        self.row_of: Ints = untouched_zeros([slots], np.int64)
        self.slot_of: OrderedDict[int, int | None] = OrderedDict.fromkeys(range(1, self.rows))
        # Of sequences that a pass has left unfinished. Or they might take each other's for ever.
        self.pinned: dict[Seq, int] = {}
        self.claims: dict[bytes, _Claim] = {}
        self.tips: set[int] = set()  # Rows that are of no use once their sequence has gone on.

    def expire(self) -> None:
        """Generations step together, so one has ended if another has taken two steps since."""
        self.pinned = {seq: row for seq, row in self.pinned.items() if seq.paths}
        times = (claim.renewed_before for claim in self.claims.values())
        since = max([time.monotonic() - SECONDS, *times])
        self.claims = {name: x for name, x in self.claims.items() if x.renewed >= since}

    def clear(self, slots: Ints) -> None:
        rows = self.row_of[slots]
        for row in rows[rows > 0].tolist():
            self.free(row)

    def free(self, row: int) -> None:
        if (slot := self.slot_of[row]) is not None:
            self.row_of[slot], self.slot_of[row] = 0, None
        self.tips.discard(row)
        self.slot_of.move_to_end(row, last=False)


class StatesOfPass:
    """A pass may be run twice, so it writes no row that it has read or written."""

    def __init__(self, states: States) -> None:
        self._all = states
        states.expire()
        self._claimed = {claim.row for claim in states.claims.values()} - {0}
        self._busy = set(states.pinned.values()) | self._claimed
        self._computed: set[int] = set()
        self._first_new = 0
        self._refused = False
        self.rows: dict[int, int] = {}  # By slot.

    @property
    def full(self) -> bool:
        return self._refused or self._spare < _NEEDED

    def resume(self, seq: Seq, path: Ints, first_new: int) -> Ints:
        """The positions to compute. This pass can keep the state of any token that it computes."""
        start = self._first_new = first_new
        [kept] = self._all.row_of[path[:start]].nonzero()
        after_kept = kept.item(-1) + 1 if len(kept) else 0
        while start > after_kept and path.item(start - 1) not in self._computed:
            start -= 1
        return counting(start, seq.length)

    def take(self, seq: Seq, path: Ints, positions: Ints, forks: Iterable[int]) -> bool:
        """Finds rows for the first of those positions, unless the sequence must wait for a pass."""
        states, start, stop = self._all, positions.item(0), positions.item(-1) + 1
        states.pinned.pop(seq, None)
        if stop < seq.length and len(states.pinned) >= _WORKING - _NEEDED:
            self._refused = True
            return False
        if start and (source := self._row(path.item(start - 1))) in states.tips:
            states.slot_of.move_to_end(source, last=False)
        if start < self._first_new <= stop:
            self._row(path.item(self._first_new - 1))
        if stop < seq.length:
            states.tips.add(tip := self._row(path.item(stop - 1)))
            states.pinned[seq] = tip
        elif seq.lease:
            self._claim(seq.lease, self._row(path.item(stop - 1)))
        regular = range(stop - stop % states.interval, start, -states.interval)
        for length in *forks, *regular:
            if start < length <= stop and self._spare > 0:
                states.tips.discard(self._row(path.item(length - 1)))
        self._computed.update(path[start:stop].tolist())
        return True

    def _claim(self, lease: bytes, row: int) -> None:
        """Claims leave the working rows alone. A generation that gets none takes its chance."""
        states = self._all
        old = states.claims.get(lease, _Claim(0, 0, 0))
        self._claimed.discard(old.row)
        states.tips.add(row)
        if has_room := len(self._claimed) < states.rows - 1 - _WORKING:
            self._claimed.add(row)
        states.claims[lease] = _Claim(row * has_room, time.monotonic(), old.renewed)

    @property
    def _spare(self) -> int:
        return len(self._all.slot_of) - len(self._busy)

    def _row(self, slot: int) -> int:
        states = self._all
        if not (row := states.row_of.item(slot)):
            states.free(row := next(x for x in states.slot_of if x not in self._busy))
            states.row_of[slot], states.slot_of[row] = row, slot
        states.slot_of.move_to_end(row)
        self._busy.add(row)
        self.rows[slot] = row
        return row
