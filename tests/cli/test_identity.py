"""A model's fingerprint in every reply, and results that never mix two models."""

import json
import re
import shutil
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from safetensors.numpy import load_file, save_file

from logitree import Client, GenerationStats, Stats
from tests.support import corpora, servers
from tests.support.commands import choices, run

FORMATS = servers.ROOT / "tests/formats"
PAIR = {"prompt_ids": [1, 30], "continuation_ids": [40]}
TEXTS = {"prompt": "Hi", "continuation": " yes"}
ANOTHER = "0123456789abcdef"


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    shutil.unpack_archive(FORMATS / "v2.zip", folder := tmp_path_factory.mktemp("frozen"))
    return folder / "packed"


@pytest.fixture(scope="module")
def twin(frozen, tmp_path_factory):
    """Other weights, with the name of the frozen ones."""
    folder = shutil.copytree(frozen / "checkpoint", tmp_path_factory.mktemp("twin") / "checkpoint")
    weights = load_file(path := folder / "model.safetensors")
    save_file(weights | {"lm_head.weight": -weights["lm_head.weight"]}, path)
    return folder


@pytest.fixture(scope="module")
def old(frozen):
    with servers.embedded("--model-repository", frozen / "repository") as running:
        yield running


@contextmanager
def one_address(first, then, *, after, model="choose"):
    """As a server that restarts as another, `after` some calls to a model. Lists the calls.

    `then` is a server, or the fingerprint that `first` is to have.
    """
    calls, own = [], fingerprint(first).encode() if isinstance(then, str) else None

    class Forward(BaseHTTPRequestHandler):
        def do_POST(self):
            calls.append(self.path.split("/")[3])
            restarted = calls.count(model) > after
            body = self.rfile.read(int(self.headers["Content-Length"]))
            del self.headers["Accept-Encoding"]
            with closing(HTTPConnection((then if restarted and not own else first).http)) as link:
                link.request("POST", self.path, body, self.headers)
                body = (reply := link.getresponse()).read()
            self.send_response_only(reply.status)
            for header in (*reply.getheaders(), ("Connection", "close")):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body.replace(own, then.encode()) if restarted and own else body)

    with HTTPServer(("127.0.0.1", 0), Forward) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}", calls
        finally:
            proxy.shutdown()


def fingerprint(server):
    with Client(server.url()) as client:
        return client.score_batch([PAIR]).stats.model_fingerprint


def of_every_call(url):
    with Client(url) as client:
        replies = [
            client.score_batch([PAIR]),
            client.score_batch([TEXTS | {"prompt": "a " * 400}, PAIR]),
            client.choose_batch(choices(1)),
            client.perplexity_batch([{"text": ""}]),
            client.generate("Hi", max_tokens=0),
            list(client.generate_stream("Hi", max_tokens=1))[-1],
        ]
        return {reply.stats.model_fingerprint for reply in replies}


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_every_call_of_the_client_has_the_fingerprint(host, server, scheme):
    assert of_every_call(host.url(scheme)) == {fingerprint(server)} != {""}


def test_every_route_has_the_fingerprint(front, server):
    bodies = {"/score/text": TEXTS, "/choose": choices(1)[0], "/perplexity": {"text": "Hi"}}
    found = {front.score(x, path=path)["stats"]["model_fingerprint"] for path, x in bodies.items()}
    assert found == {fingerprint(server)} != {""}


def test_an_older_repository_is_asked_for_one_only_once(old):
    assert of_every_call(old.url("grpc")) == {fingerprint(old)} == {""}
    with one_address(old, old, after=0) as (url, calls), Client(url) as client:
        assert len({client.score([1], [5]).sum for _ in range(5)}) == 1
    assert len(calls) == 5 + 1


def test_stats_keep_their_positions_and_their_sum():
    assert GenerationStats(1, 2, 3, 4.0, 5).shared_passes == 5
    a, b = (Stats(1, 2, 3, 4.0, model_fingerprint=x) for x in "ab")
    assert Stats() + a + a == Stats(2, 4, 6, 8.0, model_fingerprint="a")
    assert (b + a + b).model_fingerprint == "a+b"


@pytest.fixture(params=["older", "other"])
def successor(request, old):
    """What answers after a restart, and how a message names it."""
    return (old, "no") if request.param == "older" else (ANOTHER, ANOTHER)


def test_a_body_of_several_calls_is_not_answered_by_two_models(server, successor):
    with (
        one_address(server, successor[0], after=1, model="score_text") as (url, _),
        Client(url) as client,
    ):
        stats = client.score_batch([PAIR, TEXTS]).stats
    assert (stats.model_fingerprint or "no") == successor[1]


def test_a_run_stops_when_its_server_changes_model(server, successor, tmp_path):
    command = "choose", "-o", (out := tmp_path / "out.jsonl"), "--url"
    with one_address(server, successor[0], after=1) as (url, _):
        status, said = run(*command, url, rows=choices(65))
        assert (status, len(out.read_text().splitlines())) == (1, 64)
        assert re.search(rf"{fingerprint(server)}\), and .* \((fingerprint )?{successor[1]}", said)
        assert "was begun by" in run(*command, url, rows=choices(65))[1]
    assert run(*command, server.url(), rows=choices(65))[0] == 0


def test_a_run_without_a_fingerprint_stops_too(server, old, tmp_path, monkeypatch):
    monkeypatch.setattr("logitree_cli.jobs.identity._QUICKEST_RESTART", 0)
    with one_address(old, server, after=2) as (url, _):  # The first call is sent twice.
        status, said = run("choose", "-o", out := tmp_path / "out", "--url", url, rows=choices(65))
    assert (status, len(out.read_text().splitlines())) == (1, 64)
    assert "checkpoint in float32" in said and fingerprint(server) in said


def test_a_run_resumes_with_its_model_wherever_that_is(frozen, twin, tmp_path):
    command, rows = ("choose", "-o", out := tmp_path / "out", "--threads=1", "--model"), choices(65)
    assert run(*command, frozen / "checkpoint", rows=[*rows[:64], {}])[0] == 1
    status, said = run(*command, twin, rows=rows)
    assert status == 1 and len(set(re.findall(r"fingerprint (\w{16})", said))) == 2
    moved = shutil.copytree(frozen / "checkpoint", tmp_path / "moved")
    assert "context of 99" in run(*command, moved, "--context=99", rows=rows)[1]
    assert run(*command, moved, rows=rows)[0] == 0
    assert len(out.read_text().splitlines()) == 65


def test_a_run_of_the_first_release_resumes_and_is_then_guarded(frozen, twin, old, tmp_path):
    """The files are those that commit 0e082e7 left after 64 rows."""
    shutil.unpack_archive(FORMATS / "unfinished-v1.zip", tmp_path)
    command = "choose", "-o", (out := tmp_path / "out.jsonl"), "--threads=1", "--model"
    begun, rows = out.read_text(), choices(128)
    assert "after 64 rows" in run(*command, frozen / "checkpoint", rows=[*rows, {}])[1]
    assert "was begun by" in run(*command, twin, rows=rows)[1]
    assert out.read_text().startswith(begun)
    assert [json.loads(line)["i"] for line in out.read_text().splitlines()] == list(range(128))

    assert run("choose", "-o", tmp_path / "out.csv", "--url", old.url(), rows=rows[:65])[0] == 0
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 1 + 65


@pytest.mark.parametrize("name", ["out.jsonl.gz", "out.parquet"])
def test_a_run_of_format_2_ends_as_it_began(frozen, tmp_path, name):
    """The files are those that commit c4cd49c left after 256 rows. It wrote `.gz` unpacked."""
    shutil.unpack_archive(FORMATS / "unfinished-v2.zip", tmp_path)
    command = "perplexity", "-o", tmp_path / name, "--threads=1", "--model", frozen / "checkpoint"
    rows = [{"text": f"Row {n}"} for n in range(520)]
    assert "after 256 rows" in run(*command, rows=[*rows[:512], {}])[1]
    status, said = run(*command, rows=rows)
    assert status == 0 and "after 512 rows" in said and "Quantiles" not in said
    assert name == "out.parquet" or (tmp_path / name).read_text().count("\n") == 520
    assert "changed: 0 of 520" in run("compare", *[tmp_path / name] * 2, "-o", tmp_path / "none")[1]


@pytest.mark.parametrize("name", ["out.jsonl", "out.arrow"])
def test_a_run_of_format_3_goes_on(frozen, tmp_path, name):
    """The files are those that commit de4a107 left after 256 rows."""
    shutil.unpack_archive(FORMATS / "unfinished-v3.zip", tmp_path)
    command = "perplexity", "-o", tmp_path / name, "--threads=1", "--model", frozen / "checkpoint"
    status, said = run(*command, rows=[{"text": f"Row {n}"} for n in range(260)])
    assert status == 0 and "after 256 rows" in said and "An earlier release" in said
    assert [row["i"] for row in corpora.read(tmp_path / name)] == list(range(260))
