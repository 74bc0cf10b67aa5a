"""A user's own ONNX file, behind the same logits node."""

import numpy as np
import pytest
from onnx import TensorProto

from logitree_nodes import ModelError
from logitree_nodes.backends.export.model import Export
from tests.support import exports, oracle
from tests.support.checkpoints import CONTEXT
from tests.support.engine import Engine, random_pairs

KINDS = {
    "plain": {},
    "with a past": {"past": True, "external": True},
    "32-bit ids": {"ints": TensorProto.INT32},
    "open width": {"width": "vocabulary", "config": {"n_positions": CONTEXT}},
    "one row": {"shape": (1, "length")},
    "fixed shape": {"shape": (3, 160), "past": True},
}


@pytest.fixture(scope="module")
def plain(gpt2, tmp_path_factory):
    return exports.write(gpt2, tmp_path_factory.mktemp("plain"))


@pytest.mark.parametrize("kind", KINDS)
def test_callers_that_share_batches_get_the_scores_of_fresh_passes(gpt2, tmp_path, kind):
    engine, random = Engine(exports.write(gpt2, tmp_path, **KINDS[kind])), np.random.default_rng(0)
    calls = []
    for temperature in 1.0, 0.6, 1.0:
        pairs = random_pairs(random, 8)
        calls.append((pairs, temperature, engine.submit(pairs, temperature=temperature)[1]))
        engine.logits.step()
    engine.drain()
    for pairs, temperature, scores in calls:
        ours = scores()
        for logprobs, argmax, pair in zip(ours["logprobs"], ours["argmax"], pairs, strict=True):
            expected = oracle.score_pair(gpt2, *pair, temperature=temperature)
            np.testing.assert_allclose(logprobs[: len(pair[1])], expected["logprobs"], atol=3e-4)
            assert argmax[: len(pair[1])].tolist() == expected["argmax"]


@pytest.mark.parametrize("causal", [True, False])
def test_a_model_that_sees_the_future_gets_a_warning(gpt2, tmp_path, caplog, causal):
    Engine(exports.write(gpt2, tmp_path, causal=causal))
    assert ("change with later tokens" in caplog.text) != causal


def test_float16_logits(gpt2, tmp_path):
    engine, pair = Engine(exports.write(gpt2, tmp_path, logits=TensorProto.FLOAT16)), ([5], [6, 7])
    expected = oracle.score_pair(gpt2, *pair)["logprobs"]
    np.testing.assert_allclose(engine.score([pair])["logprobs"][0], expected, atol=0.01)


def test_a_sequence_that_starts_another_is_not_fed_again(plain):
    prompt = list(range(10, 30))
    outputs = Engine(plain).score([(prompt, [7]), (prompt, [8]), (prompt, [7, 9]), ([1], [2])])
    assert (outputs["tokens_requested"].sum(), outputs["tokens_computed"].sum()) == (62, 22)


def test_a_short_call_is_served_between_the_batches_of_a_long_one(plain):
    engine = Engine(plain, pass_tokens=200)
    long, _ = engine.submit([([n] * 100, [1]) for n in range(10)])
    engine.logits.step()
    short, _ = engine.submit([([1], [2])])
    engine.logits.step()
    assert short.done() and not long.done()
    long.cancel()
    assert not engine.logits.step()


def test_a_failure_stays_with_its_caller(plain, monkeypatch):
    def picky(export, sequences):
        if any(13 in ids for ids in sequences):
            raise RuntimeError("unlucky")
        return logits(export, sequences)

    engine, logits = Engine(plain), Export.logits
    monkeypatch.setattr(Export, "logits", picky)
    (bad, _), (_, good) = engine.submit([([13], [2])]), engine.submit([([12], [2])])
    engine.drain()
    assert str(bad.exception()) == "unlucky" and good()["sum"][0, 0] < 0


@pytest.mark.parametrize(
    ("options", "context"),
    [
        ({}, CONTEXT),
        ({"shape": (1, 40)}, 40),
        ({"config": {}}, 1024),
        ({"config": {"n_positions": 300, "original_max_position_embeddings": 64}}, 64),
    ],
)
def test_where_the_context_comes_from(gpt2, tmp_path, options, context):
    engine = Engine(exports.write(gpt2, tmp_path, **options))
    outputs = engine.score([([5] * context, [6]), ([5] * context, [6, 7])], dry_run=True)
    assert outputs["over_ctx"].tolist() == [[False], [True]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"extra_input": "token_type_ids"}, "takes token_type_ids"),
        ({"logits": TensorProto.DOUBLE}, "DOUBLE logits"),
        ({"shape": ("batch", 1)}, "cannot run on three tokens"),
    ],
)
def test_a_model_that_cannot_be_scored_is_refused(gpt2, tmp_path, options, cause):
    with pytest.raises(ModelError, match=cause):
        Engine(exports.write(gpt2, tmp_path, **options))
