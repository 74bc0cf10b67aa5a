"""Isolated parts: their mask, their bits and their reuse."""

import numpy as np
import pytest

from logitree_nodes import InputError, Request
from logitree_nodes.runtime.node import Reply, offer
from tests.support import checkpoints, exports, oracle
from tests.support.checkpoints import CONTEXT
from tests.support.engine import Engine, bits, random_spans

A, B, C = (list(range(start, start + 40)) for start in (10, 110, 210))


def computed(engine, *documents, lead=(1,), **columns):
    """Of a prompt that has the documents between its lead and a question of two tokens."""
    prompt = [*lead, *(token for document in documents for token in document), 5, 6]
    spans = [0] * len(lead) + [n for n, document in enumerate(documents, 1) for _ in document]
    return engine.score([(prompt, [7])], spans=[spans], **columns)["tokens_computed"].sum()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_scores_are_those_of_the_block_mask(request, family):
    folder = request.getfixturevalue(family)
    pairs, spans = random_spans(np.random.default_rng(0), 30, longest=CONTEXT - 4)
    ours = Engine(folder, pass_tokens=100).score(pairs, spans=spans)
    assert ours["isolated"][:, 0].tolist() == [any(own) for own in spans]
    for row, (prompt, continuation) in enumerate(pairs):
        expected = oracle.score_pair(folder, prompt, continuation, spans[row])["logprobs"]
        np.testing.assert_allclose(ours["logprobs"][row, : len(expected)], expected, atol=2e-4)


ISOLATING = [family for family in checkpoints.FAMILIES if family not in checkpoints.RECURRENT]


@pytest.mark.parametrize("seed", range(len(ISOLATING)))
def test_the_bits_are_the_same_cold_or_warm(tmp_path, seed):
    folder = checkpoints.write(ISOLATING[seed], tmp_path)
    random, precision = np.random.default_rng(seed), ["float32", "float16"][seed % 4 == 1]
    pairs, spans = random_spans(random, 25, longest=CONTEXT - 4)
    cold = Engine(folder, precision=precision, cache_mb=0, threads=1)
    expected = [bits(cold.score([p], spans=[s]), 0, p) for p, s in zip(pairs, spans, strict=True)]
    settings = {"cache_mb": [0, 1, 64][seed % 3], "pass_tokens": [16, 512][seed % 2]}
    engine, calls = Engine(folder, precision=precision, threads=2, **settings), []
    for _ in range(10):  # Callers that crowd the pool, arrive at any time, and may leave.
        rows = random.permutation(len(pairs))[: random.integers(1, 12)]
        reply, scores = engine.submit(
            [pairs[row] for row in rows],
            spans=[spans[row] for row in rows],
            cache=(random.random(len(rows)) < 0.9).tolist(),
        )
        for _ in range(random.integers(4)):
            engine.logits.step()
        if not (random.random() < 0.2 and reply.cancel()):
            calls.append((rows, scores))
    engine.drain()
    assert calls
    for rows, scores in calls:
        outputs = scores()
        assert [bits(outputs, at, pairs[r]) for at, r in enumerate(rows)] == [
            expected[row] for row in rows
        ]


def test_a_block_is_computed_once_and_moves_anywhere(llama):
    engine = Engine(llama)
    assert computed(engine, A, B, A) == 1 + 80 + 2
    assert computed(engine, B, A, lead=(1, 2, 3)) == 2 + 2
    assert computed(engine, B, A, lead=(1, 2, 3)) == 0
    assert computed(engine, C, B[:25], A) == 40 + 2
    assert computed(engine, A, cache_salt=b"another tenant") == 43


def test_with_learned_positions_it_is_reused_in_its_place_only(gpt2):
    engine = Engine(gpt2)
    assert computed(engine, A, B) == 83
    assert computed(engine, C, B) == 42
    assert computed(engine, B, A) == 82


def test_strands_live_under_the_budget_and_moving_one_takes_no_room(llama):
    engine = Engine(llama, cache_mb=1)  # 1,820 tokens.
    documents = [[n + 3] * 100 for n in range(30)]
    for document in documents:
        computed(engine, document)
    for at in range(15, 28):
        assert computed(engine, documents[at + 2], documents[at], documents[at + 1]) == 2
    assert computed(engine, documents[0]) > 100


def test_a_prompt_may_be_one_block_as_long_as_the_context(llama):
    pair, spans = ([5, 6] * (CONTEXT // 2), [7]), [1] * CONTEXT
    ours = Engine(llama, cache_mb=0, pass_tokens=16).score([pair], spans=[spans])["sum"][0, 0]
    assert ours == pytest.approx(oracle.score_pair(llama, *pair)["sum"], abs=1e-4)


def test_whole_rows_of_logits(llama):
    ids, spans = [1, *A[:5], 9, *A[:5], 9], [0, 1, 1, 1, 1, 1, 0, 2, 2, 2, 2, 2]
    engine, inputs = Engine(llama), {"input_ids": np.array([ids]), "input_spans": np.array([spans])}
    offer(engine.logits, Request(inputs), reply := Reply())
    engine.drain()
    expected = oracle.forward(llama, ids, spans)
    np.testing.assert_allclose(reply.result()["logits"][0], expected, atol=1e-4)


def test_what_is_refused(llama, gpt2, tmp_path):
    with pytest.raises(InputError, match="request 0: prompt_spans must be 0"):
        Engine(llama).score([(A, [1])], spans=[[-1]])
    with pytest.raises(InputError, match="request 0: an ONNX export cannot isolate"):
        Engine(exports.write(gpt2, tmp_path)).score([(A, [1])], spans=[[1]])
