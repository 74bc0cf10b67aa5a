"""Entropy, ranks and masks, through the logits node and its cache."""

import numpy as np
import pytest

from logitree_nodes import InputError, Request
from logitree_nodes.runtime.node import Reply, offer
from tests.support import exports
from tests.support.engine import Engine, bits, id_tensors, random_pairs
from tests.support.positions import check_positions

ALL = {"entropy": True, "ranks": True, "word_correction": True}


def test_against_the_oracle(llama, gpt2, tmp_path, monkeypatch):
    check_positions(Engine(llama), llama, 1e-4)
    check_positions(Engine(llama, precision="int16"), llama, 0.02)
    check_positions(Engine(exports.write(gpt2, tmp_path)), gpt2, 1e-4)
    monkeypatch.setenv("LOGITREE_ISA", "onnx")
    check_positions(Engine(gpt2), gpt2, 1e-4)


def test_no_bits_depend_on_the_batch_the_threads_or_what_else_is_asked(llama):
    pairs = random_pairs(np.random.default_rng(1), 8, longest=60)
    together = Engine(llama, threads=2).score(pairs, **ALL)
    alone = Engine(llama, cache_mb=0, pass_tokens=7)
    for row, pair in enumerate(pairs):
        assert bits(alone.score([pair]), 0, pair) == bits(together, row, pair)
        for option, name in ("entropy", "token_entropy"), ("ranks", "token_ranks"):
            own = alone.score([pair], **{option: True})[name][0]
            assert own.tobytes() == together[name][row, : len(own)].tobytes()


def test_a_kept_summary_answers_only_what_it_has(llama):
    engine, pairs = Engine(llama), [([1, 30], [40, 50, 60])]
    expected = engine.score(pairs, cache=False, **ALL)
    asked = [{}, {"entropy": True}, {"entropy": True}, {}, {"ranks": True}, ALL, {"ranks": True}]
    found = [engine.score(pairs, **options) for options in asked]
    assert [x["forward_passes"].item() for x in found] == [1, 1, 0, 0, 1, 1, 0]
    assert found[2]["token_entropy"].tolist() == expected["token_entropy"].tolist()
    assert found[6]["token_ranks"].tolist() == expected["token_ranks"].tolist()
    assert not found[3]["row_extras"].size
    engine.score(pairs, temperature=2.0)
    assert engine.score(pairs, temperature=2.0, entropy=True)["forward_passes"].item() == 1


@pytest.mark.parametrize("exported", [False, True])
def test_an_id_that_is_only_read_is_not_reduced(gpt2, tmp_path, exported):
    engine = Engine(exports.write(gpt2, tmp_path) if exported else gpt2, pass_tokens=2)

    def maxima(mask):
        inputs = id_tensors([([1], [5, 6, 7, 8, 9])]) | {"continuation_mask": np.array([mask])}
        offer(engine.logits, Request(inputs), reply := Reply())
        engine.drain()
        return reply.result(timeout=0)["row_max"][0]

    np.testing.assert_array_equal(maxima([2, 0, 0]), maxima([1]) * [1, np.nan, np.nan, 1, 1])
    with pytest.raises(InputError, match="request 0: continuation_mask must be"):
        maxima([-1])
