import tracemalloc

import numpy as np
import pytest

from logitree_nodes.engine.kv_cache import KvCache
from logitree_nodes.engine.radix_tree import RadixTree, Scope

SHARED = Scope()


def visit(tree, tokens, scope=SHARED):
    path = tree.acquire(np.array(tokens).tobytes(), scope)
    tree.release(path)
    return path.matched


@pytest.mark.parametrize("seed", range(30))
def test_a_slot_always_holds_the_prefix_that_it_is_matched_for(seed):
    random, capacity = np.random.default_rng(seed), 40
    tree, contents, held = RadixTree(capacity), {}, []
    scopes = [SHARED, SHARED, Scope(b"tenant"), Scope(owner=object())]
    for _ in range(300):
        tokens, scope = random.integers(0, 2, random.integers(1, 14)), scopes[random.integers(4)]
        prefixes = [(scope, *tokens[: end + 1].tolist()) for end in range(len(tokens))]
        in_use = {prefix for _, theirs in held for prefix in theirs}
        path = tree.acquire(tokens.tobytes(), scope)
        assert (path is not None) == (len(in_use.union(prefixes)) <= capacity)
        if path:
            assert path.matched >= len(in_use.intersection(prefixes))
            contents.update(list(zip(path.slots.tolist(), prefixes, strict=True))[path.matched :])
            held.append((path, prefixes))
        for path, prefixes in held:
            assert [contents[slot] for slot in path.slots] == prefixes
        while held and random.random() < 0.45:
            tree.release(held.pop(random.integers(len(held)))[0])
        if random.random() < 0.2:
            tree.trim(limit := random.integers(capacity))
            owners = [key[0].owner for key in {prefix for _, theirs in held for prefix in theirs}]
            shared = owners.count(None)
            assert tree.used <= max(limit, shared) + len(owners) - shared
    for path, _ in held:
        tree.release(path)
    tree.trim(0)
    assert tree.used == 0


def test_the_least_recently_used_goes_first_and_from_its_end():
    tree = RadixTree(100)
    for tokens in ([1, 2, 3, 4], [5, 6, 7, 8], [1, 2, 3, 4]):
        visit(tree, tokens)
    tree.trim(5)
    assert (visit(tree, [1, 2, 3, 4]), visit(tree, [5, 6, 7, 8])) == (4, 1)


def test_an_owned_scope_is_not_kept_and_pushes_nothing_out():
    tree, owned = RadixTree(100), Scope(owner=object())
    visit(tree, [1, 2, 3])
    assert visit(tree, [1, 2, 3, 4], owned) == 0
    tree.trim(3)
    assert (visit(tree, [1, 2, 3]), visit(tree, [1, 2], owned)) == (3, 0)


def test_a_sequence_that_grows_by_single_tokens_stays_one_edge():
    tree = RadixTree(100)
    held = tree.acquire(np.arange(1).tobytes(), SHARED)
    for length in range(2, 100):
        held, before = tree.acquire(np.arange(length).tobytes(), SHARED), held
        tree.release(before)
    assert len(held.tip.slots) == 99


def test_a_large_cache_takes_no_memory_from_the_heap_before_it_is_used():
    """Where an earlier model has been, the heap's zeros are written at once."""
    tracemalloc.start()
    try:
        tree, kv_cache = RadixTree(slots := 1 << 20), KvCache(slots)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    unwritten = sum(array.nbytes for array in kv_cache.summaries.arrays)
    assert peak - unwritten < slots // 10
    assert tree.acquire(np.arange(3).tobytes(), Scope()).slots.tolist() == [0, 1, 2]
