"""A mean or a ratio with its standard error, from sums that can be stored and added."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import msgspec


class Estimate(NamedTuple):
    value: float
    stderr: float  # NaN where it is not known, as of one row.


class Sums(msgspec.Struct, frozen=True, omit_defaults=True):
    """Of an x and a y for each row. The estimate is Σx / Σy, so a mean has y = 1."""

    rows: int = 0
    x: float = 0.0
    y: float = 0.0
    xx: float = 0.0
    xy: float = 0.0
    yy: float = 0.0
    not_finite: int = 0  # Rows whose x JSON could not store.
    unsquared: int = 0  # Rows that a record of format 1 counted, without their products.

    @classmethod
    def of(cls, rows: Sequence[tuple[float, float]]) -> Self:
        finite = [(x, y) for x, y in rows if math.isfinite(x * x)]
        products = ((x, x * x, x * y, y * y) for x, y in [(0.0, 0.0), *finite])
        x, xx, xy, yy = map(sum, zip(*products, strict=True))
        y = float(sum(y for _, y in rows))
        return cls(len(rows), x, y, xx, xy, yy, not_finite=len(rows) - len(finite))

    def __add__(self, other: "Sums") -> "Sums":
        pairs = zip(*map(msgspec.structs.astuple, (self, other)), strict=True)
        return Sums(*(a + b for a, b in pairs))

    def estimate(self) -> Estimate:
        """Rows are independent, and a row's tokens are not: the delta method, over rows."""
        if self.not_finite or not self.y:
            return Estimate(math.nan, math.nan)
        ratio = self.x / self.y
        if self.unsquared or self.rows < 2:
            return Estimate(ratio, math.nan)
        squares = max(self.xx - 2 * ratio * self.xy + ratio * ratio * self.yy, 0.0)
        return Estimate(ratio, math.sqrt(squares * self.rows / (self.rows - 1)) / self.y)
