"""One workload, on contenders that take turns."""

import time
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from benchmarks.contenders import Contender, Entry
from benchmarks.limit import peak_rate
from benchmarks.remembered import remembered
from benchmarks.subject import Subject
from benchmarks.worker import run_peer
from benchmarks.workloads import Workload

_BASELINE = "lm-eval float32"
_EXACT_TOKENS, _EXACT_PAIRS = 1024, 16
_SPIN_SECONDS = 0.25  # A thread pool may spin for 0.2 s after its last work.


def measure(
    subject: Subject, contenders: dict[str, Contender], workload: Workload, rounds: int
) -> dict[str, Any]:
    entries = {name: ready(workload) for name, ready in contenders.items()}
    exact, runs, rate = _exact_sums(subject, workload), defaultdict(list), 0.0
    for _ in range(rounds):
        time.sleep(_SPIN_SECONDS)
        rate = max(rate, peak_rate(subject.device))
        for name, entry in entries.items():
            time.sleep(_SPIN_SECONDS)
            runs[name].append(entry.run())
    floor = subject.arithmetic.work(workload.pairs(), sharing=True).flops / rate
    result = {
        "workload": workload.name,
        "contenders": {name: _summary(entries[name], runs[name], exact, floor) for name in runs},
        "baseline": _BASELINE if _BASELINE in entries else list(entries)[-1],
        "limit_rate": rate,
        "limit_seconds": floor,
    }
    _print(result)
    return result


def _summary(
    entry: Entry, runs: list[dict[str, Any]], exact: list[float], floor: float
) -> dict[str, Any]:
    seconds = [run["seconds"] / entry.share for run in runs]
    errors = [abs(a - b) for a, b in zip(runs[-1]["sums"], exact, strict=False)]
    return {
        "seconds": min(seconds),
        "rounds": seconds,
        "share_of_limit": entry.limit and floor / entry.limit / min(seconds),
        "error": float(np.max(errors)),  # Unlike Python's own, it never drops a NaN.
        "timed_on": entry.share,
        "settings": entry.settings,
    }


def _exact_sums(subject: Subject, workload: Workload) -> list[float]:
    work = partial(subject.arithmetic.work, sharing=False)
    pairs = workload.first(lambda some: work(some).tokens >= _EXACT_TOKENS)[:_EXACT_PAIRS]
    compute = partial(run_peer, "exact", model=str(subject.folder), pairs=pairs)
    return remembered(subject.scratch / "exact", pairs, compute)


def _print(result: dict[str, Any]) -> None:
    baseline, floor = result["contenders"][result["baseline"]]["seconds"], result["limit_seconds"]
    columns = [result["workload"], "seconds", f"speed against {result['baseline']}"]
    columns += ["share of its limit", "largest error of a sum", "timed on", "settings"]
    rows = [columns, ["---"] * len(columns)]
    rows += [[name, *_cells(run, baseline)] for name, run in result["contenders"].items()]
    name = f"The float32 limit, {result['limit_rate'] / 1e9:.0f} GFLOP/s"
    rows.append([name, f"{floor:.2f}", f"{baseline / floor:.2f}x", "", "", "", ""])
    print(*(f"| {' | '.join(row)} |" for row in rows), "", sep="\n", flush=True)


def _cells(run: dict[str, Any], baseline: float) -> list[str]:
    return [
        f"{run['seconds']:.2f}",
        f"{baseline / run['seconds']:.2f}x",
        f"{run['share_of_limit']:.0%}" if run["share_of_limit"] else "",
        f"{run['error']:.0e}",
        f"{run['timed_on']:.0%}",
        ", ".join(f"{name} {value}" for name, value in run["settings"].items()),
    ]
