"""The methods, on a model that is a table."""

import math

import numpy as np
import pytest

from logitree_nodes.choice.ranking import METHODS, ScoredChoice, winner
from logitree_nodes.runtime.turns import finish


def choose(method, table, *texts):
    """`table` gives the probability of each next word, by the words before it."""
    words = sorted({word for odds in table.values() for word in odds})
    options = []
    for text in texts:
        own = text.split()
        rows = [table[" ".join(own[:at])] for at in range(len(own))]
        logprobs = np.log([row[word] for row, word in zip(rows, own, strict=True)])
        ranked = [sorted(row, key=row.get, reverse=True) for row in rows]
        top_ids = [np.array([words.index(word) for word in best]) for best in ranked]
        top = [np.log(sorted(row.values(), reverse=True)) for row in rows]
        ids = tuple(map(words.index, own))
        totals = logprobs.sum(), None, math.nan
        options.append(ScoredChoice(text, ids, logprobs, *totals, top_ids, top))
    index, probabilities = winner(np.array(finish(METHODS[method.encode()](options))))
    return index, probabilities.tolist()


def test_sum_ranks_whole_options_where_greedy_commits_early():
    table = {
        "": {"Paris": 0.8, "the": 0.2},
        "Paris": {"Hilton's": 0.001, ".": 0.999},
        "Paris Hilton's": {"dog": 0.5},
        "the": {"city": 0.9},
        "the city": {"of": 0.9},
        "the city of": {"Paris": 0.9},
    }
    texts = "Paris Hilton's dog", "the city of Paris"
    assert choose("sum", table, *texts)[0] == 1
    assert choose("greedy", table, *texts) == (0, pytest.approx([0.8, 0.2]))


@pytest.mark.parametrize(("doubt", "index"), [(0.2, 0), (0.4, 1)])
def test_greedy_can_end_on_either_of_two_options_where_one_starts_the_other(doubt, index):
    table = {"": {"No": 0.5}, "No": {"doubt": doubt, ".": 0.3, ",": 0.25}}
    assert choose("greedy", table, "No", "No doubt")[0] == index
    assert choose("greedy", table, "No doubt", "No")[0] == 1 - index


@pytest.mark.parametrize("method", ["sum", "greedy"])
def test_the_first_of_duplicates_wins(method):
    table = {"": {"No": 0.4, "Yes": 0.2}}
    assert choose(method, table, "Yes", "No", "No") == (1, pytest.approx([0.2, 0.4, 0.4]))


def test_an_impossible_option_never_wins():
    index, probabilities = winner(np.array([np.nan, -np.inf, -900.0]))
    assert (index, probabilities.tolist()) == (2, [0, 0, 1])
    assert winner(np.array([np.nan, -np.inf]))[0] == -1


@pytest.mark.parametrize("method", ["sum", "per_char"])
def test_a_choice_leaves_out_those_that_extend_it(method):
    table = {"": {"1": 0.8, "2": 0.2}, "1": {"0": 0.9, "1": 0.05}, "1 0": {"0": 0.1}}
    texts, odds = ["1 0", "1", "2", "1 0 0", "1", "1 1"], [0.648, 0.04, 0.2, 0.072, 0.04, 0.04]
    if method == "per_char":
        odds = [x ** (1 / len(text)) for x, text in zip(odds, texts, strict=True)]
    assert choose(method, table, *texts) == (0, pytest.approx(np.divide(odds, sum(odds))))


def test_a_choice_that_always_goes_on_is_impossible():
    assert choose("sum", {"": {"1": 0.5}, "1": {"0": 1.0}}, "1", "1 0") == (1, [0, 1])
