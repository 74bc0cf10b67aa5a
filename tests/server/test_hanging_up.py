"""A caller may leave while its body is parsed, or while its reply is written."""

import asyncio
import json
from contextvars import copy_context

import pytest

from logitree.core import offload
from logitree_server.app import http_app
from logitree_server.host.repository import Repository
from logitree_server.metrics import Metrics
from logitree_server.settings import Settings

IDS = {"shape": [1, 1], "datatype": "INT64", "data": [5]}
BODIES = {
    "/score": {"requests": [{"prompt_ids": [1], "continuation_ids": [2], "top_logprobs": 2}]},
    "/rerank": {"query": "Hi", "texts": ["there"]},
    "/v1/completions": {"prompt": "Hi there", "echo": True, "logprobs": 2, "max_tokens": 1},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
    "/v2/models/score_ids/infer": {
        "inputs": [IDS | {"name": name} for name in ("prompt_ids", "continuation_ids")]
    },
}


@pytest.fixture(scope="module")
def app(repository):
    with Repository(repository) as catalog:
        settings = Settings(host="127.0.0.1", http_port=0, grpc_port=0)
        yield http_app(catalog, settings, Metrics(catalog))


async def status_and_conversions(app, path, patch, leaves_in=None):
    """The caller `leaves_in` the conversion of that number, which then ends only if cancelled."""
    received, sent, conversions = asyncio.Queue(), asyncio.Queue(), []
    received.put_nowait({"type": "http.request", "body": json.dumps(BODIES[path]).encode()})

    async def to_thread(work):
        conversions.append(work)
        if len(conversions) == leaves_in:
            received.put_nowait({"type": "http.disconnect"})
            await asyncio.Future()
        return copy_context().run(work)

    patch.setattr(asyncio, "to_thread", to_thread)
    scope = {"type": "http", "method": "POST", "path": path, "headers": [(b"host", b"localhost")]}
    await asyncio.wait_for(app(scope, received.get, sent.put), 10)
    return sent.get_nowait()["status"], len(conversions)


@pytest.mark.parametrize("path", BODIES)
def test_each_conversion_ends_with_the_caller(app, path, monkeypatch):
    monkeypatch.setattr(offload, "_SMALL", 0)
    status, count = asyncio.run(status_and_conversions(app, path, monkeypatch))
    assert status == 200 and count > 1
    for at in range(2, count + 1):  # The first only joins the body's chunks.
        assert asyncio.run(status_and_conversions(app, path, monkeypatch, at)) == (499, at)
