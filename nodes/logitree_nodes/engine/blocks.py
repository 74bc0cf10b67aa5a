"""A sequence as the tree keeps it: a chain of its plain tokens, and a block per isolated part.

A block attends to itself alone, so it is a sequence of its own that any prompt can use. With
rotary positions it is always computed at position 0, and attention turns its keys to their place.
With learned positions it is computed where it stands.
"""

import secrets
from collections.abc import Iterator
from hashlib import blake2b
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from logitree_nodes.engine.backend import Run
from logitree_nodes.engine.tree import Scope
from logitree_nodes.runtime.arrays import Ints

_SECRET = secrets.token_bytes(16)  # So that no caller can search for two blocks with one name.


class Strand(NamedTuple):
    """One path of the tree, and where its tokens stand in the sequence."""

    keys: Ints
    scope: Scope
    positions: Ints


def strands(tokens: Ints, scope: Scope, spans: Ints | None, *, rotary: bool) -> list[Strand]:
    """The chain, then the blocks. `spans` has 0 for a plain token, and a number for each part."""
    if spans is None:
        return [Strand(tokens, scope, np.arange(len(tokens)))]
    keys, plain = tokens.copy(), np.ones(len(tokens), bool)
    blocks, name = [], blake2b(key=_SECRET, digest_size=8)
    for start, stop in _isolated(spans):
        ids, plain[start:stop] = tokens[start:stop], False
        own = scope if rotary else scope._replace(offset=start)
        blocks.append(Strand(ids, own, np.arange(start, stop)))
        # The chain skips a block, so the token after it is keyed by all that it skipped.
        name.update(np.array([start, stop]).tobytes() + tokens[start : stop + 1].tobytes())
        keys[stop : stop + 1] = ~(int.from_bytes(name.digest()) >> 1)
    return [Strand(keys[plain], scope, np.flatnonzero(plain)), *blocks]


def _isolated(spans: Ints) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(spans, prepend=0, append=0)).tolist()
    return [(start, stop) for start, stop in pairwise(edges) if spans[start]]


class Placement:
    """The slots that a sequence's strands hold, and what each of its tokens attends to."""

    def __init__(self, strands: list[Strand], slots: list[Ints]) -> None:
        self._blocks = list(zip(strands[1:], slots[1:], strict=True))
        self.slots, self._shifts = slots[0], None  # By position.
        if self._blocks:
            length = sum(map(len, slots))
            self.slots, self._shifts, self._strand_at = np.zeros((3, length), np.int64)
            for index, (strand, own) in enumerate(zip(strands, slots, strict=True)):
                self.slots[strand.positions], self._strand_at[strand.positions] = own, index
            for block, _ in self._blocks:
                self._shifts[block.positions] = block.positions[0] - block.scope.offset

    def runs(self, positions: Ints) -> Iterator[Run]:
        """The tokens at these ascending positions, in that order."""
        if not self._blocks:
            yield Run(self.slots, positions)
            return
        for part in np.split(positions, np.flatnonzero(np.diff(self._strand_at[positions])) + 1):
            if index := self._strand_at[part[0]]:
                block, slots = self._blocks[index - 1]
                yield Run(slots, part - block.positions[0], offset=block.scope.offset)
            else:
                yield Run(self.slots, part, self._shifts)
