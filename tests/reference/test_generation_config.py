"""Greedy text under a model's generation_config.json, against transformers'."""

import json

import pytest

from logitree import Client
from tests.support import checkpoints

pytestmark = pytest.mark.reference

PROMPT = [30, 40, 30, 40, 50]
BANNED = [0, 1]  # By rule 3.


def settings(plain):
    """Each is aimed at what the model writes without it."""
    yield {"repetition_penalty": 1.3}
    yield {"no_repeat_ngram_size": 1}
    yield {"repetition_penalty": 0.3, "no_repeat_ngram_size": 2}
    yield {"suppress_tokens": [*BANNED, *plain[3:5]]}
    yield {"begin_suppress_tokens": plain[:2]}
    yield {"bad_words_ids": [plain[4:7], plain[9:10]]}
    yield {"sequence_bias": [[[plain[2], 77], 50.0], [[plain[8]], -3.0]]}
    yield {"eos_token_id": plain[2], "min_new_tokens": 3}
    yield {"eos_token_id": plain[2], "min_length": len(PROMPT) + 3}


def test_each_setting_that_is_applied(transformers, tmp_path):
    import torch

    def theirs(name, config):
        folder = checkpoints.write_llama(tmp_path / name, num_hidden_layers=1)
        (folder / "generation_config.json").write_text(json.dumps(config))
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        ids = model.generate(torch.tensor([PROMPT]), max_new_tokens=30, do_sample=False)
        return folder, ids[0, len(PROMPT) :].tolist()

    _, plain = theirs("plain", usual := {"eos_token_id": 2, "suppress_tokens": BANNED})
    for at, own in enumerate(settings(plain)):
        folder, expected = theirs(str(at), usual | own)
        with Client(model=folder, threads=1) as client:
            found = client.generate([{"ids": PROMPT}], temperature=0, max_tokens=30, add_bos=False)
        assert [token.id for token in found.tokens] == expected != plain, own
