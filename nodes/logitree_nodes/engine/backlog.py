"""The tokens that wait in the logits node, and those that it has done."""

import threading
from collections.abc import Collection
from concurrent.futures import Future

from logitree_nodes.engine.sequence import Seq
from logitree_nodes.runtime.node import BusyError, Reply, Tensors

_OF_ONE_LARGE_CALL = 1 << 24  # The most that it counts for: half of the default limit.


class Backlog:
    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()  # A reply may end on any thread.
        self._queued = self._requested = self._computed = self._excused = 0

    def enter(self, seqs: Collection[Seq], size: int, reply: Reply) -> None:
        """A call of any size is taken if none waits, and a generation is never cut off.

        One call at a time counts only in part, or the largest would shut out all the others.
        """
        goes_on = all(seq.lease for seq in seqs)
        with self._lock:
            excused = 0 if self._excused else max(size - _OF_ONE_LARGE_CALL, 0)
            counted = self._queued - self._excused + size - excused
            if self._queued and counted > self._limit and not goes_on:
                raise BusyError(
                    f"{self._queued} tokens are queued, and the limit is {self._limit} "
                    "(--max-queued-tokens)"
                )
            self._queued += size
            self._excused += excused

        def leave(ended: Future[Tensors]) -> None:
            """To name `reply` here would make a cycle, which would keep the call's tensors."""
            with self._lock:
                self._queued -= size
                self._excused -= excused
                self._computed += (computed := sum(seq.tokens_computed for seq in seqs))
                # Work that was dropped is not saved, nor is a generation's text at each step.
                self._requested += computed if goes_on or ended.cancelled() else size

        reply.add_done_callback(leave)

    def readings(self) -> dict[str, float]:
        return {
            "queued_tokens": self._queued,
            "tokens_requested_total": self._requested,
            "tokens_computed_total": self._computed,
        }
