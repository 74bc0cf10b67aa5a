"""What a large call costs the others."""

import tracemalloc

import numpy as np
import pytest

from logitree_nodes import InputError, Request
from logitree_nodes.runtime.node import BusyError, Reply, offer
from tests.support import checkpoints, oracle
from tests.support.engine import Engine

TINY = [([1, 2], [3])]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    sizes = {"max_position_embeddings": 8192, "num_hidden_layers": 1, "hidden_size": 24}
    return checkpoints.write_llama(tmp_path_factory.mktemp("deep"), **sizes)


def after_one_prompt(engine, rows, length, last=5):
    continuations = np.full((rows, 2), 5)
    continuations[:, 0], continuations[-1, 1] = np.arange(rows) % 400, last
    prompts = np.broadcast_to(np.arange(length) % 400, (rows, length))
    inputs = {"prompt_ids": prompts, "continuation_ids": continuations}
    offer(engine.logits, Request(inputs), reply := Reply())
    return reply


def queued(engine, rows, length):
    """The reply of a call, once it is in the queue or refused."""
    before = engine.logits.readings()["queued_tokens"]
    reply = after_one_prompt(engine, rows, length)
    while engine.logits.readings()["queued_tokens"] == before and not reply.done():
        engine.logits.step()
    return reply


def test_a_tiny_call_is_answered_while_a_large_one_is_checked(llama, monkeypatch):
    engine = Engine(llama)
    monkeypatch.setattr("logitree_nodes.runtime.turns.TURN_SECONDS", 0)
    large = after_one_prompt(engine, 65_536, 2, last=999)
    tiny, _ = engine.submit(TINY)
    assert engine.logits.step()
    assert tiny.done() and not large.done()
    large.cancel()
    assert not engine.logits.step()


def test_a_call_that_took_turns_is_scored_or_refused_as_any_other(llama):
    engine = Engine(llama)
    bad = after_one_prompt(engine, 600, 2, last=999)
    outputs = engine.score(pairs := [([7] * 200, [row % 3, 4]) for row in range(600)])
    expected = [oracle.score_pair(llama, *pair)["sum"] for pair in pairs[:3]]
    assert outputs["sum"][:, 0] == pytest.approx(expected * 200, abs=1e-4)
    assert outputs["tokens_computed"].sum() == 203
    with pytest.raises(InputError, match="request 599: continuation_ids"):
        bad.result(0)


def test_waiting_rows_keep_no_copy_of_their_prompt(deep):
    engine, rows, length = Engine(deep, cache_mb=0, pass_tokens=16), 600, 8000
    tracemalloc.start()
    reply = queued(engine, rows, length)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert not reply.done() and peak < 8 * rows * length / 5


def test_the_largest_call_leaves_room_in_the_queue_for_small_ones_only(deep):
    engine = Engine(deep, cache_mb=0, pass_tokens=16)
    first = queued(engine, 4200, 8000)
    assert engine.logits.readings()["queued_tokens"] > 2**25
    tiny, _ = engine.submit(TINY)
    engine.logits.step()
    assert tiny.result(0) and not first.done()
    assert isinstance(queued(engine, 2100, 8000).exception(0), BusyError)


@pytest.mark.parametrize("passes_before", [0, 1])
def test_behind_a_large_call_brief_ones_get_every_second_pass_to_themselves(llama, passes_before):
    engine = Engine(llama, cache_mb=0, pass_tokens=64)
    large, _ = engine.submit([([1], [5] * 320)])
    for _ in range(passes_before):
        engine.logits.step()
    brief = [engine.submit([([row, 2], [3])])[0] for row in (7, 8)]
    for _ in range(2 - passes_before):
        engine.logits.step()
    assert all(reply.done() for reply in brief)
    large.cancel()
    assert engine.logits.readings()["tokens_computed_total"] == 64 + 4


@pytest.mark.parametrize(("length", "passes"), [(100, 1), (4000, 4)])
def test_a_pass_takes_fewer_branches_of_a_long_prompt(deep, length, passes):
    """A branch counts as 5 queries, and a pass has 2**21 cells, so 4,000 keys allow 105."""
    engine = Engine(deep)
    engine.score([((np.arange(length) % 400).tolist(), [0])])
    reply = after_one_prompt(engine, 400, length)
    engine.drain()
    assert reply.result(0)["forward_passes"][0, 0] == passes
