"""The same stopwatch for every peer.

A peer's script has three functions. `types` lists the types that it can compute in here. `offer`
says whether it shares prefixes on a workload, and lists the values of each setting, the likeliest
first. `score` times one run.
"""

import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

from benchmarks.peers.packing import Pair

WARM_UP: list[Pair] = [([1] * 32, [2] * 32)]


def timed(score: Callable[[list[Pair]], list[float]], pairs: list[Pair]) -> dict[str, Any]:
    started = time.perf_counter()
    sums = score(pairs)
    return {"seconds": time.perf_counter() - started, "sums": sums}


def batch_sizes(pairs: list[Pair]) -> list[int]:
    """Powers of two. A batch of under 256 tokens spends its time on reading the weights."""
    inputs = {(*prompt, *continuation[:-1]) for prompt, continuation in pairs}
    sizes = [1 << power for power in range(8) if 1 << power <= len(inputs)]
    return [size for size in sizes if size * fmean(map(len, inputs)) >= 256] or sizes[-1:]
