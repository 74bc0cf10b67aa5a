"""`continuation_mask`: 0 for an id that is only read, and else the number of its turn.

The ids that it leaves out have 1. Results cover the scored ids alone, with no gaps.
"""

import numpy as np

from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.node import InputError, Tensors


class Masks:
    def __init__(self, inputs: Tensors) -> None:
        numbers = inputs.get("continuation_mask")
        self._numbers = None if numbers is None or (numbers == 1).all() else numbers

    def __bool__(self) -> bool:
        return self._numbers is not None

    def of(self, row: int, length: int) -> Ints:
        mask = np.ones(length, np.int64)
        if self._numbers is not None:
            mask[: self._numbers.shape[1]] = self._numbers[row, :length]
            if mask.min(initial=0) < 0:
                raise InputError(
                    "continuation_mask must be 0 for an id that is only read, and above 0 for one "
                    "that is scored"
                )
        return mask

    def runs(self, row: int, length: int) -> list[tuple[int, int]]:
        """Where the scored ids start and stop."""
        if self._numbers is None:
            return [(0, length)]
        edges = np.flatnonzero(np.diff(self.of(row, length) > 0, prepend=False, append=False))
        return list(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True))
