"""Where one of greedy's choices ends and others go on."""

import numpy as np
import pytest

from logitree_nodes.runtime.turns import finish
from logitree_nodes.scoring.forks import greedy_top_k
from tests.support import checkpoints, exports, oracle
from tests.support.engine import Engine

PROMPT = [5, 6]


def assert_ends_by_the_best_free_id(engine, checkpoint, fan_out):
    """The longer choices take all the best ids. A second set, and a row in none, take no part."""
    logits = oracle.forward(checkpoint, [*PROMPT, 7])[-1]
    ranked = np.argsort(-logits).tolist()
    choices = [[7], *([7, token] for token in ranked[:fan_out]), [7, ranked[0]], [7], [7, 8]]
    sets = [1] * (1 + fan_out) + [2, 2, 0]
    outputs = engine.score([(PROMPT, ids) for ids in choices], choice_set=sets, top_k=1)
    rows, best = [fan_out, -3, -1], [ranked[fan_out], ranked[1], ranked[0]]
    assert outputs["top_ids"][rows, 1].tolist() == [[token] for token in best]
    expected = oracle.score([logits] * 3, best)["logprobs"]
    assert outputs["top_logprobs"][rows, 1, 0] == pytest.approx(expected, abs=3e-4)
    assert outputs["tokens_computed"].sum() == 3


def test_more_ids_go_on_than_a_top_can_hold(tmp_path):
    checkpoint = checkpoints.write_llama(tmp_path, vocab_size=1200, num_hidden_layers=1)
    assert_ends_by_the_best_free_id(Engine(checkpoint), checkpoint, 1030)


def test_an_export(gpt2, tmp_path):
    assert_ends_by_the_best_free_id(Engine(exports.write(gpt2, tmp_path)), gpt2, 20)


def test_every_id_goes_on(llama):
    choices = [[7], *([7, token] for token in range(checkpoints.VOCABULARY))]
    outputs = Engine(llama).score([(PROMPT, ids) for ids in choices], choice_set=1, top_k=1)
    assert outputs["top_ids"][-1, 1].tolist() == [-1]


def test_without_sets_only_one_row_of_each_ending_is_wide():
    choices = [[1], [1, 2], [1, 3], [1, 4, 5], [1, 2, 6], [7, 8], [9], [9, 1]]
    assert finish(greedy_top_k(choices, False)) == [0, 0, 0, 0, 4, 0, 0, 2]
