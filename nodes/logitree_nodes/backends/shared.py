"""Schedulers for a model that has its device in common with others."""

from collections.abc import Callable

from logitree_nodes.backends.padded import PaddedScheduler
from logitree_nodes.engine.job import Order
from logitree_nodes.engine.scheduler import Scheduler
from logitree_nodes.runtime.sharing import Commons


class Resizing:
    """Follows the size that the cache should have. A pool cannot change under a running order, so
    new ones wait until those have ended, and the cache then starts afresh."""

    def __init__(self, make: Callable[[int], Scheduler], cache_bytes: Callable[[], int]) -> None:
        self._make, self._cache_bytes = make, cache_bytes
        self._size: int | None = cache_bytes()
        self._scheduler = make(self._size)
        self._waiting: list[Order] = []

    def add(self, order: Order) -> None:
        self._waiting.append(order)

    def step(self) -> bool:
        if (size := self._cache_bytes()) != self._size:
            if self._size is not None and self._scheduler.step():
                return True
            self._resize(size)
        orders, self._waiting = self._waiting, []
        for order in orders:
            self._scheduler.add(order)
        return self._scheduler.step()

    def readings(self) -> dict[str, float]:
        return self._scheduler.readings()

    def _resize(self, size: int) -> None:
        self._size = None  # If this fails, the old pool is gone too, and the next step tries again.
        self._scheduler = self._make(size)
        self._size = size


class InTurn:
    """Each model has threads for all the cores, and only one model's are at work at a time."""

    def __init__(self, scheduler: Resizing | PaddedScheduler, commons: Commons) -> None:
        self._scheduler, self._commons = scheduler, commons
        self.add, self.readings = scheduler.add, scheduler.readings

    def step(self) -> bool:
        with self._commons.turn():
            return self._scheduler.step()
