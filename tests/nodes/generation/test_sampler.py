from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from logitree_nodes.generation.candidates import Bias, read_candidates
from logitree_nodes.generation.options import SamplingOptions
from logitree_nodes.generation.penalties import Penalties
from logitree_nodes.generation.sampler import Sampler
from logitree_nodes.runtime.generation_config import GenerationConfig
from logitree_nodes.scoring.rules import RowOptions
from logitree_nodes.scoring.summary import Summary

ODDS = [0.1, 0.4, 0.05, 0.25, 0.2]
DRAWS = 4000
LEADERS = 256


def shares(logits, banned=(), **options):
    sampler = Sampler(SamplingOptions(seed=1, **options), banned, len(logits))
    counts = Counter(sampler.from_row(np.array(logits, np.float32)) for _ in range(DRAWS))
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


def summary_of(row, question, error=0.0):
    """`error` is that of the sum, as a GPU might have it."""
    ids = np.argsort(-np.where(np.isnan(row), -np.inf, row), kind="stable")[: question.top_k]
    with np.errstate(all="ignore"):
        total = np.exp((row.astype(float) - row.max()) / question.temperature).sum() * (1 + error)
    return Summary(row.max()[None], total[None], row[:1], ids[None], row[ids][None])


def choose(sampler, row, error=0.0):
    """The id, and whether the summary sufficed."""
    if sampler.wants_row:
        return sampler.from_row(row), False
    if found := sampler.from_summary(summary_of(row, sampler.question, error)):
        assert found[1] == row[found[0]]
        return found[0], True
    return sampler.from_row(row), False


def reference(row, options, banned, random):
    """With a full sort. Seeds' texts rest on this: one draw for a token, laid out in this order."""
    scores = row.astype(float)
    for token, amount in options.logit_bias.items():
        scores[token] += amount
    scores[banned] = scores[np.isnan(scores)] = -np.inf
    ids = np.argsort(-scores, kind="stable")[: options.top_k or None]
    if not options.temperature or scores[ids[0]] == np.inf:
        return ids[0]
    with np.errstate(over="ignore"):
        weights = np.exp((scores - scores[ids[0]]) / options.temperature)
    if options.top_p < 1:
        ids = ids[: (weights[ids].cumsum() < options.top_p * weights[ids].sum()).sum() + 1]
    elif not options.top_k:
        ahead = LEADERS if options.seed is None else 0
        ids = np.concatenate([ids[:ahead], np.sort(ids[ahead:])])
    return ids[(weights[ids].cumsum() <= random.random() * weights[ids].sum()).sum()]


@pytest.fixture
def entropy(monkeypatch):
    """Its `seed` stands in for the system's randomness."""
    source, default_rng = SimpleNamespace(seed=0), np.random.default_rng
    monkeypatch.setattr(
        np.random, "default_rng", lambda seed: default_rng(source.seed if seed is None else seed)
    )
    return source


def random_row(random, biased, size):
    row = random.normal(random.choice([0, -100]), random.choice([0.3, 2, 3, 6]), size)
    place = random.choice([0, 3, LEADERS - 5, LEADERS + 30, size // 2])  # Of the biased ids.
    row[biased] = np.sort(row)[-1 - place] + random.choice([0, 0, 0, 15, 900])
    if random.random() < 0.4:
        row = row.round()
    for value, chance, count in (np.nan, 0.05, 3), (np.inf, 0.05, 2), (-np.inf, 0.1, 3 * size):
        if random.random() < chance:
            row[random.integers(size, size=count)] = value
    return row.astype(np.float32)


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"seed": None},
        {"temperature": 0},
        {"top_k": 1},
        {"top_k": 40},
        {"top_k": 300, "top_p": 0.77},
        {"top_p": 0},
        {"top_p": 0.61},
        {"top_p": 0.97},
    ],
    ids=str,
)
def test_summaries_and_whole_rows_give_the_ids_of_a_full_sort(limits, entropy):
    random, size, sufficed = np.random.default_rng(0), 900, []
    for seed in range(100):
        biased = random.choice(size, random.choice([0, 3, 150]), replace=False).tolist()
        amounts = random.choice([-100, -2, -1, 0] + [0.5, 3] * (seed % 3 == 0), len(biased))
        temperature = random.choice([1, 1, 0.7, 1.5, 0.05, 1e-320, 1e20])
        chosen = {"temperature": temperature, "logit_bias": dict(zip(biased, amounts, strict=True))}
        options, banned = SamplingOptions(**{"seed": seed} | chosen | limits), biased[:2]
        entropy.seed = seed
        either, whole = (Sampler(options, banned, size) for _ in range(2))
        draws = np.random.default_rng(seed)
        for _ in range(5):
            row = random_row(random, biased, size)
            token, from_summary = choose(either, row, random.uniform(-5e-6, 5e-6))
            assert token == whole.from_row(row) == reference(row, options, banned, draws)
            sufficed.append(from_summary)
    assert 0.3 < np.mean(sufficed) < 1


@pytest.mark.parametrize(
    ("options", "fewest", "most"),
    [
        ({"temperature": 0}, 0, 0),
        ({"temperature": 0, "logit_bias": {7: 2, 8: -100}}, 0, 0),
        ({"top_k": 50, "top_p": 0.9}, 0, 0),
        ({"top_p": 0.9}, 0, 0),
        ({"seed": None}, 1, 30),
        ({}, 60, 240),
        ({"temperature": 0.7}, 0, 10),
    ],
    ids=str,
)
def test_how_many_of_300_tokens_need_a_whole_row(entropy, options, fewest, most):
    """Odds fall as rank to the power -1.6, so 2% of the weight lies outside the candidates."""
    random, row = np.random.default_rng(0), -1.6 * np.log(np.arange(1, 5001, dtype=np.float32))
    sampler = Sampler(SamplingOptions(**{"seed": 1} | options), [0, 1], len(row))
    whole = sum(not choose(sampler, random.permutation(row))[1] for _ in range(300))
    assert fewest <= whole <= most


def test_a_raised_id_may_win_from_outside_the_candidates():
    row = np.linspace(0, -3, 600, dtype=np.float32)
    for amount, expected in (1, (0, True)), (2, (0, False)), (4, (599, False)):
        options = SamplingOptions(temperature=0, logit_bias={599: amount})
        assert choose(Sampler(options, [], 600), row) == expected


def test_a_candidate_that_is_lowered_into_a_tie_may_lose_it_to_another_id():
    row, question = np.array([0, 0, 0, 1], np.float32), RowOptions(top_k=2)
    assert read_candidates(summary_of(row, question), question, Bias({3: -1})).ids.tolist() == [0]


def test_with_a_seed_the_ids_before_the_first_candidate_keep_their_share():
    row = np.log(np.repeat([1, 1000, 2], [344, 1, 255]), dtype=np.float32)
    for seed in range(50):
        options = SamplingOptions(seed=seed)
        expected = reference(row, options, [], np.random.default_rng(seed))
        assert choose(Sampler(options, [], 600), row)[0] == expected


def test_an_error_in_the_sum_moves_no_border():
    """The nucleus is the first id by a hair, which a sum that is a little high would hide."""
    row = np.full(300, -np.inf, np.float32)
    row[:2] = 2e-6, 0
    for seed in range(20):
        assert choose(Sampler(SamplingOptions(seed=seed, top_p=0.5), [], 300), row, 5e-6)[0] == 0


def test_without_a_seed_the_candidates_and_the_others_get_their_shares(entropy):
    odds = np.repeat([1, 5, 2, 4], 150) / 1800
    sampler, row = Sampler(SamplingOptions(), [], 600), np.log(odds, dtype=np.float32)
    tokens, sufficed = zip(*(choose(sampler, row) for _ in range(DRAWS)), strict=True)
    drawn = np.bincount(np.array(tokens) // 150) / DRAWS
    assert drawn == pytest.approx(odds[::150] * 150, abs=0.025)
    assert 0.2 < np.mean(sufficed) < 0.8


def test_summaries_that_keep_falling_short_are_given_up_for_a_while():
    sampler, flat = Sampler(SamplingOptions(seed=0), [], 20_000), np.zeros(20_000, np.float32)
    asked = []
    for _ in range(40):
        asked.append(not sampler.wants_row)
        choose(sampler, flat)
    assert asked[:4] == [True, True, True, False] and 3 < sum(asked) < 8


@pytest.mark.parametrize(
    ("options", "top"), [({"temperature": 0}, 3), ({"top_k": 9, "logit_bias": {7: -1, 1: 5}}, 12)]
)
def test_it_asks_for_no_more_candidates_than_it_needs(options, top):
    sampler = Sampler(SamplingOptions(**options), [0, 1], 5000)
    assert sampler.question.top_k == top and not sampler.wants_row


@pytest.mark.parametrize(
    "options",
    [{"top_k": 1023}, {"logit_bias": {7: 100}}, {"logit_bias": dict.fromkeys(range(800), -1)}],
)
def test_options_that_go_straight_to_a_whole_row(options):
    assert Sampler(SamplingOptions(**options), [0, 1], 5000).wants_row


@pytest.mark.parametrize("limits", [{}, {"temperature": 0}, {"top_k": 40}, {"top_p": 0.8}], ids=str)
def test_a_penalty_gives_the_same_ids_from_summaries(limits):
    random, size, sufficed = np.random.default_rng(0), 900, 0
    for seed in range(60):
        options, factor = SamplingOptions(seed=seed, **limits), random.choice([0.8, 1.05, 1.3, 9])
        ids = random.integers(size, size=random.choice([1, 30, 600])).tolist()
        penalties = Penalties(GenerationConfig(repetition_penalty=factor), ids, [], size)
        sampler, draws = Sampler(options, [], size, penalties), np.random.default_rng(seed)
        for _ in range(5):
            row = random.normal(random.choice([0, -9]), 4, size).astype(np.float32)
            changed = row.astype(float)
            changed[ids] = np.where(row[ids] < 0, changed[ids] * factor, changed[ids] / factor)
            token, from_summary = choose(sampler, row)
            assert token == reference(changed, options, [], draws)
            sampler.push(token)
            ids.append(token)
            sufficed += from_summary
    assert sufficed > 60
