"""The open sequences of one model, with the state that its node keeps for each."""

import math
import threading
import time
from typing import Any

from logitree_nodes.runtime.node import BusyError, InputError, InSequence


class Sequences:
    def __init__(self, idle_seconds: float, limit: float = math.inf) -> None:
        self._idle_seconds, self._limit = idle_seconds, limit
        self._open: dict[object, tuple[dict[str, Any], float]] = {}  # Least recently used first.
        self._lock = threading.Lock()

    @property
    def count(self) -> int:
        with self._lock:
            self._expire()
            return len(self._open)

    def is_open(self, name: object) -> bool:
        with self._lock:
            self._expire()
            return name in self._open

    def drop(self, name: object) -> None:
        with self._lock:
            self._open.pop(name, None)

    def enter(self, name: object, *, start: bool, end: bool) -> InSequence:
        """As on Triton, starting a sequence that is open starts it afresh."""
        with self._lock:
            self._expire()
            known = self._open.pop(name, None)
            if not (known or start):
                raise InputError(
                    "this sequence is not open: its first request must set sequence_start, "
                    f"and it expires after {self._idle_seconds:g} idle seconds"
                )
            state = known[0] if known and not start else {}
            if not end:
                if len(self._open) >= self._limit:
                    raise BusyError(f"{self._limit} sequences are open, which is the limit")
                self._open[name] = state, time.monotonic() + self._idle_seconds
            return InSequence(state, end)

    def _expire(self) -> None:
        now = time.monotonic()
        while self._open and self._open[oldest := next(iter(self._open))][1] < now:
            del self._open[oldest]
