import asyncio

import numpy as np
import pytest

from logitree_nodes.text import dry_runs
from logitree_nodes.text.boundary import PairEncoder
from logitree_server.host.repository import Repository

CALLS = {
    "score_text": ({"continuation": [b" basketball"]}, "logprobs"),
    "choose": ({"choices": [b" basketball", b" it"]}, "scores"),
}


@pytest.fixture(scope="module")
def models(repository):
    with Repository(repository, {"threads": "1"}) as loaded:
        yield loaded


@pytest.fixture(params=CALLS)
def call(request, models, monkeypatch):
    """Gives how many prompts a call encoded, and its scores. No two tests share a prompt."""
    encoded, lead = [], PairEncoder._parts
    monkeypatch.setattr(PairEncoder, "_parts", lambda *given: encoded.append(1) or lead(*given))
    ending, output = CALLS[request.param]

    def call(prompt=b"I like", **options):
        encoded.clear()
        row = ending | {"prompt": [request.node.name.encode()[-40:] + prompt]}
        inputs = {name: np.array([texts], object) for name, texts in row.items()}
        for name, value in options.items():
            inputs[name] = np.array([[value]], object if isinstance(value, bytes) else None)
        outputs = asyncio.run(models.infer(request.param, inputs, [output]))
        return len(encoded), outputs[output].tobytes()

    return call


def test_the_real_call_takes_its_dry_runs_encoding_once(call):
    _, scores = call()
    assert call(dry_run=True)[0] == call(b"You like", dry_run=True)[0] == 1
    assert [call(), call()] == [(0, scores), (1, scores)]
    assert call(b"You like")[0] == 0


@pytest.mark.parametrize("other", [{"boundary": b"separate"}, {"cache_salt": b"theirs"}])
def test_a_call_with_another_option_is_encoded_afresh(call, other):
    call(dry_run=True)
    assert call(**other)[0] == 1


def test_nothing_is_kept_of_a_call_that_opts_out_of_the_cache(call):
    call(dry_run=True, cache=False)
    assert call(cache=False)[0] == 1


@pytest.mark.parametrize("limit", ["_SECONDS", "_MOST_BYTES"])
def test_what_is_kept_is_bounded(call, monkeypatch, limit):
    monkeypatch.setattr(dry_runs, limit, 0)
    call(dry_run=True)
    assert call()[0] == 1
