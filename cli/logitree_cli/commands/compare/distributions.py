"""Student's t and the sign test, which both come from the incomplete beta function."""

import math
from functools import cache
from itertools import count

_TINY = 1e-300


def t_tails(t: float, freedom: int) -> float:
    """The chance of a value at least as far from 0."""
    return _beta(freedom / (freedom + t * t), freedom / 2, 0.5)


@cache
def t_bound(tails: float, freedom: int) -> float:
    """The value that has those tails."""
    low, high = 0.0, 1e3
    while high - low > 1e-10:
        middle = (low + high) / 2
        low, high = (middle, high) if t_tails(middle, freedom) > tails else (low, middle)
    return high


def sign_test(gains: int, losses: int) -> float:
    """The chance that a fair coin splits as unevenly. On paired answers, McNemar's exact test."""
    if gains == losses:
        return 1.0
    return min(1.0, 2 * _beta(0.5, max(gains, losses), min(gains, losses) + 1))


def _beta(x: float, a: float, b: float) -> float:
    """Regularised, by its continued fraction, which converges quickly below the mean."""
    if not 0 < x < 1:
        return float(x >= 1)
    if x > (a + 1) / (a + b + 2):
        return 1 - _beta(1 - x, b, a)
    scale = math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b)
    value = math.exp(scale + a * math.log(x) + b * math.log1p(-x)) / a
    above, below = 1.0, 0.0  # Lentz's ratios of successive numerators and denominators.
    for n in count(1):
        m = n // 2
        term = x * (-(a + m) * (a + b + m) if n % 2 else m * (b - m)) / ((a + n - 1) * (a + n))
        above, below = 1 + term / above or _TINY, 1 / (1 + term * below or _TINY)
        value /= above * below
        if abs(above * below - 1) < 1e-14:
            break
    return value
