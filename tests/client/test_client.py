"""The client, on each host and over each protocol."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from logitree import AsyncClient, Client, InvalidRequestError, UnavailableError
from logitree.core import routes
from tests.support import oracle, servers, tokenizers
from tests.support.checkpoints import CONTEXT
from tests.support.engine import random_pairs

GOOD = {"prompt_ids": [1, 30], "continuation_ids": [40]}


@pytest.fixture(params=["http", "grpc"])
def url(request, host):
    return host.url(request.param)


@pytest.fixture
def client(url):
    with Client(url) as connected:
        yield connected


def test_text_and_ids_score_alike(client, llama):
    ids = tokenizers.sentencepiece().encode("The capital is Paris").ids
    text, plain = (
        client.score("The capital is", " Paris", top_k=2),
        client.score(np.array(ids[:4]), ids[4:]),
    )
    assert (
        text.sum
        == plain.sum
        == pytest.approx(oracle.score_pair(llama, ids[:4], ids[4:])["sum"], abs=1e-4)
    )
    assert (text.tokens, plain.tokens, text.prompt_tokens) == ([" Paris"], None, 4)
    best = np.argsort(-oracle.forward(llama, ids[:4])[-1])[:2]
    assert [candidate.id for candidate in text.top_logprobs[0]] == best.tolist()


def test_a_batch_keeps_its_order_across_calls(client, llama, monkeypatch):
    monkeypatch.setattr(routes, "_MAX_CELLS", 300)
    pairs = random_pairs(np.random.default_rng(0), 20, longest=60)
    requests = [
        {"prompt_ids": p, "continuation_ids": c, "key": (at,)} for at, (p, c) in enumerate(pairs)
    ]
    others = [
        {"prompt": "Hi", "continuation": " yes", "label": 1},
        GOOD | {"prompt_ids": [1] * CONTEXT * 2},
    ]
    scores = client.score_batch(iter(requests[:5] + others + requests[5:]))
    assert [score.i for score in scores.results] == list(range(22))
    text, too_long = scores.results.pop(5), scores.results.pop(5)
    assert (text.tokens, too_long.over_ctx, too_long.sum) == ([" yes"], True, None)
    assert [score.key for score in scores.results] == [(at,) for at in range(20)]
    expected = [oracle.score_pair(llama, *pair)["sum"] for pair in pairs]
    assert [score.sum for score in scores.results] == pytest.approx(expected, abs=1e-3)
    assert scores.stats.tokens_requested == 2 + sum(len(p) + len(c) - 1 for p, c in pairs)
    assert scores.ignored_fields == ("label",)


def test_a_refusal_in_a_later_call_comes_before_anything_runs(client, monkeypatch):
    monkeypatch.setattr(routes, "_MAX_ROWS", 2)
    fresh = GOOD | {"cache_salt": repr(client)}
    with pytest.raises(InvalidRequestError, match=r"^request 5: continuation_ids") as refusal:
        client.score_batch([fresh] * 5 + [GOOD | {"continuation_ids": [400]}])
    assert refusal.value.index == 5
    assert client.score_batch([fresh]).stats.tokens_computed == 2


def test_async_calls_and_threads(url, client):
    async def score_all():
        async with AsyncClient(url) as other:
            return await asyncio.gather(*(other.score([1, 30], [token]) for token in range(20)))

    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(lambda token: client.score([1, 30], [token]), range(20)))
    assert asyncio.run(score_all()) == threaded
    assert [score.continuation_ids for score in threaded] == [[token] for token in range(20)]


def test_the_sync_client_works_inside_an_event_loop(server):
    async def notebook_cell():
        with Client(server.url()) as client:
            return client.score("Hi", " yes").tokens

    assert asyncio.run(notebook_cell()) == [" yes"]


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_no_server(scheme):
    [port] = servers.free_ports(1)
    with (
        Client(f"{scheme}://127.0.0.1:{port}") as client,
        pytest.raises(UnavailableError, match=str(port)),
    ):
        client.score([1], [2])


def test_the_other_protocols_port(server):
    for url, advice in ((f"http://{server.grpc}", "grpc://"), (f"grpc://{server.http}", "http://")):
        with Client(url) as client, pytest.raises(UnavailableError, match=f"use {advice}"):
            client.score([1], [2])


def test_a_timeout(server):
    with (
        Client(server.url(), timeout=1e-6) as client,
        pytest.raises(UnavailableError, match="in time"),
    ):
        client.score([1], [2])


def test_misuse(server):
    with pytest.raises(ValueError, match="must start with"):
        Client("localhost:8000")
    with Client(server.url()) as client:
        with pytest.raises(TypeError, match="both be text"):
            client.score("Hi", [1])
        with pytest.raises(TypeError, match="temprature"):
            client.score("Hi", " yes", temprature=2)
        with pytest.raises(InvalidRequestError, match="lone surrogate"):
            client.score("Hi\ud800", " yes")
    with pytest.raises(RuntimeError, match="closed"):
        client.score("Hi", " yes")
