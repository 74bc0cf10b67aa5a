"""Two replicas behind a real HAProxy, with the config that is shipped."""

import asyncio
import json
import random
import subprocess
import threading
import time

import grpc
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub
from tritonclient.utils import InferenceServerException

from logitree import AsyncClient, Client, LogitreeError, UnauthorizedError, UnavailableError
from tests.support import proxies, servers
from tests.support.commands import run

pytestmark = pytest.mark.deploy

each_scheme = pytest.mark.parametrize("scheme", ["http", "grpc"])


def replica(repository, *flags):
    return servers.embedded("--model-repository", repository, "--threads=1", *flags)


@pytest.fixture(scope="module")
def replicas(server, repository):
    with replica(repository) as second:
        yield server, second


@pytest.fixture(scope="module")
def proxy(replicas, tmp_path_factory):
    with proxies.haproxy(replicas, tmp_path_factory.mktemp("haproxy")) as running:
        yield running


def readings(replicas, name="model_calls_total", model="logits"):
    return [own.metrics()[f"logitree_{name}", model] for own in replicas]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def write_rows(path, prompts):
    rows = ({"key": n, "prompt": text, "continuation": " yes"} for n, text in enumerate(prompts))
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def open_streams(channel, count, key):
    """Each is idle once the replica has answered its one message, with an error's text."""
    method = channel.stream_stream(
        "/inference.GRPCInferenceService/ModelStreamInfer",
        service_pb2.ModelInferRequest.SerializeToString,
        service_pb2.ModelStreamInferResponse.FromString,
    )

    async def opened():
        call = method(metadata=[("x-prefix-key", key)], timeout=60)
        await call.write(service_pb2.ModelInferRequest(model_name="absent"))
        assert "unknown model" in (await call.read()).error_message
        return call

    return asyncio.gather(*(opened() for _ in range(count)))


@each_scheme
def test_a_prefix_meets_its_cache(proxy, replicas, scheme):
    before, draw = readings(replicas), random.Random(proxy.url(scheme))
    with Client(proxy.url(scheme)) as client:
        for _ in range(24):
            prefix = draw.choices(range(3, 250), k=80)
            rows = [{"prompt_ids": [*prefix, n], "continuation_ids": [1]} for n in range(3)]
            first, *rest = (client.score_batch([row]).stats.tokens_computed for row in rows)
            assert first > 70 and rest == [1, 1]
    assert all(now > then for now, then in zip(readings(replicas), before, strict=True))


@each_scheme
def test_a_generation_arrives_in_pieces_and_ends_with_its_caller(proxy, replicas, scheme):
    before = sum(readings(replicas, "tokens_computed_total"))
    with Client(proxy.url(scheme)) as client:
        pieces = client.generate_stream("Hi", max_tokens=300, logit_bias={2: -99})
        next(pieces)
        assert sum(readings(replicas, "model_calls_active", "generate")) == 1
        pieces.close()
        until(lambda: not any(readings(replicas, "model_calls_active", "generate")))
    assert sum(readings(replicas, "tokens_computed_total")) - before < 300


@each_scheme
def test_a_large_call_ends_with_its_caller(proxy, replicas, scheme):
    draw, before = random.Random(proxy.url(scheme)), readings(replicas, "tokens_computed_total")
    rows = [
        {"prompt_ids": draw.choices(range(3, 250), k=300), "continuation_ids": [1]}
        for _ in range(1000)
    ]

    async def abandon():
        async with AsyncClient(proxy.url(scheme)) as client:
            call = asyncio.create_task(client.score_batch(rows))
            await asyncio.to_thread(until, lambda: any(readings(replicas, "queued_tokens")))
            call.cancel()
            await asyncio.to_thread(until, lambda: not any(readings(replicas, "queued_tokens")))

    asyncio.run(abandon())
    assert sum(readings(replicas, "tokens_computed_total")) - sum(before) < 250_000


def test_a_status_arrives_while_the_caller_is_still_sending(proxy):
    """Without the header, which has underscores, the error would be a text on the stream."""

    def messages():
        yield service_pb2.ModelInferRequest(model_name="absent")
        ended.wait()

    ended = threading.Event()
    with grpc.insecure_channel(proxy.grpc) as channel, pytest.raises(grpc.RpcError) as refusal:
        stub = GRPCInferenceServiceStub(channel)
        list(stub.ModelStreamInfer(messages(), metadata=[("triton_grpc_error", "true")]))
    ended.set()
    assert refusal.value.code().name == "NOT_FOUND"


def test_a_large_message_with_a_wrong_key_is_told_so(repository, tmp_path):
    with (
        replica(repository, "--api-key=right") as own,
        proxies.haproxy([own, own], tmp_path) as proxy,
        Client(proxy.url("grpc"), api_key="wrong") as client,
    ):
        for length in [1, 1 << 18] * 10:
            with pytest.raises(UnauthorizedError):
                client.score([3] * length, [2])


def test_one_connection_holds_many_streams(proxy):
    async def hold():
        async with grpc.aio.insecure_channel(proxy.grpc) as channel:
            calls = await open_streams(channel, 400, "any")
            assert not any(call.done() for call in calls)

    asyncio.run(hold())


def test_large_headers_arrive(proxy):
    assert proxy.get("/v2", headers={"x-large": "a" * 60_000}).status_code == 200


@each_scheme
def test_sequences_stay_on_their_replicas_however_busy(proxy, scheme):
    async def spell(client, text):
        stream = client.detokenizer()
        pieces = [await stream.push([3 + byte]) for byte in text.encode()]
        return "".join(pieces) + await stream.flush()

    async def spell_all(texts):
        async with AsyncClient(proxy.url(scheme)) as client:
            return await asyncio.gather(*(spell(client, text) for text in texts))

    texts = [f"sequence number {n}" for n in range(8)]
    assert asyncio.run(spell_all(texts)) == texts


@pytest.mark.parametrize("api", [tritonclient.http, tritonclient.grpc])
def test_a_load_is_refused_since_it_would_reach_one_replica(proxy, api):
    with api.InferenceServerClient(getattr(proxy, api.__name__[-4:])) as client:
        for verb in client.load_model, client.unload_model:
            with pytest.raises(InferenceServerException, match="send it to each"):
                verb("score_ids")
        assert client.get_model_repository_index()


@each_scheme
def test_one_file_with_one_prefix_uses_both(proxy, replicas, tmp_path, scheme):
    """By tokens, since the calls that check the file come one at a time, and score nothing.

    Only a busy replica spills. So each row has work of its own, and there are enough of them for
    the command to reach its 8 batches in flight.
    """
    draw, file, out = random.Random(scheme), tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    with file.open("w") as lines:
        for key in range(4000):
            own = draw.choices(range(3, 200), k=100)
            print(
                json.dumps({"key": key, "prompt_ids": [3] * 64, "continuation_ids": own}),
                file=lines,
            )
    before = readings(replicas, "tokens_requested_total")
    assert run("score", file, "--url", proxy.url(scheme), "-o", out)[0] == 0
    assert [json.loads(row)["key"] for row in out.read_text().splitlines()] == list(range(4000))
    after = readings(replicas, "tokens_requested_total")
    tokens = [now - then for now, then in zip(after, before, strict=True)]
    assert min(tokens) > sum(tokens) / 10


def cache_hits(url, seed):
    """Of 16 callers. Two prefixes take a third of the calls, and 80 more come six times each."""
    draw = random.Random(seed)
    prefixes = [draw.choices(range(3, 250), k=100) for _ in range(82)]
    calls = prefixes[:2] * 120 + prefixes[2:] * 6
    random.Random(0).shuffle(calls)
    rows = (
        {"prompt_ids": [*ids, draw.randrange(3, 250)], "continuation_ids": [1]} for ids in calls
    )

    async def caller(client):
        stats = [(await client.score_batch([row])).stats for row in rows]
        return sum(own.tokens_requested - own.tokens_computed for own in stats)

    async def all_callers():
        async with AsyncClient(url) as client:
            return sum(await asyncio.gather(*(caller(client) for _ in range(16))))

    return asyncio.run(all_callers())


def test_a_mixed_load_keeps_the_cache_hits_of_one_server(proxy, replicas, tmp_path):
    alone, behind = cache_hits(replicas[0].url(), 1), cache_hits(proxy.url(), 2)

    def blind(config):
        return config.replace("balance hdr(x-prefix-key)", "balance roundrobin")

    with proxies.haproxy(replicas, tmp_path, edit=blind) as in_turns:
        assert cache_hits(in_turns.url(), 3) < 0.9 * alone <= behind


@each_scheme
def test_a_replica_that_is_killed_loses_no_row(repository, server, tmp_path, scheme):
    prompts = [f"{n} killed {scheme} " * 4 for n in range(3000)]
    file, out = write_rows(tmp_path / "rows.jsonl", prompts), tmp_path / "out.jsonl"
    with replica(repository) as doomed, proxies.haproxy([server, doomed], tmp_path) as proxy:
        command = [servers.LOGITREE, "score", file, "--url", proxy.url(scheme), "-o", out]
        with subprocess.Popen(command) as job:
            # Until the client has had an answer, and this replica has more in hand.
            until(lambda: out.exists() and readings([doomed], "queued_tokens")[0])
            doomed.process.kill()
        assert job.returncode == 0
        for _ in range(4):  # Callers that do not try again themselves.
            assert proxy.score({"prompt_ids": [1], "continuation_ids": [2]})["results"]
    alone = server.score(*map(json.loads, file.read_text().splitlines()), path="/score/text")
    assert [(row["key"], row["logprobs"]) for row in map(json.loads, out.open())] == [
        (row["key"], row["logprobs"]) for row in alone["results"]
    ]


def test_many_callers_outlive_a_replica(repository, server, tmp_path):
    """If HAProxy sends gRPC calls again itself, some hang."""

    async def call(scheme, number):
        async with AsyncClient(proxy.url(scheme), retries=2, timeout=60) as client:
            for turn in range(12):
                if (scheme, number, turn) == ("grpc", 0, 4):
                    doomed.process.kill()
                assert (await client.score([3 + number, 3 + turn], [2])).logprobs

    async def call_all():
        await asyncio.gather(*(call(x, n) for x in ("http", "grpc") for n in range(30)))

    with replica(repository) as doomed, proxies.haproxy([server, doomed], tmp_path) as proxy:
        asyncio.run(call_all())


def test_a_replica_is_followed_to_its_new_address_and_by_its_health(server, repository, tmp_path):
    ports = (f"--{x}-port={getattr(server, x).split(':')[1]}" for x in ("http", "grpc"))
    addresses = {}

    def all_arrive():
        [before] = readings([moved])
        for first in range(3, 11):
            assert client.score([first], [2]).logprobs
            assert proxy.score({"prompt_ids": [first], "continuation_ids": [2]})["results"]
        return readings([moved]) == [before + 16]

    with (
        proxies.haproxy([server, server], tmp_path, addresses) as proxy,
        replica(repository, "--host=127.0.0.2", "--max-body-mb=1", *ports) as moved,
        Client(proxy.url("grpc"), retries=0) as client,
    ):
        addresses.update(dict.fromkeys(addresses, "127.0.0.2"))
        until(all_arrive)
        with pytest.raises(LogitreeError, match="--max-body-mb"):
            client.perplexity("a" * 9_000_000)
        moved.process.kill()
        until(lambda: "backend 'grpc' has no server available" in proxy.output)
        health = proxy.get("/v2/health/ready")
        assert (health.status_code, health.json()) == (503, {"error": "no replica answers"})
        with pytest.raises(UnavailableError):
            client.score([1], [2])
