"""The key, TLS, and what logs and metrics show."""

import asyncio
import json
import os
import ssl
import time

import grpc
import httpx
import pytest
import trustme
from tritonclient.grpc import service_pb2, service_pb2_grpc

from logitree import AsyncClient, Client, UnauthorizedError, UnavailableError
from logitree_cli.health import is_ready
from tests.support import repositories, servers

KEY, SECRET = "k3y-of-ours", "a secret prompt"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    return folder / "ca.pem"


@pytest.fixture(scope="module")
def guarded(llama, authority):
    tls = "--tls-cert", authority.with_name("cert.pem"), "--tls-key", authority.with_name("key.pem")
    with servers.embedded(llama, *tls, env=os.environ | {"LOGITREE_API_KEY": KEY}) as server:
        yield server


@pytest.fixture
def web(guarded, authority):
    trust = ssl.create_default_context(cafile=authority)
    with httpx.Client(base_url=guarded.url("https"), verify=trust) as client:
        yield client


def log_line(server, **wanted):
    deadline = time.monotonic() + 30
    while True:
        lines = [json.loads(x) for x in server.output.split("\n")[:-1] if x.startswith("{")]
        if found := [line for line in lines if wanted.items() <= line.items()]:
            return found[0]
        assert time.monotonic() < deadline, server.output
        time.sleep(0.02)


@pytest.mark.parametrize("scheme", ["https", "grpcs"])
def test_the_client_needs_the_key_and_the_authority(guarded, authority, scheme):
    url = guarded.url(scheme)
    with Client(url, api_key=KEY, ca_cert=authority) as client:
        assert client.score(SECRET, " yes").sum < 0 and client.generate(SECRET).finish_reason
    for key in None, KEY[:-1]:
        with Client(url, api_key=key, ca_cert=authority) as client:
            for call in lambda: client.score("a", "b"), lambda: client.generate("a"):
                with pytest.raises(UnauthorizedError):
                    call()
    with Client(url, api_key=KEY) as client, pytest.raises(UnavailableError):
        client.score("a", "b")
    assert log_line(guarded, status="401" if scheme == "https" else "UNAUTHENTICATED")
    assert SECRET not in guarded.output and KEY[:-1] not in guarded.output


def test_streams_that_are_refused_at_once_keep_their_status(guarded, authority):
    async def run():
        async with AsyncClient(guarded.url("grpcs"), ca_cert=authority) as client:
            calls = (client.generate("a" * 50_000) for _ in range(64))
            return await asyncio.gather(*calls, return_exceptions=True)

    assert set(map(type, asyncio.run(run()))) == {UnauthorizedError}


def test_only_health_and_the_page_are_open(guarded, web, authority):
    for path in "/", "/page.js", "/v2/health/live", "/v2/health/ready", "/v2/models/logits/ready":
        assert web.get(path).status_code == 200
    assert web.get("/health").json() == {"ready": True}
    for verb in "index", "models/logits/load", "models/logits/unload":
        assert web.post(f"/v2/repository/{verb}").status_code == 401
    for path in (
        "/metrics",
        "/v2",
        "/v2/",
        "/v2/models/stats",
        "/v2/models/logits/config",
        "/v1/models/a/ready",
        "/tokenizer_info",
    ):
        assert web.get(path).status_code == 401
        assert web.get(path, headers={"authorization": f"bearer {KEY}"}).status_code == 200
    for path in "/v2/models/nope/ready", "/v2/models/logits/versions/7/ready":
        reply = web.get(path)
        assert (reply.status_code, reply.json()["error"]) == (
            404,
            "unknown model, or unknown version",
        )
    assert web.post("/v1/completions").json()["error"]["type"] == "authentication_error"
    assert is_ready(web.base_url.port) and not is_ready(*servers.free_ports(1))

    trust = grpc.ssl_channel_credentials(authority.read_bytes())
    with grpc.secure_channel(guarded.grpc, trust) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert stub.ServerReady(service_pb2.ServerReadyRequest()).ready
        reflect = channel.stream_stream(
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        )
        for call in (
            lambda: stub.ModelConfig(service_pb2.ModelConfigRequest()),
            lambda: stub.ModelStatistics(service_pb2.ModelStatisticsRequest()),
            lambda: stub.RepositoryModelLoad(service_pb2.RepositoryModelLoadRequest()),
            lambda: stub.RepositoryModelUnload(service_pb2.RepositoryModelUnloadRequest()),
            lambda: next(reflect(iter([b""]))),
        ):
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                call()


def test_a_pooled_tls_connection_does_not_delay_the_exit(authority, tmp_path):
    repositories.node(tmp_path, "plain")
    tls = "--tls-cert", authority.with_name("cert.pem"), "--tls-key", authority.with_name("key.pem")
    with (
        servers.embedded("--model-repository", tmp_path, *tls, "--grace-seconds=20") as server,
        httpx.Client(verify=ssl.create_default_context(cafile=authority)) as pooled,
    ):
        pooled.get(f"{server.url('https')}/v2").raise_for_status()
        server.process.terminate()
        assert server.process.wait(60) == 0 and "timeout" not in server.output


def test_a_failure_shows_its_stack_in_the_log_and_the_prompt_nowhere(tmp_path):
    repositories.node(tmp_path, "bad", "raise KeyError(x.item())", datatype="STRING")
    body = {"inputs": [{"name": "x", "datatype": "BYTES", "shape": [1, 1], "data": [SECRET]}]}
    with servers.embedded("--model-repository", tmp_path) as server:
        reply = server.post("/v2/models/bad/infer", json=body, headers={"x-request-id": "mine-1"})
        assert (reply.status_code, reply.json()) == (
            500,
            {"error": "model 'bad' failed with KeyError"},
        )
        assert "model.py" in log_line(server, request_id="mine-1", level="error")["stack"]
        stray = server.post(f"/{SECRET}", headers={"x-request-id": 'not "plain"'})
        assert log_line(server, request_id=stray.headers["x-request-id"])["route"] == "none"
        assert "secret" not in server.output + server.get("/metrics").text
        assert server.get("/v2/health/ready").status_code == 200


def test_metrics_count_what_the_replies_say(server):
    before, rows = (
        server.metrics(),
        [{"prompt_ids": [9] * 50, "continuation_ids": [1], "cache": False}],
    )
    stats, after = server.score(*rows * 2)["stats"], server.metrics()

    def grown(name, *labels):
        return after[f"logitree_{name}", *labels] - before.get((f"logitree_{name}", *labels), 0)

    assert grown("tokens_requested_total", "logits") == stats["tokens_requested"] == 100
    assert grown("tokens_computed_total", "logits") == stats["tokens_computed"] == 50
    assert grown("request_seconds_count", "http", "/score", "200") == 1
    assert grown("model_seconds_total", "score_ids") > grown("model_seconds_total", "scorer") > 0
    assert (
        0
        <= after["logitree_cache_tokens", "logits"]
        < after["logitree_cache_capacity_tokens", "logits"]
    )


@pytest.mark.triton
def test_the_gateway_follows_its_upstream(tmp_path):
    repositories.node(tmp_path, "bad", "raise KeyError(folder)")
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}]}
    with (
        servers.triton(tmp_path) as triton,
        servers.embedded("--upstream", triton.grpc, verb="gateway") as gateway,
    ):
        port = int(gateway.http.split(":")[1])
        assert gateway.post("/v2/models/bad/infer", json=body).json() == {
            "error": "model 'bad' failed upstream"
        }
        assert is_ready(port)
        triton.process.kill()
        triton.process.wait()
        assert (
            not is_ready(port)
            and gateway.post("/v2/models/bad/infer", json=body).status_code == 503
        )
        assert (
            "gRPC port"
            in servers.logitree(
                "gateway", "--upstream", triton.grpc, "--http-port=0", "--grpc-port=0"
            ).stderr
        )
