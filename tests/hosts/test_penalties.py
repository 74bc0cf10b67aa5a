"""A model's generation_config.json, and a request's own penalty."""

import json

import numpy as np
import pytest

from logitree import Client, InvalidRequestError
from tests.support import checkpoints, oracle, servers, tokenizers

PROMPT, NEVER = "The capital is Paris", {0: -1e9, 1: -1e9, 2: -1e9}


@pytest.fixture(scope="module")
def penalised(tmp_path_factory):
    folder = checkpoints.write_llama(tmp_path_factory.mktemp("penalised"))
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.5}))
    with servers.embedded(folder) as running:
        yield running


def greedy(llama, penalty):
    start = len(ids := tokenizers.sentencepiece().encode(PROMPT).ids)
    for _ in range(40):
        row, seen = oracle.forward(llama, ids)[-1], list(set(ids))
        row[seen] = np.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
        row[list(NEVER)] = -np.inf
        ids.append(int(row.argmax()))
    return ids[start:]


def generated(server, **options):
    with Client(server.url("grpc")) as client:
        found = client.generate(PROMPT, temperature=0, max_tokens=40, logit_bias=NEVER, **options)
    return [token.id for token in found.tokens]


def test_the_models_penalty_holds_unless_a_request_has_one(penalised, llama):
    assert generated(penalised) == greedy(llama, 1.5) != greedy(llama, 1)
    assert generated(penalised, repetition_penalty=1) == greedy(llama, 1)


@pytest.mark.parametrize("penalty", [0.7, 1.5])
def test_a_requests_own(host, llama, penalty):
    assert generated(host, repetition_penalty=penalty) == greedy(llama, penalty)
    with pytest.raises(InvalidRequestError, match="repetition_penalty must be a number above 0"):
        generated(host, repetition_penalty=-1)


def test_through_openais_route(front, penalised):
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 40, "logit_bias": NEVER}
    own = front.post("/v1/completions", json=body | {"repetition_penalty": 1.5})
    assert own.json()["choices"] == penalised.post("/v1/completions", json=body).json()["choices"]
