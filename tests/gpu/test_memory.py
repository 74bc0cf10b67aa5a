"""How large a pool is, and that it takes no more."""

import numpy as np
import pytest

from logitree_nodes import ModelError
from logitree_nodes.backends import paged_pool
from logitree_nodes.backends.device import Device
from logitree_nodes.backends.loading import auto_cache_bytes, load_backend
from logitree_nodes.backends.memory import Memory
from logitree_nodes.backends.selection import choose_device
from logitree_nodes.builder.recipe import Recipe
from logitree_nodes.builder.store import built_model
from logitree_nodes.runtime.card import Card
from tests.support.engine import Engine

PRECISIONS = ["float32", "bfloat16"]


def loaded(checkpoint, precision, device):
    card = Card.read(folder := built_model(str(checkpoint), Recipe(precision, for_gpu=True)))
    return load_backend(folder, card, chosen := choose_device(device)), card, chosen


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_pool_that_cannot_fit_is_refused_at_the_start(device, llama, precision):
    with pytest.raises(ModelError, match="lower --cache-mb or --context"):
        Engine(llama, device=device, precision=precision, cache_mb=1 << 33)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_default_cache_follows_the_free_memory(llama, precision, monkeypatch):
    backend, card, device = loaded(llama, precision, "cpu")
    for free in 0, 50 << 20, 400 << 20:
        monkeypatch.setattr(Memory, "free_bytes", lambda _, free=free: free)
        slots = auto_cache_bytes(backend, card, device) // backend.slot_bytes
        assert 0.49 * free <= slots * backend.slot_bytes <= 0.5 * free
        assert not free or backend.pool_bytes(slots + card.context) < 0.65 * free


def test_but_no_tensor_passes_what_cuda_can_count(llama, monkeypatch):
    """The limit is cut down, to one that a context alone nearly reaches."""
    monkeypatch.setattr(paged_pool, "MOST_NUMBERS", most := 200_000)
    backend, card, device = loaded(llama, "bfloat16", "cpu")
    with monkeypatch.context() as patch:
        patch.setattr(Memory, "free_bytes", lambda _: 1 << 40)
        cached = auto_cache_bytes(backend, card, device) // backend.slot_bytes
    backend.allocate(cached + card.context + 3072, 0)
    tensors = *backend._pool._flat.values(), backend._pool.tensors["pool.hidden"]
    assert cached > 0 and 0.99 * most < max(np.prod(x.shape()) for x in tensors) <= most
    with pytest.raises(ModelError, match="at most 2,147,483,647 numbers"):
        Memory(Device("cuda")).filled([1 << 20, 2048], "float32", 0)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_pool_is_asked_for_at_its_stated_size(device, llama, precision, monkeypatch):
    (backend, *_), zeros, sizes = loaded(llama, precision, device), Memory.zeros, []

    def counted(memory, shape, dtype):
        sizes.append(np.prod(shape) * (4 if dtype == "float32" else 2))
        return zeros(memory, shape, dtype)

    monkeypatch.setattr(Memory, "zeros", counted)
    backend.allocate(5000, 0)
    assert 0 <= sum(sizes) - backend.pool_bytes(5000) <= 100_000  # The plan's room for logits.


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
def test_and_takes_just_that_of_a_gpu(llama, precision):
    backend, _, device = loaded(llama, precision, "cuda")
    slots, before = (9 << 30) // backend.slot_bytes, Memory(device).free_bytes()
    backend.allocate(slots, 0)
    assert before - Memory(device).free_bytes() < backend.pool_bytes(slots) + (1 << 30)
