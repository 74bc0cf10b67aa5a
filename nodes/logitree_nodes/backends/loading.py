"""From a built model to its back end, and to the size of its cache."""

import logging
from pathlib import Path
from typing import Protocol

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.memory import Memory
from logitree_nodes.backends.pooled import PooledBackend
from logitree_nodes.backends.selection import with_kernels
from logitree_nodes.engine.backend import Backend
from logitree_nodes.runtime.card import Card

_log = logging.getLogger(__name__)

_USUAL_CACHE_BYTES = 1 << 30
_MOST_AUTO_SLOTS = 1 << 20  # Each also takes some of the host's memory.


class LoadedBackend(Backend, Protocol):
    def pool_bytes(self, slots: int) -> int: ...


def load_backend(folder: Path, card: Card, device: Device) -> LoadedBackend:
    device = with_kernels(device, card)
    if not card.paged:
        return PooledBackend(folder, card, device)
    from logitree_nodes.backends.paged import PagedBackend  # It takes a second to import.

    return PagedBackend(folder, card, device)


def auto_cache_slots(backend: LoadedBackend, card: Card, device: Device) -> int:
    """Half of what the weights and a full context leave of a GPU. Passes need some of the rest."""
    if (free := Memory(device).free_bytes()) is None:
        return _USUAL_CACHE_BYTES // backend.slot_bytes
    spare = max(free - backend.pool_bytes(card.context), 0)
    slots = min(spare // 2 // backend.slot_bytes, _MOST_AUTO_SLOTS)
    _log.info("The cache takes %d MiB, for %d tokens", slots * backend.slot_bytes >> 20, slots)
    return slots
