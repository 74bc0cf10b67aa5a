"""Gives a built model its back end and its scheduler, on a device that other models may share."""

from collections.abc import Callable
from dataclasses import replace

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.export.model import Export
from logitree_nodes.backends.export.scheduler import PaddedScheduler
from logitree_nodes.backends.loading import auto_cache_bytes, load_backend, shared_out
from logitree_nodes.backends.selection import choose_device
from logitree_nodes.engine.scheduler import Scheduler
from logitree_nodes.engine.sequence import SeqGroup
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import Setup
from logitree_nodes.runtime.sharing import SharedDevice


class ResizingScheduler:
    """Follows the size that the cache should have. A pool cannot change under a running group, so
    new ones wait until those have ended, and the cache then starts afresh."""

    def __init__(self, make: Callable[[int], Scheduler], cache_bytes: Callable[[], int]) -> None:
        self._make, self._cache_bytes = make, cache_bytes
        self._size: int | None = cache_bytes()
        self._scheduler = make(self._size)
        self._waiting: list[SeqGroup] = []

    def add(self, group: SeqGroup) -> None:
        self._waiting.append(group)

    def step(self) -> bool:
        if (size := self._cache_bytes()) != self._size:
            if self._size is not None and self._scheduler.step():
                return True
            self._resize(size)
        groups, self._waiting = self._waiting, []
        for group in groups:
            self._scheduler.add(group)
        return self._scheduler.step()

    def readings(self) -> dict[str, float]:
        return self._scheduler.readings()

    def _resize(self, size: int) -> None:
        self._size = None  # If this fails, the old pool is gone too, and the next step tries again.
        self._scheduler = self._make(size)
        self._size = size


class TurnTakingScheduler:
    """Each model has threads for all the cores, and only one model's are at work at a time."""

    def __init__(
        self, scheduler: ResizingScheduler | PaddedScheduler, shared: SharedDevice
    ) -> None:
        self._scheduler, self._shared = scheduler, shared
        self.add, self.readings = scheduler.add, scheduler.readings

    def step(self) -> bool:
        with self._shared.turn():
            return self._scheduler.step()


def make_scheduler(
    setup: Setup, card: Card
) -> TurnTakingScheduler | ResizingScheduler | PaddedScheduler:
    device = choose_device(setup.parameters.get("device", "auto"), setup.integer("threads", 0))
    device = replace(device, swappable=setup.swappable)
    pass_tokens = setup.integer("pass_tokens", 0) or device.profile.pass_tokens
    scheduler = (
        PaddedScheduler(Export(setup.path("model_dir"), device), pass_tokens=pass_tokens)
        if card.padded
        else _cached(setup, card, device, pass_tokens)
    )
    return TurnTakingScheduler(scheduler, setup.share.shared) if device.kind == "cpu" else scheduler


def _cached(setup: Setup, card: Card, device: Device, pass_tokens: int) -> ResizingScheduler:
    is_auto, share = setup.parameters.get("cache_mb", "auto") == "auto", setup.share
    budget = 0 if is_auto else setup.integer("cache_mb", 0) << 20
    backend = load_backend(setup.path("model_dir"), card, device)
    if is_auto:
        budget = auto_cache_bytes(backend, card, device, share.shared)

    def make(cache_bytes: int) -> Scheduler:
        slots, states = shared_out(cache_bytes, backend)
        return Scheduler(
            backend,
            context=card.context,
            cache_slots=slots,
            cache_states=states,
            pass_tokens=pass_tokens,
        )

    return ResizingScheduler(make, lambda: share.of(budget))
