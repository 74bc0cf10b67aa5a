"""What is computed, and when."""

import numpy as np
import pytest

from logitree_nodes import InputError
from logitree_nodes.backends.onnx.backend import OnnxBackend
from tests.support import oracle
from tests.support.checkpoints import CONTEXT
from tests.support.engine import Engine, random_pairs

PAIR = (list(range(10, 50)), [3, 4])
LONG = [([row], [row + 5] * CONTEXT) for row in range(8)]


def distinct_prefixes(pairs):
    fed = [(*prompt, *continuation[:-1]) for prompt, continuation in pairs]
    return len({ids[: end + 1] for ids in fed for end in range(len(ids))})


def computed(outputs):
    return outputs["tokens_computed"].sum()


@pytest.mark.parametrize("seed", range(8))
def test_each_distinct_prefix_of_a_call_is_computed_once_without_a_cache(llama, seed):
    pairs = random_pairs(np.random.default_rng(seed), 40, longest=CONTEXT)
    outputs = Engine(llama, cache_mb=0, pass_tokens=[16, 100][seed % 2]).score(pairs)
    assert computed(outputs) == distinct_prefixes(pairs)
    assert outputs["tokens_requested"][:, 0].tolist() == [len(p + c) - 1 for p, c in pairs]


def test_callers_share_one_pass_and_its_prefixes(llama):
    engine = Engine(llama, cache_mb=0)
    calls = [engine.submit([(PAIR[0], [token, 4])])[1] for token in range(5)]
    assert not engine.logits.step()
    assert sum(computed(scores()) for scores in calls) == 40 + 5


@pytest.mark.parametrize("seed", range(12))
def test_callers_that_crowd_the_pool_still_compute_no_token_twice(llama, seed):
    random, calls = np.random.default_rng(seed), []
    engine = Engine(llama, cache_mb=seed % 2, pass_tokens=[16, 64, 512][seed % 3])
    for caller in range(12):
        pairs = random_pairs(random, 12, longest=[10, 100, CONTEXT][random.integers(3)])
        stem = [7] * random.choice([0, 200])
        pairs = [(stem + p, c) for p, c in pairs if len(stem + p + c) <= CONTEXT] or [PAIR]
        calls.append(
            (pairs, engine.submit(pairs, cache_salt=bytes([caller]), cache=caller % 3 > 0)[1])
        )
        for _ in range(random.integers(3)):
            engine.logits.step()
    engine.drain()
    for pairs, scores in calls:
        assert computed(scores()) == distinct_prefixes(pairs)


def test_callers_that_share_a_long_prefix_fit_into_one_pass(llama):
    engine = Engine(llama, cache_mb=0)
    prompt = [7] * 300
    for token in range(40):
        engine.submit([(prompt, [token, 1, 2]), (prompt, [token, 3, 4])])
    assert not engine.logits.step()


def test_an_uncached_call_pushes_nothing_out_of_the_cache(llama):
    engine = Engine(llama, cache_mb=1, pass_tokens=64)
    engine.score(LONG[:5])
    engine.score(LONG[5:], cache=False)
    assert computed(engine.score(LONG[:5])) == 0


def test_who_may_use_the_cache(llama):
    engine = Engine(llama)
    assert computed(engine.score([PAIR, PAIR], cache=False)) == 41  # Shared within the call,
    assert computed(engine.score([PAIR])) == 41  # but not written,
    assert computed(engine.score([PAIR], cache=False)) == 41  # and not read.
    assert computed(engine.score([PAIR])) == 0
    assert computed(engine.score([PAIR] * 2, cache_salt=[b"a", b"b"])) == 82
    assert computed(engine.score([PAIR], cache_salt=b"a")) == 0
    off = Engine(llama, cache_mb=0)
    assert [computed(off.score([PAIR])) for _ in range(2)] == [41, 41]


@pytest.mark.parametrize("change", [{"temperature": 0.5}, {"top_k": 6}])
def test_a_summary_that_lacks_something_is_projected_again(llama, change):
    engine = Engine(llama)
    engine.score([PAIR])
    changed, again = engine.score([PAIR], **change), engine.score([PAIR], **change)
    assert (computed(changed), changed["forward_passes"], again["forward_passes"]) == (0, 1, 0)


def test_the_cache_keeps_to_its_size(llama):
    engine = Engine(llama, cache_mb=1)
    slots = (1 << 20) // (4 * (3 * 2 * 16 + 48))  # Keys and values of 3 layers, and one state.
    assert computed(engine.score(LONG)) == 8 * CONTEXT > slots
    assert computed(engine.score(LONG[-5:])) == 0
    assert computed(engine.score(LONG[2:3])) == 6 * CONTEXT - slots
    assert computed(engine.score(LONG[:1])) == CONTEXT


@pytest.mark.parametrize("cache_mb", [0, 1, 100])
def test_a_short_call_is_served_between_the_passes_of_a_long_one(llama, cache_mb):
    engine = Engine(llama, cache_mb=cache_mb, pass_tokens=64)
    long, _ = engine.submit(LONG)
    engine.logits.step()
    short, _ = engine.submit([PAIR])
    engine.logits.step()
    assert (short.done(), long.done()) == (True, False)


@pytest.mark.parametrize("seed", range(8))
def test_no_crowd_of_long_calls_shuts_out_a_short_one(llama, seed):
    random, engine = np.random.default_rng(seed), Engine(llama, cache_mb=seed % 2, pass_tokens=32)
    for turn in range(6):
        stem = [7] * random.choice([40, 200])
        pairs = random_pairs(random, 4, longest=CONTEXT - len(stem))
        engine.submit([(stem + prompt, continuation) for prompt, continuation in pairs])
        engine.logits.step()
        short, _ = engine.submit([([turn, 1], [2])])
        for _ in range(turn + 2):  # A pass for each of those before it.
            engine.logits.step()
        assert short.done()


def test_a_short_call_goes_past_long_ones_that_wait_for_room(llama):
    engine = Engine(llama, cache_mb=0, pass_tokens=16)
    long = [engine.submit([pair])[0] for pair in LONG]
    engine.logits.step()
    short, _ = engine.submit([([1, 2], [3])])
    engine.logits.step()
    assert short.done() and not any(reply.done() for reply in long)


@pytest.mark.parametrize("length", [20, 70])
def test_a_flood_of_short_calls_does_not_starve_a_long_one(llama, length):
    engine = Engine(llama, cache_mb=0, pass_tokens=64)
    for turn in range(100):
        for caller in range(-(-70 // length)):
            engine.submit([([turn, caller] + [0] * length, [1])])
        if turn == 3:
            long, _ = engine.submit(LONG[:1])
        engine.logits.step()
    assert long.done()


def test_a_cancelled_call_stops_costing_passes(llama):
    engine = Engine(llama, pass_tokens=64)
    reply, _ = engine.submit(LONG)
    assert engine.logits.step()
    reply.cancel()
    assert not engine.logits.step()
    assert computed(engine.score(LONG)) == 8 * CONTEXT - 64


def test_a_bad_call_fails_alone(llama):
    engine = Engine(llama)
    (_, good), (_, bad) = engine.submit([PAIR]), engine.submit([PAIR, ([999], [1])])
    engine.drain()
    assert computed(good()) == 41
    with pytest.raises(InputError, match="request 1: prompt_ids"):
        bad()


def test_a_failed_pass_leaves_the_cache_sound(llama, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    engine = Engine(llama)
    with monkeypatch.context() as patch:
        patch.setattr(OnnxBackend, "fill", out_of_memory)
        with pytest.raises(MemoryError):
            engine.score([PAIR])
    expected = oracle.score_pair(llama, *PAIR)["sum"]
    assert engine.score([PAIR])["sum"][0, 0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_a_pass_that_runs_out_of_memory_fails_only_the_call_that_caused_it(
    llama, monkeypatch, seed
):
    def fill(model, work, real=OnnxBackend.fill):
        real(model, work)
        if 399 in work.ids:
            raise MemoryError

    random = np.random.default_rng(seed)
    calls = [random_pairs(random, 6, longest=CONTEXT, vocabulary=399) for _ in range(8)]
    expected = [Engine(llama).score(pairs)["sum"].tolist() for pairs in calls]
    monkeypatch.setattr(OnnxBackend, "fill", fill)
    engine, good, bad = (
        Engine(llama, cache_mb=seed % 2, pass_tokens=[64, 512][seed % 3 > 0]),
        [],
        [],
    )
    for pairs in calls:
        bad.append(engine.submit([([*pairs[0][0][:5], 399], [1])])[0])
        good.append(engine.submit(pairs)[1])
    engine.drain()
    assert [scores()["sum"].tolist() for scores in good] == expected
    assert all(isinstance(reply.exception(0), MemoryError) for reply in bad)
    assert engine.logits.healthy and engine.logits.readings()["queued_tokens"] == 0


def test_a_device_that_fails_every_pass_is_unhealthy_until_one_works(llama, monkeypatch):
    engine = Engine(llama)
    with monkeypatch.context() as patch:
        patch.setattr(OnnxBackend, "fill", lambda *_: 1 / 0)
        engine.submit([PAIR])
        engine.drain()
    assert not engine.logits.healthy
    engine.score([PAIR])
    assert engine.logits.healthy
