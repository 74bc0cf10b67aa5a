"""A sequence as the tree keeps it: a chain of its plain tokens, and a block per isolated part.

A block attends to itself alone, so it is a sequence of its own that any prompt can use. With
rotary positions it is always computed at position 0, and attention turns its keys to their place.
With learned positions it is computed where it stands.
"""

import secrets
from collections.abc import Sequence
from hashlib import blake2b
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from logitree_nodes.engine.backend import Run
from logitree_nodes.engine.radix_tree import Path, Scope
from logitree_nodes.runtime.arrays import Bools, Ints

_SECRET = secrets.token_bytes(16)  # So that no caller can search for two blocks with one name.
_NUMBERS = np.arange(1 << 12)
_NUMBERS.flags.writeable = False


def counting(start: int, stop: int) -> Ints:
    """As `np.arange`, but not to be written to: a view costs a quarter as much."""
    return _NUMBERS[start:stop] if stop <= len(_NUMBERS) else np.arange(start, stop)


class Strand(NamedTuple):
    """One path of the tree, and where its tokens stand in the sequence."""

    keys: bytes
    scope: Scope
    positions: Ints = _NUMBERS  # Of a sequence that has several.


def strands(ids: bytes, scope: Scope, spans: Ints | None, rotary: bool) -> list[Strand]:
    """The chain, then the blocks. `spans` has 0 for a plain token, and a number for each part."""
    if spans is None:
        return [Strand(ids, scope)]
    tokens = np.frombuffer(ids, np.int64)
    keys, plain = tokens.copy(), np.ones(len(tokens), bool)
    blocks, name = [], blake2b(key=_SECRET, digest_size=8)
    for start, stop in _isolated(spans):
        ids, plain[start:stop] = tokens[start:stop].tobytes(), False
        own = scope if rotary else scope._replace(offset=start)
        blocks.append(Strand(ids, own, np.arange(start, stop)))
        # The chain skips a block, so the token after it is keyed by all that it skipped.
        name.update(np.array([start, stop]).tobytes() + tokens[start : stop + 1].tobytes())
        keys[stop : stop + 1] = ~(int.from_bytes(name.digest()) >> 1)
    return [Strand(keys[plain].tobytes(), scope, np.flatnonzero(plain)), *blocks]


def _isolated(spans: Ints) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(spans, prepend=0, append=0)).tolist()
    return [(start, stop) for start, stop in pairwise(edges) if spans[start]]


class Placement:
    """The slots that a sequence holds, and what each of its tokens attends to."""

    __slots__ = ("_offset", "slots")

    def __init__(self, slots: Ints, offset: int) -> None:
        self.slots, self._offset = slots, offset  # The slots are by position.

    def empty(self, filled: Bools) -> Ints:
        """The positions to compute, given which of the pool's slots are filled."""
        first = int((own := filled[self.slots]).argmin())  # Along a path, filled slots come first.
        return counting(len(own) if own[first] else first, len(own))

    def runs(self, positions: Ints) -> list[Run]:
        """The tokens at these ascending positions, in that order."""
        return [Run(self.slots, positions, None, self._offset)]


class _WithBlocks(Placement):
    def __init__(self, strands: list[Strand], paths: Sequence[Path]) -> None:
        self._strands, self._paths, self._offset = strands, paths, strands[0].scope.offset
        length = sum(len(path.slots) for path in paths)
        self.slots, self._shifts, self._strand_at = np.zeros((3, length), np.int64)
        for index, (strand, own) in enumerate(zip(strands, paths, strict=True)):
            self.slots[strand.positions], self._strand_at[strand.positions] = own.slots, index
        for block in strands[1:]:
            if moved := block.positions[0] - (block.scope.offset - self._offset):
                self._shifts[block.positions] = moved + self._offset

    def empty(self, filled: Bools) -> Ints:
        empty = np.flatnonzero(~filled[self.slots])
        # A block may stand twice, or start another.
        return np.sort(empty[np.unique(self.slots[empty], return_index=True)[1]])

    def runs(self, positions: Ints) -> list[Run]:
        cuts = np.flatnonzero(np.diff(self._strand_at[positions])) + 1
        return list(map(self._run, np.split(positions, cuts)))

    def _run(self, positions: Ints) -> Run:
        if not (index := self._strand_at[positions[0]]):
            return Run(self.slots, positions, self._shifts, self._offset)
        block, path = self._strands[index], self._paths[index]
        return Run(path.slots, positions - block.positions[0], offset=block.scope.offset)


def place(strands: list[Strand], paths: Sequence[Path]) -> Placement:
    if len(paths) > 1:
        return _WithBlocks(strands, paths)
    return Placement(paths[0].slots, strands[0].scope.offset)
