"""How large a pool is, and that it takes no more."""

import pytest

from logitree_nodes import ModelError
from logitree_nodes.backends import loading
from logitree_nodes.backends.cuda.driver import Buffer
from logitree_nodes.backends.loading import auto_cache_bytes, load_backend
from logitree_nodes.backends.onnx import pool
from logitree_nodes.backends.selection import choose_device
from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.builds.store import built_model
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
        monkeypatch.setattr(loading, "free_bytes", lambda _, free=free: free)
        slots = auto_cache_bytes(backend, card, device) // backend.slot_bytes
        assert 0.49 * free <= slots * backend.slot_bytes <= 0.5 * free
        assert not free or (slots + card.context) * backend.slot_bytes < 0.65 * free


def test_but_no_tensor_passes_what_cuda_can_count(cuda, llama, monkeypatch):
    """The limit is cut down, to one that a context alone nearly reaches."""
    monkeypatch.setattr(pool, "MOST_NUMBERS", most := 200_000)
    backend, card, device = loaded(llama, "bfloat16", cuda)
    monkeypatch.setattr(loading, "free_bytes", lambda _: 1 << 40)
    slots = auto_cache_bytes(backend, card, device) // backend.slot_bytes + card.context + 3072
    backend.allocate(slots, 0)
    assert 0.99 * most < slots * 48 <= most  # The widest is the stream.
    with pytest.raises(ModelError, match="at most 200,000 numbers"):
        backend.allocate(slots + 1, 0)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_pool_is_asked_for_at_its_stated_size(cuda, llama, precision, monkeypatch):
    (backend, *_), made, sizes = loaded(llama, precision, cuda), Buffer.__init__, []
    monkeypatch.setattr(Buffer, "__init__", lambda *x, **y: sizes.append(x[2]) or made(*x, **y))
    backend.allocate(5000, 0)
    keys_and_values = 3 * 2 * 16 * (4 if precision == "float32" else 2)
    assert sum(sizes) == 5000 * backend.slot_bytes == 5000 * (keys_and_values + 4 * 48)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
def test_and_takes_just_that_of_a_gpu(llama, precision):
    backend, _, device = loaded(llama, precision, "cuda")
    slots, before = (9 << 30) // backend.slot_bytes, loading.free_bytes(device)
    backend.allocate(slots, 0)
    assert before - loading.free_bytes(device) < slots * backend.slot_bytes + (1 << 30)
