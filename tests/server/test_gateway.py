"""The gateway's link to real Triton: TLS, ids, statistics, and models that come and go."""

import asyncio
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
import trustme
from tritonclient.utils import InferenceServerException

from logitree_cli.main import main
from logitree_server.host.names import qualified
from logitree_server.host.repository import Repository
from tests.support import oracle, repositories, servers
from tests.support.kserve import connect

on_triton = pytest.mark.triton

ECHO_ID = """\
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        ids = (np.array([list(request.request_id().encode())], "f") for request in requests)
        return [pb.InferenceResponse([pb.Tensor("y", own)]) for own in ids]
"""


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("keys"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    trustme.CA().cert_pem.write_to_path(folder / "other-ca")
    for side, name in ("server", "127.0.0.1"), ("client", "gateway.example"):
        issued = authority.issue_cert(name)
        issued.cert_chain_pems[0].write_to_path(folder / f"{side}-cert")
        issued.private_key_pem.write_to_path(folder / f"{side}-key")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    (repositories.node(root, "echo_id") / "model.py").write_text(ECHO_ID)
    repositories.ensemble(root, "outer", ("echo_id", "x", "y"))
    return root


@pytest.fixture(scope="module")
def upstream(folder, keys):
    flags = [
        *("--model-control-mode=explicit", "--load-model=outer"),
        *("--grpc-use-ssl=true", "--grpc-use-ssl-mutual=true", f"--grpc-root-cert={keys}/ca"),
        *(f"--grpc-server-{part}={keys}/server-{part}" for part in ("cert", "key")),
    ]
    with servers.triton(folder, flags=flags) as running:
        yield running


def link(upstream, keys, **changed):
    files = {"ca-cert": "ca", "cert": "client-cert", "key": "client-key"} | changed
    flags = [f"--upstream-{flag}={keys / name}" for flag, name in files.items() if name]
    return [f"--upstream={upstream.url('grpcs')}", *flags]


@pytest.fixture(scope="module")
def controlling(upstream, keys):
    flags = *link(upstream, keys), "--model-control=explicit"
    with servers.embedded(*flags, verb="gateway") as running:
        yield running


def infer(server, model, name="x", **options):
    body = {"inputs": [{"name": name, "datatype": "FP32", "shape": [1, 1], "data": [1]}]}
    return server.post(f"/v2/models/{model}/infer", json=body, **options)


def result(response):
    assert response.status_code == 200, response.text
    return response.json()["outputs"][0]["data"]


def listed(gateway):
    """Of the models that it serves itself. Its index may be Triton's."""
    stats = gateway.get("/v2/models/stats").json()["model_stats"]
    return [own["name"] for own in stats]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def refusal(capsys, *flags):
    assert main(["gateway", "--http-port=0", "--grpc-port=0", *flags]) == 1
    return capsys.readouterr().err


@pytest.fixture(autouse=True)
def _signals_stay(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)


@on_triton
def test_a_requests_id_reaches_an_ensembles_steps(controlling):
    assert (
        bytes(map(int, result(infer(controlling, "outer", headers={"x-request-id": "a-7"}))))
        == b"a-7"
    )
    unnamed = infer(controlling, "echo_id")
    assert bytes(map(int, result(unnamed))).decode() == unnamed.headers["x-request-id"]


@on_triton
@pytest.mark.parametrize("changed", [{"ca-cert": "other-ca"}, {"cert": None, "key": None}])
def test_each_side_must_trust_the_other(upstream, keys, changed, capsys):
    assert "cannot list the models" in refusal(capsys, *link(upstream, keys, **changed))


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"key": None}, "pass both"),
        ({"key": "server-key"}, "the certificate's own"),
        ({"ca-cert": "client-key"}, "has no PEM certificate"),
        ({"ca-cert": "absent"}, "absent: No such file"),
    ],
)
def test_a_file_that_cannot_be_used_is_named(server, keys, changed, words, capsys):
    assert words in refusal(capsys, *link(server, keys, **changed))


def test_a_certificate_is_not_ignored_for_want_of_tls(server, keys, capsys):
    assert "grpcs://" in refusal(
        capsys, f"--upstream={server.grpc}", f"--upstream-ca-cert={keys}/ca"
    )


@on_triton
def test_statistics_are_tritons_own(controlling, upstream):
    result(infer(controlling, "outer")), result(infer(upstream, "outer"))
    for name in "outer", "echo_id":
        [ours], [theirs] = (
            own.get(f"/v2/models/{name}/stats").json()["model_stats"]
            for own in (controlling, upstream)
        )
        assert ours["inference_count"] == theirs["inference_count"] >= 2
        assert ours["inference_stats"] == theirs["inference_stats"]


@on_triton
@pytest.mark.parametrize("api", [tritonclient.http, tritonclient.grpc])
def test_loads_and_unloads_are_forwarded(controlling, upstream, folder, api):
    repositories.ensemble(folder, name := api.__name__[-4:], ("echo_id", "x", "y"))
    with api.InferenceServerClient(getattr(controlling, name)) as client:
        assert name in str(client.get_model_repository_index())
        assert not client.is_model_ready(name)
        client.load_model(name)
        assert result(infer(controlling, name))
        client.unload_model(name)
        assert infer(controlling, name).status_code == 404
        assert infer(upstream, name).status_code != 200
        with pytest.raises(InferenceServerException, match="failed to load 'absent'"):
            client.load_model("absent")
        with pytest.raises(InferenceServerException, match="takes no parameter"):
            client.load_model(name, config="{}")


@on_triton
def test_language_models_that_come_and_go(controlling, upstream, folder, llama, gpt2, tmp_path):
    """Triton serves them itself too, with the first's weights once."""
    assert main(["build", f"a.1={llama}", f"b={gpt2}", f"--out={tmp_path / 'built'}"]) == 0
    shutil.copytree(tmp_path / "built", folder, dirs_exist_ok=True)
    pair = {"prompt_ids": [5, 6, 7], "continuation_ids": [8, 9]}
    ids = {name: np.array([row]) for name, row in pair.items()}
    text = {"text": np.array([[b"The capital is"]], object)}

    def score(name):
        return controlling.post("/score", json={"requests": [pair], "model": name})

    with connect(upstream, "http") as triton, Repository(tmp_path / "built") as embedded:
        for name in "a.1.logits", "a.1.score_ids", "b.score_ids", "b.perplexity":
            triton.client.load_model(name)
        until(lambda: "b.score_ids" in listed(controlling))
        for name, model in (None, llama), ("a.1", llama), ("b", gpt2):
            expected = pytest.approx(oracle.score_pair(model, *pair.values())["sum"], abs=1e-4)
            assert score(name).json()["results"][0]["sum"] == expected
            assert triton.infer(qualified(name, "score_ids"), ids)["sum"].item() == expected
        own = asyncio.run(embedded.infer("b.perplexity", text, ["sum"]))["sum"]
        assert triton.infer("b.perplexity", text, "sum")["sum"] == own
        assert sum("trunk.onnx.data" in maps for maps in mappings(upstream)) == 2

        triton.client.unload_model("b.score_ids", unload_dependents=True)
        until(lambda: "b.logits" not in listed(controlling))
        assert (score("b").status_code, score("a.1").status_code) == (404, 200)


def mappings(server):
    """Of each of its processes."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(ProcessLookupError):
            if os.getsid(int(process.name)) == server.process.pid:
                yield (process / "maps").read_text()


@on_triton
def test_what_changes_upstream_is_noticed_and_control_is_off_by_default(upstream, folder, keys):
    with (
        servers.embedded(*link(upstream, keys), verb="gateway") as gateway,
        tritonclient.http.InferenceServerClient(upstream.http) as triton,
    ):
        repositories.ensemble(folder, "late", ("echo_id", "x", "y"))
        repositories.write(
            folder, "odd", 'backend: "python"\n' + repositories.tensors(datatype="BF16")
        )
        (folder / "odd/1/model.py").write_text(ECHO_ID)
        for verb, name in ("load", "late"), ("unload", "outer"):
            reply = gateway.post(f"/v2/repository/models/{name}/{verb}")
            assert reply.status_code == 400 and "--model-control" in reply.text
        assert "late" not in gateway.post("/v2/repository/index").text
        assert triton.is_model_ready("outer") and not triton.is_model_ready("late")

        triton.load_model("odd")
        triton.load_model("late")
        until(lambda: infer(gateway, "late").status_code == 200)
        assert "'odd' is left out" in gateway.output

        shutil.rmtree(folder / "late")
        repositories.ensemble(folder, "late", ("echo_id", "z", "y"), inputs=["z"])
        triton.load_model("late")
        until(lambda: infer(gateway, "late", "z").status_code == 200)

        triton.unload_model("late")
        assert infer(gateway, "late", "z").status_code == 404
        until(lambda: "late" not in gateway.post("/v2/repository/index").text)
