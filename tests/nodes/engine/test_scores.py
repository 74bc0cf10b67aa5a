"""Packing, tiling and the cache never show in a score."""

import numpy as np
import pytest

from logitree_nodes import InputError
from logitree_nodes.backends.device import PROFILES
from tests.support import checkpoints, oracle
from tests.support.checkpoints import CONTEXT, STATE, VOCABULARY
from tests.support.engine import Engine, bits, random_pairs


@pytest.fixture(params=["kernels", "bodies"])
def lowering(request, monkeypatch):
    monkeypatch.setenv("LOGITREE_ISA", "onnx" if request.param == "bodies" else "")


@pytest.fixture(scope="module")
def real_sized(tmp_path_factory):
    """Heads of 64 and long sequences, which are what make the kernels block and split work."""
    return checkpoints.write_llama(
        tmp_path_factory.mktemp("wide"),
        hidden_size=320,
        num_attention_heads=5,
        num_key_value_heads=1,
        num_hidden_layers=2,
        max_position_embeddings=700,
    )


@pytest.fixture(scope="module")
def wide_heads(tmp_path_factory):
    sizes = {"hidden_size": 256, "num_attention_heads": 1, "num_key_value_heads": 1}
    return checkpoints.write_llama(tmp_path_factory.mktemp("heads"), num_hidden_layers=2, **sizes)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_packed_scores_are_those_of_fresh_passes(request, lowering, family):
    folder = request.getfixturevalue(family)
    pairs = random_pairs(np.random.default_rng(0), 25, longest=CONTEXT + 1)
    ours = Engine(folder, pass_tokens=200).score(pairs)
    for row, (prompt, continuation) in enumerate(pairs):
        banned = (0, 1, 2) if family == "llama" else ()
        expected = oracle.score_pair(folder, prompt, continuation, banned=banned)
        logprobs = ours["logprobs"][row, : len(continuation)]
        np.testing.assert_allclose(logprobs, expected["logprobs"], atol=2e-4)
        assert ours["argmax"][row, : len(continuation)].tolist() == expected["argmax"]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(1, 6))]
)
@pytest.mark.parametrize(
    ("family", "longest"), [("llama", 300), ("gpt2", 300), ("real_sized", 700), ("wide_heads", 150)]
)
def test_bits_depend_on_the_request_alone(request, monkeypatch, lowering, family, longest, seed):
    folder, random = request.getfixturevalue(family), np.random.default_rng(seed)
    pairs = random_pairs(random, 34, longest=longest)
    temperatures = random.choice([1.0, 1.0, 0.6], len(pairs)).tolist()
    top_ks = random.choice([0, 0, 3, 20], len(pairs)).tolist()
    alone = Engine(folder, cache_mb=0, threads=1, pass_tokens=longest)
    expected = [
        bits(alone.score([pair], temperature=temperature, top_k=top_k), 0, pair, top_k)
        for pair, temperature, top_k in zip(pairs, temperatures, top_ks, strict=True)
    ]

    logits_bytes = 4 * VOCABULARY * [1000, 7, 33][seed % 3]
    monkeypatch.setitem(PROFILES, "cpu", PROFILES["cpu"]._replace(logits_bytes=logits_bytes))
    settings = {"cache_mb": [0, 1, 64][seed % 3], "threads": [2, 3][seed % 2]}
    engine = Engine(folder, pass_tokens=[512, 37, 129, 16, 64, 300][seed], **settings)
    calls = []
    for _ in range(8):  # Callers that arrive while others are half done, and some that leave.
        rows = random.permutation(len(pairs))[: random.integers(1, len(pairs) + 1)]
        reply, scores = engine.submit(
            [pairs[row] for row in rows],
            temperature=[temperatures[row] for row in rows],
            top_k=[top_ks[row] for row in rows],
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
        for at, row in enumerate(rows):
            assert bits(outputs, at, pairs[row], top_ks[row]) == expected[row]


@pytest.mark.parametrize("precision", ["float32", "float16", "int16"])
@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_equal_bits_in_every_family_and_precision(tmp_path, family, precision):
    folder, pairs = checkpoints.write(family, tmp_path), random_pairs(np.random.default_rng(0), 12)
    together = Engine(folder, precision=precision, pass_tokens=77, threads=2).score(pairs)
    alone = Engine(folder, precision=precision, cache_mb=0, threads=1)
    for row, pair in enumerate(pairs):
        assert bits(together, row, pair) == bits(alone.score([pair]), 0, pair)


@pytest.mark.parametrize("length", [1, 15, 16, 17, 31, 32, 33, 128, 129])
def test_a_cache_hit_loses_and_shifts_no_row(llama, length):
    prompt = list(range(10, 10 + length))
    a, b, whole = (prompt, [7, 8]), (prompt, [9]), (prompt[:1], [*prompt[1:], 7])
    warm, cold = Engine(llama), Engine(llama, cache_mb=0)
    for pairs in ([a], [a], [a, b], [b, a], [b], [whole], [whole]):
        outputs = warm.score(pairs)
        for row, pair in enumerate(pairs):
            assert bits(outputs, row, pair) == bits(cold.score([pair]), 0, pair)
    assert (outputs["tokens_computed"].sum(), outputs["forward_passes"][0, 0]) == (0, 0)


@pytest.mark.parametrize("layers", [1, 3])
def test_a_token_that_makes_nan_spoils_no_row_before_it(tmp_path, lowering, layers):
    def spoil(weights):
        weights["model.embed_tokens.weight"][50] = np.inf

    folder = checkpoints.write_llama(tmp_path, edit=spoil, num_hidden_layers=layers)
    sound, spoilt = ([3], [4, 5, 6]), ([3], [4, 5, 50, 7])
    engine = Engine(folder)
    assert np.isnan(engine.score([spoilt])["logprobs"][0]).tolist() == [False] * 3 + [True]
    assert bits(engine.score([sound]), 0, sound) == bits(Engine(folder).score([sound]), 0, sound)


def test_the_last_position_fits_and_the_next_does_not(gpt2):
    fits, too_long = ([5] * (CONTEXT - 1), [6, 7]), ([5] * CONTEXT, [6, 7])
    ours = Engine(gpt2).score([too_long, fits])
    assert ours["over_ctx"].tolist() == [[True], [False]]
    assert np.isnan([*ours["logprobs"][0], *ours["sum"][0]]).all()
    assert ours["argmax"][0].tolist() == [-1, -1]
    assert ours["sum"][1, 0] == pytest.approx(oracle.score_pair(gpt2, *fits)["sum"], abs=1e-4)


def test_state_tokens_are_fed_but_never_predicted(tmp_path):
    folder = checkpoints.write_llama(tmp_path, state_tokens=STATE)
    engine, turn = Engine(folder), [20, 5, 21, 6, 22]
    pair = ([*turn, 400, 401, 402, 20], [9, 21])
    expected = oracle.score_pair(folder, *pair)["logprobs"]
    np.testing.assert_allclose(engine.score([pair])["logprobs"][0], expected, atol=1e-4)
    with pytest.raises(InputError, match=r"request 1: .*position 5"):  # Although it is over_ctx.
        engine.score([pair, ([*turn, 400, 401] + [5] * CONTEXT, [9])])
