"""What a model has done since it was loaded, as Triton's statistics extension counts it."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tritonclient.grpc import service_pb2 as pb

_COMPUTE = "compute_input", "compute_infer", "compute_output"
_KINDS = "success", "fail", "queue", *_COMPUTE, "cache_hit", "cache_miss"


@dataclass(slots=True)
class Timing:
    """Of one call, in nanoseconds."""

    of_ensemble: bool
    queue: int = 0
    compute_input: int = 0
    compute_infer: int = 0
    compute_output: int = 0


@dataclass(slots=True)
class _Duration:
    count: int = 0
    ns: int = 0

    def add(self, ns: int) -> None:
        self.count += 1
        self.ns += ns


_Durations = dict[str, _Duration]
_running = ContextVar[Timing | None]("running", default=None)


class Statistics:
    """A node batches tokens and not calls, so each call counts as an execution of its own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # The calls that nodes make come on a thread of their own.
        self._last_ms = 0
        self._calls = {kind: _Duration() for kind in _KINDS}
        self._batches = defaultdict[int, _Durations](lambda: {x: _Duration() for x in _COMPUTE})

    def succeeded(self, rows: int, ns: int, timing: Timing) -> None:
        caller = _running.get()
        with self._lock:
            self._last_ms = time.time_ns() // 10**6
            self._calls["success"].add(ns)
            self._calls["queue"].add(timing.queue)
            for kind in _COMPUTE:
                self._calls[kind].add(own := getattr(timing, kind))
                self._batches[rows][kind].add(own)
                if caller and caller.of_ensemble:
                    setattr(caller, kind, getattr(caller, kind) + own)

    def failed(self, ns: int) -> None:
        with self._lock:
            self._calls["fail"].add(ns)

    def totals(self) -> tuple[int, float]:
        """The calls that have ended, well or not, and their seconds."""
        with self._lock:
            good, bad = self._calls["success"], self._calls["fail"]
            return good.count + bad.count, (good.ns + bad.ns) / 1e9

    def message(self) -> Any:
        """A `ModelStatistics`, less the model's name and version."""
        with self._lock:
            counts = {rows: own["compute_infer"].count for rows, own in self._batches.items()}
            return pb.ModelStatistics(
                last_inference=self._last_ms,
                inference_count=sum(rows * count for rows, count in counts.items()),
                execution_count=sum(counts.values()),
                inference_stats=_fields(self._calls),
                batch_stats=[
                    {"batch_size": rows, **_fields(self._batches[rows])} for rows in sorted(counts)
                ],
            )


@contextmanager
def computing(timing: Timing, began: int) -> Iterator[None]:
    """As on Triton, an ensemble's compute times are the sums of its steps'."""
    token, started = _running.set(timing), time.monotonic_ns()
    try:
        yield
    finally:
        _running.reset(token)
    if not timing.of_ensemble:
        timing.compute_input = started - began
        timing.compute_infer = time.monotonic_ns() - started - timing.queue


def count_wait(ns: int) -> None:
    """Of the running call's time, this much was spent in a queue."""
    if timing := _running.get():
        timing.queue += ns


def _fields(durations: _Durations) -> dict[str, dict[str, int]]:
    return {kind: {"count": own.count, "ns": own.ns} for kind, own in durations.items()}
