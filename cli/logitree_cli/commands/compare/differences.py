"""Each run's measures, and how they differ from A's on the same rows."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from logitree_cli.commands.compare.distributions import sign_test, t_bound, t_tails
from logitree_cli.commands.compare.matches import Match, shared_values
from logitree_cli.commands.compare.results import Value
from logitree_cli.jobs.summary.measures import SHARES
from logitree_nodes.runtime.arrays import Array

CONFIDENCE = 0.95
_NORMAL = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)

Interval = tuple[float, float]


class Difference(NamedTuple):
    """Of two means. What one row cannot tell is NaN."""

    a: float
    b: float
    interval_a: Interval
    interval_b: Interval
    difference: float
    stderr: float
    interval: Interval
    p_value: float
    rows: int
    higher: int  # In B.
    lower: int


class _Mean(NamedTuple):
    value: float
    interval: Interval
    each: Array
    terms: Array  # Each row's part in its error, by the delta method.


def differences(matches: Sequence[Match]) -> dict[str, list[Difference]]:
    """Of each measure and each run after A, over the rows that have it in all runs."""
    values, found = dict[str, list[list[Value]]](), {}
    for match in matches:
        for name, own in shared_values(match).items():
            values.setdefault(name, []).append(own)
    for name, rows in values.items():
        a, *others = (_mean(name, *run) for run in np.array(rows, float).transpose(1, 2, 0))
        found[name] = [_paired(a, b, is_share=name in SHARES) for b in others]
    return found


def _mean(name: str, each: Array, weights: Array) -> _Mean:
    value = float(np.average(each, weights=weights))
    terms = (each - value) * weights / weights.mean()
    _, interval = _around(value, terms)
    if name in SHARES:
        interval = _wilson(value, len(each))
    if name.endswith("perplexity"):
        value, low, high = np.exp(np.minimum([value, *interval], 300)).tolist()
        return _Mean(value, (low, high), each, value * terms)
    return _Mean(value, interval, each, terms)


def _paired(a: _Mean, b: _Mean, *, is_share: bool) -> Difference:
    gap, rows = b.value - a.value, len(a.each)
    higher, lower = int((b.each > a.each).sum()), int((b.each < a.each).sum())
    stderr, interval = _around(gap, b.terms - a.terms)
    p_value = (
        math.nan if rows < 2 else t_tails(gap / stderr, rows - 1) if stderr else float(not gap)
    )
    p_value = sign_test(higher, lower) if is_share else p_value
    runs = a.value, b.value, a.interval, b.interval
    return Difference(*runs, gap, stderr, interval, p_value, rows, higher, lower)


def _around(value: float, terms: Array) -> tuple[float, Interval]:
    """The standard error, and Student's interval."""
    if len(terms) < 2:
        return math.nan, (math.nan, math.nan)
    stderr = float((terms - terms[0]).std(ddof=1)) / math.sqrt(len(terms))
    reach = stderr * t_bound(1 - CONFIDENCE, len(terms) - 1)
    return stderr, (value - reach, value + reach)


def _wilson(share: float, rows: int) -> Interval:
    pull = _NORMAL**2 / rows
    reach = math.sqrt(pull * (share * (1 - share) + pull / 4))
    low, high = ((share + pull / 2 + x) / (1 + pull) for x in (-reach, reach))
    return max(low, 0.0), min(high, 1.0)
