"""Quantiles of perplexities or of KL, from counts that can be stored and added."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import Self

import msgspec
import numpy as np

PERCENTS = 1, 5, 10, 25, 50, 75, 90, 95, 99

_STEPS = 100  # In a nat. So a quantile is within 0.5%, and there are under 73,000 counts.
_LARGEST_LOG, _LEAST_LOG = 700, -28  # The second stands for 0.


class Spread(msgspec.Struct, frozen=True, omit_defaults=True):
    counts: dict[int, int] = {}  # By the rounded log of a value.
    lacks_rows: bool = False  # Those of a record that had no counts.

    @classmethod
    def of(cls, values: Iterable[float]) -> Self:
        with np.errstate(divide="ignore"):
            logs = np.log(np.fromiter(values, float)).clip(_LEAST_LOG, _LARGEST_LOG)
        steps, counts = np.unique((logs[~np.isnan(logs)] * _STEPS).round(), return_counts=True)
        return cls(dict(zip(steps.astype(int).tolist(), counts.tolist(), strict=True)))

    def __add__(self, other: "Spread") -> "Spread":
        (counts := Counter(self.counts)).update(other.counts)
        return Spread(dict(counts), self.lacks_rows or other.lacks_rows)

    def quantiles(self, percents: Iterable[float] = PERCENTS) -> dict[float, float]:
        """For each percent, the least value that so many do not exceed."""
        if self.lacks_rows or not self.counts:
            return {}
        steps = sorted(self.counts)
        up_to = list(accumulate(100 * self.counts[step] for step in steps))
        found = {x: steps[bisect_left(up_to, x * (up_to[-1] // 100))] for x in percents}
        return {x: math.exp(y / _STEPS) * (y > _LEAST_LOG * _STEPS) for x, y in found.items()}
