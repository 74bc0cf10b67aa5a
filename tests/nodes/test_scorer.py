import math

import numpy as np
import pytest

from logitree_nodes import InputError, Request, Setup
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import Reply
from logitree_nodes.scorer import Scorer
from tests.support import oracle
from tests.support.engine import id_tensors

INF, NAN = math.inf, math.nan
BANNED = (0, 2, 5, 1000)  # The last is past most of these rows.


@pytest.fixture
def scorer(tmp_path):
    Card(vocabulary=7, context=500, banned_ids=BANNED).write(tmp_path)
    return Scorer(Setup(tmp_path))


def score(scorer, rows, continuation, **columns):
    inputs = id_tensors([([1], continuation)], **columns)
    outputs = scorer.infer(Request(inputs | {"logits": np.array([rows], np.float32)}))
    return {name: array[0] for name, array in outputs.items()}


def assert_follows_the_rules(scorer, rows, continuation, temperature=1.0):
    ours = score(scorer, rows, continuation, temperature=temperature, entropy=True, ranks=True)
    entropy, ranks = oracle.positions(np.array(rows, np.float32), continuation, temperature)
    np.testing.assert_allclose(ours["token_entropy"], entropy, atol=1e-12)
    assert ours["token_ranks"].tolist() == ranks.tolist()
    expected = oracle.score(np.array(rows, np.float32), continuation, BANNED, temperature)
    np.testing.assert_allclose(ours["logprobs"], expected["logprobs"], rtol=1e-15, atol=1e-12)
    np.testing.assert_allclose(ours["sum"], expected["sum"], rtol=1e-15, atol=1e-11)
    assert ours["argmax"].tolist() == expected["argmax"]


CRAFTED = {
    "all equal": [1, 1, 1, 1, 1, 1, 1],
    "tied maxima": [0, 1, 0, 3, 3, 0, 3],
    "banned maxima": [9, 1, 8, 2, 2, 7, 0],
    "banned tie": [4, 0, 4, 0, 0, 4, 4],
    "signed zeros": [-1, -0.0, -1, 0.0, -1, -1, -1],
    "some -inf": [0, -INF, 1, -INF, 2, 3, -INF],
    "only banned are finite": [0, -INF, 1, -INF, -INF, 3, -INF],
    "all -inf": [-INF] * 7,
    "+inf": [0, 1, 2, INF, 4, INF, 6],
    "nan": [0, NAN, 2, 3, 4, 5, 1],
    "all nan": [NAN] * 7,
    "huge": [3.4e38, -3.4e38, 0, 3.4e38, 1e38, -1e38, 1],
    "tiny": [1e-45, 0, -1e-45, 1e-45, 2e-45, 0, 0],
}


@pytest.mark.parametrize("temperature", [1.0, 0.6, 1e-3])
@pytest.mark.parametrize("name", CRAFTED)
def test_crafted_logits(scorer, name, temperature):
    assert_follows_the_rules(scorer, [CRAFTED[name]] * 7, list(range(7)), temperature)


@pytest.mark.parametrize("seed", range(20))
def test_random_logits_full_of_ties(scorer, seed):
    random = np.random.default_rng(seed)
    width = random.integers(2, 40)
    rows = random.choice([-INF, -3, 0, 0, 2, 2, 80], (9, width))
    assert_follows_the_rules(scorer, rows, random.integers(0, width, 9).tolist())


def test_a_real_vocabulary_sums_as_in_vocabulary_order(scorer):
    rows = np.random.default_rng(0).normal(-90, 4, (4, 152_000))
    assert_follows_the_rules(scorer, rows, [0, 1000, 151_999, 77])


def test_sum_goes_left_to_right(scorer):
    rows = [[0, -1e16, -1]] + [[0, 0, -1]] * 200  # Each later term vanishes, if added in turn.
    ours = score(scorer, rows, [1] * 201)
    assert ours["sum"] == ours["logprobs"][0] != math.fsum(ours["logprobs"])


def test_top_k_keeps_banned_ids_and_orders_ties_by_id(scorer):
    row = CRAFTED["banned maxima"]
    ours = score(scorer, [row], [1], top_k=9, temperature=0.6)
    order = [0, 2, 5, 3, 4, 1, 6]
    assert ours["top_ids"][0].tolist() == [*order, -1, -1]
    expected = oracle.score([row] * 7, order, temperature=0.6)["logprobs"]
    np.testing.assert_allclose(ours["top_logprobs"][0], [*expected, NAN, NAN], atol=1e-12)


def test_each_token_is_read_from_the_row_before_it(scorer):
    logits = np.random.default_rng(1).normal(size=(2, 5, 7)).astype(np.float32)
    inputs = id_tensors([([1, 1, 1], [4, 6, 3]), ([1, 1], [6])]) | {"logits": logits}
    ours = scorer.infer(Request(inputs))
    first, second = oracle.score(logits[0, 2:], [4, 6, 3]), oracle.score(logits[1, 1:2], [6])
    expected = [first["logprobs"], [*second["logprobs"], NAN, NAN]]
    np.testing.assert_allclose(ours["logprobs"], expected, atol=1e-12)
    assert ours["argmax"][1, 1:].tolist() == [-1, -1]


def test_a_large_call_gives_way_and_ends_with_its_caller(scorer):
    large, tiny = Reply(), Reply()
    for rows, reply in (65_536, large), (1, tiny):
        ids = dict.fromkeys(["prompt_ids", "continuation_ids"], np.ones((rows, 1), np.int64))
        scorer.submit(Request(ids | {"logits": np.zeros((rows, 1, 7), np.float32)}), reply)
    while not tiny.done():
        scorer.step()
    assert tiny.result(0)["sum"] == pytest.approx(-math.log(7)) and large.cancel()
    assert not scorer.step()


def test_a_row_that_is_scored_in_several_steps(scorer):
    rows = np.random.default_rng(0).normal(size=(300, 1030)).astype(np.float32)
    ours = score(scorer, rows, list(range(300)), top_k=1024)
    expected = oracle.score(rows, range(300), BANNED)
    assert ours["argmax"].tolist() == expected["argmax"]
    assert ours["sum"][0] == pytest.approx(expected["sum"], abs=1e-9)
    assert (ours["top_ids"] == np.argsort(-rows, kind="stable")[:, :1024]).all()


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({}, "row_max is missing"),
        ({"logits": np.zeros((1, 1, 7), np.float32)}, "request 0: logits has 1 rows, not 2"),
        ({"logits": np.zeros((1, 2, 3), np.float32)}, r"is 3, outside \[0, 3\)"),
        ({"logits": np.zeros((1, 2, 7), np.float32), "row_max": np.zeros((1, 2))}, "not both"),
        ({"row_max": np.zeros((1, 5), np.float32)}, "one entry per continuation id"),
    ],
)
def test_refusals(scorer, extra, cause):
    with pytest.raises(InputError, match=cause):
        scorer.infer(Request(id_tensors([([1], [2, 3])]) | extra))
