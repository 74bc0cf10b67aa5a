"""Tells recurrent layers which tokens go on from which state, and which states to keep.

A segment is some consecutive tokens of one sequence. It has five numbers: their start and stop in
the call, the row of the state before them, the row for the state after them or 0, and, if the call
itself makes the state before them, the number of the segment that does, from 1.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from logitree_nodes.engine.backend import Run
from logitree_nodes.runtime.arrays import Ints

_START = -1


def parents(runs: Sequence[Run]) -> dict[int, int]:
    """For each token's slot, that of the token before it."""
    found: dict[int, int] = {}
    for path, positions, *_ in runs:
        before = np.where(positions > 0, path[positions - 1], _START)
        found.update(zip(path[positions].tolist(), before.tolist(), strict=True))
    return found


def segments(slots: Ints, before: Mapping[int, int], states: Mapping[int, int]) -> Ints:
    """Of the tokens of one call, in its order."""
    found, kept, open_at = list[list[int]](), dict[int, int](), None
    for at, slot in enumerate(slots.tolist()):
        if (parent := before[slot]) != open_at:
            source = 0 if parent == _START else states[parent]
            found.append([at, at, source, 0, kept.get(parent, 0)])
        found[-1][1], open_at = at + 1, slot
        if slot in states:
            found[-1][3], kept[slot], open_at = states[slot], len(found), None
    return np.array(found, np.int64)
