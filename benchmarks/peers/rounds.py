"""The stopwatch of the peers on a GPU."""

import time
from collections.abc import Callable
from statistics import median_high
from typing import Any


def measured(score: Callable[[], list[float]], rounds: int) -> dict[str, Any]:
    """The scores of a first run, which warms up, and the median time of those after it."""
    logprobs, seconds = score(), []
    for _ in range(rounds):
        started = time.perf_counter()
        score()
        seconds.append(time.perf_counter() - started)
    return {"logprobs": logprobs, "seconds": median_high(seconds) if seconds else None}
