"""From a built model to its back end, and to the size of its cache."""

import logging
from pathlib import Path
from typing import Protocol

from logitree_nodes.backends.cuda.driver import Context
from logitree_nodes.backends.device import Device
from logitree_nodes.backends.onnx.backend import OnnxBackend
from logitree_nodes.backends.onnx.pool import Pool
from logitree_nodes.backends.selection import has_cuda_kernels, with_c_kernels
from logitree_nodes.engine.admission import capacity
from logitree_nodes.engine.backend import Backend
from logitree_nodes.engine.scheduler import LONGEST_SHORT_GROUP
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import ModelError
from logitree_nodes.runtime.sharing import SharedDevice

_log = logging.getLogger(__name__)

_USUAL_CACHE_BYTES = 1 << 30
_MOST_AUTO_SLOTS = 1 << 20  # Each also takes some of the host's memory.


class LoadedBackend(Backend, Protocol):
    pool: Pool


def load_backend(folder: Path, card: Card, device: Device) -> LoadedBackend:
    if card.precision == "bfloat16" and device.kind == "webgpu":
        raise ModelError("WebGPU has no bfloat16: use --precision float16")
    if not has_cuda_kernels(device, card):
        return OnnxBackend(folder, card, with_c_kernels(device, card))
    from logitree_nodes.backends.cuda.backend import CudaBackend  # Only an extra brings Triton.

    return CudaBackend(folder, card, device)


def auto_cache_bytes(
    backend: LoadedBackend, card: Card, device: Device, shared: SharedDevice | None = None
) -> int:
    """Half of what the weights and a full context leave of a GPU. Passes need some of the rest.

    It is measured for the first of the models that have it in common, so no swap shrinks it.
    """
    if (free := free_bytes(device)) is None:
        return _USUAL_CACHE_BYTES
    slots = min(
        backend.pool.most_slots - capacity(card.context, 0, LONGEST_SHORT_GROUP), _MOST_AUTO_SLOTS
    )
    most = slots * backend.slot_bytes * (2 if backend.state_bytes else 1)
    shared = shared or SharedDevice()
    if shared.auto_bytes is None:
        shared.auto_bytes = (free - card.context * backend.slot_bytes) // 2
    size = max(min(shared.auto_bytes, most), 0)
    _log.info("The cache takes %d MiB", size >> 20)
    return size


def free_bytes(device: Device) -> int | None:
    """Where that can be known."""
    return Context(device.index).free_bytes() if device.kind == "cuda" else None


def shared_out(cache_bytes: int, backend: Backend) -> tuple[int, int]:
    """As slots and states. A recurrent model's states take half."""
    if not backend.state_bytes:
        return cache_bytes // backend.slot_bytes, 0
    return cache_bytes // 2 // backend.slot_bytes, cache_bytes // 2 // backend.state_bytes
