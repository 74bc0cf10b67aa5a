"""Triton's statistics and model control, which both hosts and the gateway answer alike."""

import json
import time
from contextlib import ExitStack

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import repositories, servers
from tests.support.kserve import connect

NAP_NS = 10**7
SLOW = f'time.sleep({NAP_NS / 1e9})\nreturn {{"y": x + 1}}'
COMPUTE = "compute_input", "compute_infer", "compute_output"
ON_TRITON = [pytest.param(kind, marks=pytest.mark.triton) for kind in ("triton", "gateway")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("operated")


@pytest.fixture(scope="module")
def hosts(root):
    """Starts each kind of host once, on a repository of its own. The gateway shares Triton's."""
    started = {}

    def start(kind):
        if kind in started:
            return started[kind]
        if kind == "gateway":
            upstream, folder = start("triton")
            flags = "--upstream", upstream.grpc, "--model-control=explicit"
            running = servers.embedded(*flags, verb="gateway")
        else:
            repositories.node(folder := root / kind, "add", SLOW)
            repositories.ensemble(folder, "twice", ("add", "x", "half"), ("add", "half", "y"))
            repositories.ensemble(folder, "refuse", ("picky", "x", "y"))
            repositories.node(folder, "picky", 'raise InputError("no")')
            running = (
                servers.triton(folder, flags=["--model-control-mode=explicit", "--load-model=*"])
                if kind == "triton"
                else servers.embedded("--model-repository", folder, "--model-control=explicit")
            )
        return started.setdefault(kind, (stack.enter_context(running), folder))

    with ExitStack() as stack:
        yield start


@pytest.fixture(params=["embedded", *ON_TRITON])
def operated(request, hosts):
    return hosts(request.param)


@pytest.fixture(params=["http", "grpc"])
def kserve(request, operated):
    with connect(operated[0], request.param) as connection:
        yield connection


def as_json(reply):
    """What REST gives, of either protocol's reply. protobuf's own JSON leaves zeros out."""
    if isinstance(reply, dict | list | str | int):
        return reply
    if hasattr(reply, "DESCRIPTOR"):
        return {x.name: as_json(getattr(reply, x.name)) for x in reply.DESCRIPTOR.fields}
    return [as_json(item) for item in reply]


def statistics(kserve, *which):
    found = as_json(kserve.client.get_inference_statistics(*which))["model_stats"]
    return {own["name"]: own for own in found}


def states(kserve):
    index = as_json(kserve.client.get_model_repository_index())
    return {
        x["name"]: x.get("state") for x in (index if isinstance(index, list) else index["models"])
    }


def call(kserve, model, rows=1):
    return kserve.infer(model, {"x": np.zeros((rows, 1), np.float32)})["y"][0, 0]


def soon(is_done):
    """Triton counts a call after it has answered, and unloads after it has said so."""
    deadline = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_extensions_are_listed(kserve):
    listed = as_json(kserve.client.get_server_metadata())["extensions"]
    assert {"statistics", "model_repository", "model_repository(unload_dependents)"} <= set(listed)


def test_statistics_count_rows_calls_and_time(kserve):
    def grown(name, kind, field="count"):
        new, old = (own[name]["inference_stats"][kind][field] for own in (after, before))
        return new - old

    def batches(own):
        return {x["batch_size"]: x["compute_infer"]["count"] for x in own["batch_stats"]}

    before, began_ms = statistics(kserve), time.time() * 1000 - 1
    assert [call(kserve, "twice", rows) for rows in (3, 3, 5)] == [2, 2, 2]
    with pytest.raises(InferenceServerException):
        call(kserve, "add", rows=9)  # Refused before the model sees it.
    executed = before["twice"]["execution_count"] + 3
    soon(lambda: statistics(kserve, "twice")["twice"]["execution_count"] == executed)
    after = statistics(kserve)
    for name, steps in ("twice", 1), ("add", 2):
        new, old = after[name], before[name]
        assert new["inference_count"] - old["inference_count"] == 11 * steps
        assert new["execution_count"] - old["execution_count"] == 3 * steps
        assert {grown(name, kind) for kind in ("success", "queue", *COMPUTE)} == {3 * steps}
        assert grown(name, "fail") == grown(name, "cache_hit") == 0
        assert grown(name, "success", "ns") >= grown(name, "compute_infer", "ns") >= 6 * NAP_NS
        added = {size: count - batches(old).get(size, 0) for size, count in batches(new).items()}
        assert (added[3], added[5], sum(added.values())) == (2 * steps, steps, 3 * steps)
        assert began_ms <= new["last_inference"] <= time.time() * 1000
    for kind in COMPUTE:
        assert grown("twice", kind, "ns") == grown("add", kind, "ns") > 0


def test_a_failure_counts_as_no_inference(kserve):
    failures = statistics(kserve)["refuse"]["inference_stats"]["fail"]["count"]
    with pytest.raises(InferenceServerException, match="no"):
        call(kserve, "refuse")
    soon(lambda: statistics(kserve)["refuse"]["inference_stats"]["fail"]["count"] > failures)
    own = statistics(kserve)["refuse"]
    assert (own["inference_count"], own["inference_stats"]["success"]["count"]) == (0, 0)


def test_statistics_of_all_models_of_one_and_of_a_version(kserve):
    every = statistics(kserve)
    assert {"add", "twice", "picky"} <= every.keys() and every["add"]["version"] == "1"
    assert statistics(kserve, "add") == statistics(kserve, "add", "1") == {"add": every["add"]}
    for which in ["nothing"], ["add", "2"]:
        with pytest.raises(InferenceServerException, match=which[0]):
            statistics(kserve, *which)


def test_statistics_over_rest_have_tritons_fields_as_numbers(operated):
    [own] = operated[0].get("/v2/models/refuse/stats").json()["model_stats"]
    own["inference_stats"].pop("fail")
    kinds = "success", "queue", *COMPUTE, "cache_hit", "cache_miss"
    assert own == {
        "name": "refuse",
        "version": "1",
        **dict.fromkeys(["last_inference", "inference_count", "execution_count"], 0),
        "inference_stats": {kind: {"count": 0, "ns": 0} for kind in kinds},
        "response_stats": {},
        "batch_stats": [],
        "memory_usage": [],
    }


def test_a_model_is_loaded_swapped_and_unloaded(operated, kserve):
    (server, folder), client = operated, kserve.client
    name = f"new{len(list(folder.iterdir()))}"
    source = repositories.node(folder, name) / "model.py"
    assert states(kserve)[name] != "READY" and not client.is_model_ready(name)
    client.load_model(name)
    assert (states(kserve)[name], client.is_model_ready(name)) == ("READY", True)
    assert call(kserve, name) == 1

    source.write_text(source.read_text().replace("x + 1", "x + 20"))
    client.load_model(name)
    assert statistics(kserve, name)[name]["inference_count"] == 0
    assert call(kserve, name) == 20

    source.write_text("raise RuntimeError")
    with pytest.raises(InferenceServerException, match=name):
        client.load_model(name)
    assert call(kserve, name) == 20

    client.unload_model(name)
    soon(lambda: states(kserve)[name] == "UNAVAILABLE")
    assert not client.is_model_ready(name) and name not in statistics(kserve)
    with pytest.raises(InferenceServerException, match=name):
        call(kserve, name)
    ready = server.post("/v2/repository/index", json={"ready": True}).json()
    assert {"name": "add", "version": "1", "state": "READY"} in ready
    assert name not in [entry["name"] for entry in ready]


def test_a_model_that_is_not_in_the_folder_is_not_loaded(kserve):
    with pytest.raises(InferenceServerException, match="nothing"):
        kserve.client.load_model("nothing")
    assert call(kserve, "add") == 1


@pytest.mark.parametrize("kind", ["embedded", ON_TRITON[1]])
def test_a_request_carries_no_file_and_names_no_path(hosts, kind):
    """Triton itself takes a config and files."""
    server, _ = hosts(kind)
    for protocol in "http", "grpc":
        with connect(server, protocol) as kserve:
            with pytest.raises(InferenceServerException, match="no parameter 'config'"):
                kserve.client.load_model("add", config="{}")
            with pytest.raises(InferenceServerException, match=r"no parameter 'file:1/model\.py'"):
                kserve.client.load_model("add", files={"file:1/model.py": b""})
    with connect(server) as kserve:
        for name in "", "..", "twice/../add", "add\0":
            for verb in kserve.client.load_model, kserve.client.unload_model:
                with pytest.raises(InferenceServerException, match="is not a model's name"):
                    verb(name)
        for body in {"parameters": {"unload_dependents": 1}}, {"parameters": {"a": 1}}, {"a": 1}:
            assert server.post("/v2/repository/models/add/unload", json=body).status_code == 400
        assert call(kserve, "add") == 1


def test_model_control_is_off_by_default(host):
    for protocol in "http", "grpc":
        with connect(host, protocol) as kserve:
            for verb in kserve.client.load_model, kserve.client.unload_model:
                with pytest.raises(InferenceServerException, match="explicit"):
                    verb("score_ids")
            assert kserve.client.is_model_ready("score_ids")


@pytest.mark.parametrize("model", ["score_ids", "score_text"])
def test_perf_analyzers_input_data_fits_its_model(server, model):
    rows = json.loads((servers.ROOT / f"examples/perf_analyzer/{model}.json").read_text())["data"]
    with connect(server, "http") as kserve:
        types = {
            x["name"]: x["datatype"] for x in kserve.client.get_model_metadata(model)["inputs"]
        }
    for row in rows:
        given = {
            name: own if isinstance(own, dict) else {"content": own, "shape": [1]}
            for name, own in row.items()
        }
        inputs = [
            {"name": name, "datatype": types[name], "shape": [1, *x["shape"]], "data": x["content"]}
            for name, x in given.items()
        ]
        body = {"inputs": inputs, "outputs": [{"name": "sum"}]}
        assert (
            server.post(f"/v2/models/{model}/infer", json=body).json()["outputs"][0]["data"][0] < 0
        )
