import asyncio
import gzip
import json
import random
import socket

import msgspec
import numpy as np
import pytest

from logitree import AsyncClient, Client, OverloadedError, TooLargeError
from logitree_server.settings import Limits
from tests.support import checkpoints, servers

ROW = {"prompt_ids": [1], "continuation_ids": [2]}
ENDLESS = {"max_tokens": 10**6, "logit_bias": {2: -1000}}
FLAGS = "--max-body-mb=1 --max-json-depth=6 --max-requests=3 --max-tensor-elements=200000 "
FLAGS += "--max-streams=1 --max-queued-tokens=30000 --max-idle-connections=8 --idle-seconds=2"


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    model = checkpoints.write_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=50_000)
    with servers.embedded(model, *FLAGS.split()) as server:
        yield server


def connection(server):
    host, port = server.http.split(":")
    return socket.create_connection((host, int(port)), timeout=60)


@pytest.mark.parametrize(
    ("path", "body", "flag"),
    [
        ("/score", {"requests": [ROW | {"key": "a" * 2**20}]}, "body-mb"),
        ("/score", {"requests": [ROW | {"key": [[[[1]]]]}]}, "json-depth"),
        ("/score", {"requests": [ROW] * 4}, "requests"),
        ("/v1/completions", {"prompt": ["a", "b"], "n": 2}, "requests"),
        (
            "/v2/models/score_ids/infer",
            {"inputs": [{"name": "x", "datatype": "INT64", "shape": [10**9] * 2, "data": []}]},
            "tensor-elements",
        ),
    ],
)
def test_a_body_past_a_limit_is_413_and_names_it(tight, path, body, flag):
    zipped = {
        "content": gzip.compress(json.dumps(body).encode()),
        "headers": {"content-encoding": "gzip"},
    }
    for reply in tight.post(path, json=body), tight.post(path, **zipped):
        assert reply.status_code == 413 and f"--max-{flag}" in reply.text
    assert len(tight.score(*[ROW | {"key": [[['[[{\\"[[']]]}] * 3)["results"]) == 3


@pytest.mark.parametrize("seed", range(20))
def test_depth_and_length_are_counted_outside_strings(seed):
    draw, value = random.Random(seed), 0
    for _ in range(depth := draw.randint(2, 9)):
        text = "".join(draw.choices('[]{}"\\é', k=draw.randint(0, 9)))
        value = draw.choice([[text, value, text], {text: value}])
    Limits(max_json_depth=depth).check_depth(body := json.dumps(value).encode())
    with pytest.raises(TooLargeError):
        Limits(max_json_depth=depth - 1).check_depth(body)
    Limits(max_requests=depth).check_list(body := json.dumps([[value, ","]] * depth).encode())
    with pytest.raises(TooLargeError):
        Limits(max_requests=depth - 1).check_list(body)


@pytest.mark.parametrize("escapes", ['"', "\\", '\\"', '\\\\"'])
@pytest.mark.parametrize("before", range(8))
def test_an_escape_counts_where_a_long_body_is_cut(escapes, before):
    text = "a" * ((1 << 20) - before) + escapes
    body = msgspec.Raw(json.dumps([text, ",,", 1]))
    Limits(max_requests=3).check_list(body)
    with pytest.raises(TooLargeError):
        Limits(max_requests=2).check_list(body)


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_the_client_splits_a_job_to_fit(tight, scheme):
    rows = [{"key": n, "prompt_ids": [5] * 100, "continuation_ids": [n % 400]} for n in range(3000)]
    with Client(tight.url(scheme)) as client:
        scores = client.score_batch(rows).results
        assert [(s.i, s.key, s.continuation_ids[0]) for s in scores] == [
            (n, n, n % 400) for n in range(3000)
        ]
        with pytest.raises(TooLargeError, match="request 1: "):
            client.score_batch(
                [ROW, {"prompt_ids": np.ones(300_000, int), "continuation_ids": [1]}]
            )


def test_a_grpc_message_past_the_limit_names_it_and_its_flag(tight):
    with Client(tight.url("grpc")) as client:
        for call in client.perplexity, client.generate:
            with pytest.raises(TooLargeError, match=r"limit of 1 MiB \(--max-body-mb\)"):
                call("a" * 2**20)


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_a_busy_server_says_so_and_the_client_tries_again(tight, scheme):
    async def run():
        url = tight.url(scheme)
        async with AsyncClient(url) as patient, AsyncClient(url, retries=0) as hasty:
            stream = patient.generate_stream("Hi", **ENDLESS)
            await anext(stream)
            with pytest.raises(OverloadedError, match="--max-streams"):
                await hasty.generate("Hi")
            waiting = asyncio.create_task(patient.generate("Hi", max_tokens=1))
            await asyncio.sleep(0.1)
            await stream.aclose()
            assert (await waiting).finish_reason

            long = asyncio.create_task(patient.score([7] * 49_000, [1], cache=False))
            while tight.metrics()["logitree_queued_tokens", "logits"] < 49_000:
                await asyncio.sleep(0.02)
            with pytest.raises(OverloadedError, match="--max-queued-tokens"):
                await hasty.score([1], [2])
            reply = tight.post("/score", json={"requests": [ROW]})
            assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
            long.cancel()  # Which frees its place in the queue.
            assert (await patient.score([1], [2])).sum < 0

    asyncio.run(run())


def test_more_generations_than_streams_all_finish(tight):
    async def run():
        async with AsyncClient(tight.url("grpc"), retries=12) as client:
            return await asyncio.gather(*(client.generate("Hi", max_tokens=1) for _ in range(8)))

    assert all(made.finish_reason for made in asyncio.run(run()))
    reply = tight.post("/v1/completions", json={"prompt": "Hi", "n": 3, "max_tokens": 2})
    assert len(reply.json()["choices"]) == 3


def test_a_body_of_many_prompts_holds_nobody_up_and_ends_with_its_caller(server):
    def tokenized():
        return server.metrics()["logitree_model_calls_total", "vocabulary"]

    body, before = json.dumps({"prompt": ["a"] * 200_000, "max_tokens": 0}).encode(), tokenized()
    with connection(server) as caller:
        head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"
        caller.sendall(head % len(body) + body)
        while tokenized() < before + 10:
            pass
    while (done := tokenized()) != tokenized():
        pass
    assert done < before + 200_000


def test_silent_connections_are_closed_and_keep_nobody_out(tight):
    *silent, stalled, endless = (connection(tight) for _ in range(22))
    silent[-1].sendall(b"GET / HTTP/1.1\r\nhalf: a head")
    stalled.sendall(b"POST /score HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{")
    endless.sendall(b"GET / HTTP/1.1\r\nlong: " + b"a" * 70_000)
    assert tight.get("/v2/health/ready").status_code == 200
    assert [own.recv(12) for own in (stalled, endless)] == [b"HTTP/1.1 408", b"HTTP/1.1 431"]
    assert {own.recv(1) for own in silent} == {b""}


def test_a_hundred_ordinary_callers_meet_no_limit(server):
    async def caller(number):
        async with AsyncClient(server.url(["http", "grpc"][number % 2]), retries=0) as client:
            rows = [{"prompt": f"I like {number}", "continuation": f" {n}"} for n in range(20)]
            scores, _ = await asyncio.gather(
                client.score_batch(rows), client.generate("Hi", max_tokens=5)
            )
            return len(scores.results)

    async def run():
        return await asyncio.gather(*map(caller, range(100)))

    assert asyncio.run(run()) == [20] * 100
