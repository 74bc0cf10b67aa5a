"""The server as a process: health, reflection, callers that leave, and stopping."""

import queue
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from tests.support import repositories, servers
from tests.support.kserve import connect

X = {"x": np.ones((1, 1), np.float32)}
GATE = """
with (folder / "calls").open("a") as calls:
    calls.write(str(int(x[0, 0])))
while not (folder / "open").exists():
    time.sleep(0.01)
return {"y": x * request.parameters.get("factor", 1)}
"""


@pytest.fixture
def gated(tmp_path):
    """A server whose one model is busy with a call until the test opens its gate."""
    folder = repositories.node(tmp_path, "gate", GATE)
    with (
        servers.embedded("--model-repository", tmp_path) as server,
        connect(server) as kserve,
        ThreadPoolExecutor() as pool,
    ):
        call = pool.submit(kserve.infer, "gate", X, parameters={"factor": 3})
        while not (folder / "calls").exists():
            assert not call.done()
            time.sleep(0.01)
        try:
            yield server, folder, call
        finally:
            (folder / "open").touch()


def test_health_answers_while_the_model_is_busy(gated):
    server, _, call = gated
    for protocol in ("http", "grpc"):
        with connect(server, protocol) as kserve:
            assert kserve.client.is_server_ready() and kserve.client.is_model_ready("gate")
    assert not call.done()


def test_the_wait_for_a_busy_node_is_queue_time(gated):
    server, folder, _ = gated
    with connect(server) as kserve, ThreadPoolExecutor() as pool:
        waiting = pool.submit(kserve.infer, "gate", X)
        active = "logitree_model_calls_active", "gate"
        servers.wait(server.process, server.log, lambda: server.metrics()[active] == 2)
        time.sleep(0.2)
        (folder / "open").touch()
        waiting.result()
        own = kserve.client.get_inference_statistics("gate").model_stats[0].inference_stats
    assert own.queue.ns >= 0.2e9 and own.queue.ns + own.compute_infer.ns <= own.success.ns


def test_work_for_callers_that_left_is_dropped(gated):
    server, folder, _ = gated
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [2]}]}
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(f"{server.url()}/v2/models/gate/infer", json=body, timeout=0.5)
    with connect(server) as kserve:
        with pytest.raises(InferenceServerException, match="DEADLINE"):
            kserve.infer("gate", {"x": 3 * X["x"]}, client_timeout=0.5)
        time.sleep(0.5)  # Nothing tells a client that the server has noticed.
        (folder / "open").touch()
        kserve.infer("gate", {"x": 4 * X["x"]})
    assert (folder / "calls").read_text() == "14"


def test_sigterm_lets_a_running_call_finish(gated):
    server, folder, call = gated
    server.process.terminate()
    time.sleep(0.5)
    (folder / "open").touch()
    assert call.result()["y"].tolist() == [[3]]
    assert server.process.wait(30) == 0


def test_sigterm_ends_an_idle_stream_and_lets_a_busy_one_finish(tmp_path):
    """The grace is a day, so only a server that does not wait for idle streams ever exits."""
    folder = repositories.node(tmp_path, "gate", GATE)
    repositories.node(tmp_path, "add")
    idle, busy = queue.Queue(), queue.Queue()
    with (
        servers.embedded("--model-repository", tmp_path, "--grace-seconds=86400") as server,
        connect(server) as first,
        connect(server) as second,
    ):
        for kserve, model, into in (first, "add", idle), (second, "gate", busy):
            kserve.client.start_stream(lambda result, error, to=into: to.put(result or error))
            kserve.client.async_stream_infer(model, kserve.inputs(X))
        try:
            assert idle.get(timeout=60).as_numpy("y").tolist() == [[2]]
            servers.wait(server.process, server.log, (folder / "calls").exists)
            server.process.terminate()
            assert "UNAVAILABLE] the server is stopping" in str(idle.get(timeout=60))
            assert busy.empty() and server.process.poll() is None
        finally:
            (folder / "open").touch()
        assert busy.get(timeout=60).as_numpy("y").tolist() == [[1]]
        assert "the server is stopping" in str(busy.get(timeout=60))
        assert server.process.wait(60) == 0


def test_a_call_that_outlasts_the_grace_gets_503(tmp_path):
    folder = repositories.node(tmp_path, "gate", GATE)
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [2]}]}
    with (
        servers.embedded("--model-repository", tmp_path, "--grace-seconds=1") as server,
        ThreadPoolExecutor() as pool,
    ):
        call = pool.submit(server.post, "/v2/models/gate/infer", json=body)
        while not (folder / "calls").exists():
            time.sleep(0.01)
        server.process.terminate()
        status = call.result().status_code
        (folder / "open").touch()
        assert (status, server.process.wait(30)) == (503, 0)
        assert not servers.listens(int(server.http.split(":")[1]))


def test_a_node_that_has_failed_for_good_makes_the_server_unready(tmp_path):
    folder = repositories.node(tmp_path, "sick", "self.healthy = False; raise MemoryError")
    source = (folder / "model.py").read_text().replace("(Node)", "(Monitored)")
    (folder / "model.py").write_text(f"from logitree_nodes.runtime.node import Monitored\n{source}")
    with servers.embedded("--model-repository", tmp_path) as server, connect(server) as kserve:
        assert kserve.client.is_server_ready()
        with pytest.raises(InferenceServerException, match="UNAVAILABLE"):  # So, try another.
            kserve.infer("sick", X)
        assert not (kserve.client.is_server_ready() or kserve.client.is_server_live())
        for path in "/v2/health/ready", "/health":
            assert server.get(path).status_code == 503


def test_reflection(server):
    with grpc.insecure_channel(server.grpc) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "inference.GRPCInferenceService" in database.get_services()
        service = DescriptorPool(database).FindServiceByName("inference.GRPCInferenceService")
        assert (
            "raw_input_contents" in service.methods_by_name["ModelInfer"].input_type.fields_by_name
        )


@pytest.mark.parametrize(
    ("tensor", "raw", "cause"),
    [
        ({}, [b"1234"], "takes 8 bytes, not 4"),
        ({}, [bytes(8)] * 2, "1 inputs, but 2 raw contents"),
        ({"contents": {"int_contents": [1]}}, [], "INT64 cannot be sent in int_contents"),
        ({"contents": {"int64_contents": [1]}}, [bytes(8)], "typed contents"),
        ({"datatype": "BYTES"}, [b"\xff\xff\xff\xffx"], "not 1 strings"),
        ({"parameters": {"shared_memory_region": {"string_param": "r"}}}, [], "shared_memory"),
    ],
)
def test_a_malformed_grpc_message(server, tensor, raw, cause):
    inputs = [{"name": "prompt_ids", "datatype": "INT64", "shape": [1, 1]} | tensor]
    message = service_pb2.ModelInferRequest(
        model_name="score_ids", inputs=inputs, raw_input_contents=raw
    )
    with grpc.insecure_channel(server.grpc) as channel, pytest.raises(grpc.RpcError) as refusal:
        service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(message)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in refusal.value.details()


@pytest.mark.parametrize(("taken", "free"), [("http", "grpc"), ("grpc", "http")])
def test_a_port_in_use_is_named(llama, taken, free):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        ended = servers.logitree("serve", llama, f"--{taken}-port={port}", f"--{free}-port=0")
    assert ended.returncode == 1
    assert f"{taken} on 127.0.0.1:{port}: address already in use" in ended.stderr.lower()
