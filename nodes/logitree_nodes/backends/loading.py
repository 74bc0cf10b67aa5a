"""From a built model to its back end, and to the size of its cache."""

import logging
from pathlib import Path
from typing import Protocol

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.memory import MOST_NUMBERS, Memory
from logitree_nodes.backends.pooled import PooledBackend
from logitree_nodes.backends.selection import with_kernels
from logitree_nodes.engine.backend import Backend
from logitree_nodes.runtime.card import Card

_log = logging.getLogger(__name__)

_USUAL_CACHE_BYTES = 1 << 30
_MOST_AUTO_SLOTS = 1 << 20  # Each also takes some of the host's memory.


class LoadedBackend(Backend, Protocol):
    widest_row: int  # The most numbers that a slot has in one tensor.

    def pool_bytes(self, slots: int) -> int: ...


def load_backend(folder: Path, card: Card, device: Device) -> LoadedBackend:
    device = with_kernels(device, card)
    if not card.paged:
        return PooledBackend(folder, card, device)
    from logitree_nodes.backends.paged import PagedBackend  # It takes a second to import.

    return PagedBackend(folder, card, device)


def auto_cache_bytes(backend: LoadedBackend, card: Card, device: Device) -> int:
    """Half of what the weights and a full context leave of a GPU. Passes need some of the rest."""
    if (free := Memory(device).free_bytes()) is None:
        return _USUAL_CACHE_BYTES
    rows = MOST_NUMBERS // backend.widest_row * 3 // 4  # The others are for pages and short orders.
    most = min(rows - 2 * card.context, _MOST_AUTO_SLOTS) * backend.slot_bytes
    size = max(min((free - backend.pool_bytes(card.context)) // 2, most), 0)
    _log.info("The cache takes %d MiB", size >> 20)
    return size


def shared_out(cache_bytes: int, backend: Backend) -> tuple[int, int]:
    """As slots and states. A recurrent model's states take half."""
    states = cache_bytes // 2 // backend.state_bytes if backend.state_bytes else 0
    return (cache_bytes - states * backend.state_bytes) // backend.slot_bytes, states
