"""The search for a peer's best settings."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

Settings = dict[str, Any]

_RUNS = 2


def best_settings(offered: dict[str, list[Any]], cost: Callable[[Settings], float]) -> Settings:
    """Each setting moves on through its values while that is faster, by the best of its runs."""
    best, costs = {name: values[0] for name, values in offered.items()}, defaultdict(list)
    for name, values in offered.items():
        for value in values[1:]:
            other = best | {name: value}
            for settings in [best, other] * _RUNS:
                if len(costs[str(settings)]) < _RUNS:
                    costs[str(settings)].append(cost(settings))
            if min(costs[str(other)]) >= min(costs[str(best)]):
                break
            best = other
    return best
