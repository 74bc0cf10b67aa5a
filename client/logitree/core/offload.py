"""Keeps large conversions off the event loop, without making small ones pay for a thread."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_SMALL = 1 << 14


async def offload(size: int, work: Callable[[], T]) -> T:
    """`size` is roughly how many bytes or values the work goes through."""
    return work() if size < _SMALL else await asyncio.to_thread(work)
