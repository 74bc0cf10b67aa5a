"""Tokenizers in processes of their own."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from logitree import Client
from tests.support import servers

TEXT = "The cat sat on the mat, and 日本 is é."
SCORED = [{"prompt": f"{at}. {TEXT}", "continuation": " It did."} for at in range(400)]
CHOSEN = [{"prompt": row["prompt"], "choices": [" Yes", " No"]} for row in SCORED]


@pytest.fixture(scope="module")
def spread(repository):
    with servers.embedded("--model-repository", repository, "--text-processes", 1) as running:
        yield running


def children(server):
    lists = Path(f"/proc/{server.process.pid}/task").glob("*/children")
    return {int(x) for path in lists for x in path.read_text().split()}


def written(pid):
    return int(Path(f"/proc/{pid}/io").read_text().split("wchar:")[1].split()[0])


def await_new_process(server, rows, path, known):
    """Sends the rows until such a process has answered, and returns it with the results."""
    for _ in range(300):
        before = {x: written(x) for x in children(server) - known}
        results = server.score(*rows, path=path)["results"]
        if busy := [x for x, count in before.items() if written(x) > count + 20_000]:
            return busy[0], results
    raise AssertionError("no process answered")


def test_a_process_gives_the_servers_own_results_and_errors_and_is_replaced(spread, server):
    expected = server.score(*SCORED, path="/score/text")["results"]
    first, found = await_new_process(spread, SCORED, "/score/text", set())
    assert found == expected

    bad = {"requests": [*SCORED, {"prompt": "Hi", "continuation": ""}]}
    ours, usual = (x.post("/score/text", json=bad) for x in (spread, server))
    assert (ours.status_code, ours.json()) == (400, usual.json())

    os.kill(first, signal.SIGKILL)
    assert spread.score(*SCORED, path="/score/text")["results"] == expected
    assert await_new_process(spread, SCORED, "/score/text", {first})[1] == expected

    found = await_new_process(spread, CHOSEN, "/choose", children(spread))[1]
    assert found == server.score(*CHOSEN, path="/choose")["results"]


@pytest.mark.parametrize("kind", ["embedded", pytest.param("triton", marks=pytest.mark.triton)])
def test_a_config_may_ask_for_instances(repository, server, tmp_path, kind):
    config = shutil.copytree(repository, tmp_path / "own") / "tokenizer/config.pbtxt"
    config.write_text(config.read_text().replace("kind: KIND_CPU", "kind: KIND_CPU count: 2"))
    root = config.parents[1]
    host = (
        servers.triton(root) if kind == "triton" else servers.embedded("--model-repository", root)
    )
    with host as running, Client(running.url("grpc")) as client:
        found = [x.sum for x in client.score_batch(SCORED)]
        if kind == "embedded":
            await_new_process(running, SCORED, "/score/text", set())
            started = children(running)
            assert len(started) == 2
    assert found == [x["sum"] for x in server.score(*SCORED, path="/score/text")["results"]]
    if kind == "embedded":
        assert not [x for x in started if Path(f"/proc/{x}").exists()]


def test_no_process_answers_from_files_that_the_server_has_not_loaded(repository, server, tmp_path):
    root = shutil.copytree(repository, tmp_path / "own")
    expected = server.score(*SCORED, path="/score/text")["results"]
    with servers.embedded("--model-repository", root, "--text-processes", 1) as running:
        process, _ = await_new_process(running, SCORED, "/score/text", set())
        for file in root.rglob("tokenizer.json"):
            shutil.copy(file, tmp_path / "newer")
            (tmp_path / "newer").replace(file)
        os.kill(process, signal.SIGKILL)
        assert running.score(*SCORED, path="/score/text")["results"] == expected
        servers.wait(running.process, running.log, lambda: "no other can" in running.output)
        assert not children(running)
        assert running.score(*SCORED, path="/score/text")["results"] == expected
