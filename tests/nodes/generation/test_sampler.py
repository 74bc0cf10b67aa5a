from collections import Counter

import numpy as np
import pytest

from logitree_nodes.generation.options import SamplingOptions
from logitree_nodes.generation.sampler import Sampler

ODDS = [0.1, 0.4, 0.05, 0.25, 0.2]
DRAWS = 4000


def shares(logits, banned=(), **options):
    sample = Sampler(SamplingOptions("", seed=1, **options), banned)
    counts = Counter(sample(np.array(logits, np.float32)) for _ in range(DRAWS))
    return {token: count / DRAWS for token, count in counts.items()}


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, dict(enumerate(ODDS))),
        ({"temperature": 0.5}, {token: odds**2 for token, odds in enumerate(ODDS)}),
        ({"temperature": 0}, {1: 1}),
        ({"temperature": 1e-320}, {1: 1}),
        ({"top_k": 2}, {1: 0.4, 3: 0.25}),
        ({"top_k": 2, "temperature": 1e20}, {1: 1, 3: 1}),
        ({"top_k": 99}, dict(enumerate(ODDS))),
        ({"top_p": 0.7}, {1: 0.4, 3: 0.25, 4: 0.2}),
        ({"top_p": 0}, {1: 1}),
        ({"top_k": 3, "top_p": 0.7}, {1: 0.4, 3: 0.25}),
        ({"logit_bias": {2: np.log(10), 1: -100}}, {0: 0.1, 2: 0.5, 3: 0.25, 4: 0.2}),
        ({"banned": [1], "logit_bias": {1: 100}, "top_k": 2}, {3: 0.25, 4: 0.2}),
    ],
    ids=str,
)
def test_tokens_come_as_often_as_the_options_say(options, weights):
    expected = {token: weight / sum(weights.values()) for token, weight in weights.items()}
    assert shares(np.log(ODDS), **options) == pytest.approx(expected, abs=0.03)


def test_a_nucleus_of_many_tokens():
    drawn = shares(-np.arange(1000) * 1e-6, top_p=0.6)
    assert 590 < max(drawn) < 600


def test_logits_that_are_not_finite():
    assert shares([np.nan, 0, -np.inf]) == {1: 1}
    assert shares([0, np.inf, np.inf]) == {1: 1}
    with pytest.raises(ArithmeticError):
        shares([0, np.nan], banned=[0])
