"""How B differs from A on the same rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from logitree_cli.commands.compare.distributions import sign_test, t_bound, t_tails
from logitree_cli.commands.compare.pairs import Pair
from logitree_cli.jobs.summary.measures import SHARES

CONFIDENCE = 0.95


class Difference(NamedTuple):
    """Of two means. What one row cannot tell is NaN."""

    a: float
    b: float
    difference: float
    stderr: float
    interval: tuple[float, float]
    p_value: float
    rows: int
    higher: int  # In B.
    lower: int


def differences(pairs: Sequence[Pair]) -> dict[str, Difference]:
    """Of each measure, over the rows that have it in both files."""
    values: dict[str, list[tuple[float, ...]]] = {}
    for pair in pairs:
        for name, both in pair.values().items():
            weights = [x.text_bytes if name == "bits_per_byte" else 1 for x in pair]
            values.setdefault(name, []).append((*both, *weights))
    return {name: _paired(own, is_share=name in SHARES) for name, own in values.items()}


def _paired(values: Sequence[tuple[float, ...]], *, is_share: bool) -> Difference:
    """Each row has A's value, B's, and their weights. The standard error is the delta method's."""
    both, weights = np.array(values, float).T.reshape(2, 2, -1)
    (a, b), means = both, np.average(both, 1, weights)
    shares = weights / weights.mean(1, keepdims=True)
    rows, mean = len(values), float(np.mean(b * shares[1] - a * shares[0]))
    higher, lower = int((b > a).sum()), int((b < a).sum())
    stderr = reach = p_value = math.nan
    if rows > 1:
        terms = b * shares[1] - a * shares[0] - (means[1] * shares[1] - means[0] * shares[0])
        stderr = float((terms - terms[0]).std(ddof=1)) / math.sqrt(rows)
        reach = stderr * t_bound(1 - CONFIDENCE, rows - 1)
        p_value = t_tails(mean / stderr, rows - 1) if stderr else float(not mean)
    p_value = sign_test(higher, lower) if is_share else p_value
    interval = mean - reach, mean + reach
    return Difference(
        float(means[0]), float(means[1]), mean, stderr, interval, p_value, rows, higher, lower
    )
