"""Keeps large conversions off the event loop, without making small ones pay for a thread."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_SMALL = 1 << 14

_abandoned = ContextVar[threading.Event | None]("abandoned", default=None)


async def offload(size: int, work: Callable[[], T]) -> T:
    """`size` is roughly how many bytes or values the work goes through."""
    if size < _SMALL:
        return work()
    abandoned = threading.Event()

    def run() -> T:
        _abandoned.set(abandoned)  # In the thread's own copy of the context.
        return work()

    try:
        return await asyncio.to_thread(run)
    finally:
        abandoned.set()


def while_awaited(items: Iterable[T]) -> Iterator[T]:
    """For the loops of offloaded work, since cancelling its caller does not stop a thread."""
    abandoned = _abandoned.get()
    for item in items:
        if abandoned and abandoned.is_set():
            raise asyncio.CancelledError
        yield item
