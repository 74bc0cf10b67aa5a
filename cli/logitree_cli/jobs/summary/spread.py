"""The quantiles of the rows' perplexities, from counts that can be stored and added."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import Self

import msgspec

PERCENTS = 1, 5, 10, 25, 50, 75, 90, 95, 99

_STEPS = 100  # In a nat. So a quantile is within 0.5%, and there are never over 70,001 counts.
_LARGEST_LOSS = 700


class Spread(msgspec.Struct, frozen=True, omit_defaults=True):
    counts: dict[int, int] = {}  # Of rows, by the rounded log of their perplexity.
    lacks_rows: bool = False  # Those of a record that had no counts.

    @classmethod
    def of(cls, perplexities: Iterable[float]) -> Self:
        losses = (math.log(x) for x in perplexities if not math.isnan(x))
        return cls(dict(Counter(round(min(loss, _LARGEST_LOSS) * _STEPS) for loss in losses)))

    def __add__(self, other: "Spread") -> "Spread":
        (counts := Counter(self.counts)).update(other.counts)
        return Spread(dict(counts), self.lacks_rows or other.lacks_rows)

    def quantiles(self) -> dict[int, float]:
        """For each percent, the least perplexity that so many rows do not exceed."""
        if self.lacks_rows or not self.counts:
            return {}
        steps = sorted(self.counts)
        up_to = list(accumulate(100 * self.counts[step] for step in steps))
        found = {x: steps[bisect_left(up_to, x * up_to[-1] // 100)] for x in PERCENTS}
        return {percent: math.exp(step / _STEPS) for percent, step in found.items()}
