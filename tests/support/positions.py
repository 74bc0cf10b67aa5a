"""Holds an engine's entropy, ranks and corrected words to the oracle."""

import numpy as np
from tokenizers import Tokenizer

from tests.support import oracle
from tests.support.engine import random_pairs


def space_logprobs(folder, rows):
    """For each row, of all the tokens that start with a space."""
    vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    spaced = [token for name, token in vocabulary.items() if name[0] in "▁Ġ"]
    return np.log(np.exp(rows[:, spaced]).sum(axis=1) / np.exp(rows).sum(axis=1)), spaced


def check_positions(engine, folder, tolerance):
    pairs = random_pairs(np.random.default_rng(0), 5, longest=70)
    summary = engine.score(pairs, entropy=True, ranks=True, word_correction=True, temperature=0.8)
    for at, (prompt, ids) in enumerate(pairs):
        rows = oracle.forward(folder, prompt + ids[:-1])[len(prompt) - 1 :]
        ours = {name: array[at, : len(ids)] for name, array in summary.items()}
        entropy, _ = oracle.positions(rows, ids, 0.8)
        np.testing.assert_allclose(ours["token_entropy"], entropy, atol=tolerance)
        lead = rows - rows[np.arange(len(ids)), ids, None]
        least, most = 1 + (lead > tolerance).sum(axis=1), (lead > -tolerance).sum(axis=1)
        assert ((least <= ours["token_ranks"]) & (ours["token_ranks"] <= most)).all()
        spaces = np.log(ours["row_extras"][:, 2] / ours["row_exp_sum"])
        np.testing.assert_allclose(spaces, space_logprobs(folder, rows / 0.8)[0], atol=tolerance)
