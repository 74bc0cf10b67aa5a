import json
import shutil
import signal
import subprocess
import time

import pytest

from tests.support import oracle, servers
from tests.support.servers import logitree

ROWS = [
    {"key": None, "prompt_ids": [1, 30], "continuation_ids": [40, 50], "label": "007"},
    {"prompt": "Hi\u2028 é", "continuation": " yes", "sum": 3},
    {"prompt_ids": [1] * 999, "continuation_ids": [2]},
]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(CLEAN, encoding="utf-8")
    return path


def test_the_printed_request_works(llama):
    with servers.embedded(llama, "--cache-mb=0") as server:
        assert server.http.startswith("127.0.0.1:") and server.grpc.startswith("127.0.0.1:")
        [command] = [line for line in server.output.splitlines() if line.startswith("curl")]
        for _ in range(2):
            reply = json.loads(subprocess.check_output(command, shell=True))
    assert reply["results"][0]["tokens"] == [" Paris"]
    assert reply["stats"]["tokens_computed"] == reply["stats"]["tokens_requested"]


def test_score_with_a_model_or_a_url(file, llama, server):
    local = logitree("score", file, "--model", llama)
    ids, text, too_long = map(json.loads, local.stdout.splitlines())
    assert ids["sum"] == pytest.approx(oracle.score_pair(llama, [1, 30], [40, 50])["sum"], abs=1e-4)
    assert (ids["key"], ids["label"], ids["format_version"]) == (None, "007", 1)
    assert (text["i"], text["tokens"], text["input_sum"], "key" in text) == (1, [" yes"], 3, False)
    assert (too_long["over_ctx"], "sum" in too_long) == (True, False)
    assert "Rows scored: 2" in local.stderr and "over_ctx: 1" in local.stderr
    assert logitree("score", file, "--url", server.url("grpc")).stdout == local.stdout
    assert logitree("score", "-", "--url", server.url(), input=CLEAN).stdout == local.stdout


def test_files_as_editors_save_them(file, server):
    expected = logitree("score", file, "--url", server.url()).stdout
    assert expected.count("\n") == 3
    for saved in [
        CLEAN.replace("\n", "\r\n \r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r").strip().encode(),
    ]:
        file.write_bytes(saved)
        assert logitree("score", file, "--url", server.url()).stdout == expected


def test_rows_are_numbered_across_batches(file, server):
    rows = [{"key": at, "prompt_ids": [1], "continuation_ids": [at % 400]} for at in range(1500)]
    file.write_text("\n".join(map(json.dumps, rows)))
    results = map(json.loads, logitree("score", file, "--url", server.url()).stdout.splitlines())
    assert [(result["i"], result["key"]) for result in results] == [(at, at) for at in range(1500)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "Hi",', "each line must be one whole JSON object"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8, as the rest is"),
        (b'[{"prompt": "Hi"}]', "each line must be one whole JSON object"),
        (b'{"prompt": "Hi"}', "continuation is missing"),
        (b'{"prompt_ids": [999], "continuation_ids": [1]}', "prompt_ids[0] is 999"),
    ],
)
def test_a_bad_row_is_named_by_its_line(file, server, tmp_path, line, cause):
    file.write_bytes(CLEAN.encode() * 100 + b"\n" + line)
    ended = logitree("score", file, "--url", server.url(), "-o", tmp_path / "out")
    assert ended.returncode == 1
    assert ended.stderr.startswith(f"logitree: line 302: {cause}")
    assert not (tmp_path / "out").exists()


def test_an_interrupted_run_says_what_it_wrote(server):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    command = [servers.LOGITREE, "score", "-", "--url", server.url()]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        process.stdin.write((json.dumps(ROWS[0]) + "\n") * 256)
        process.stdin.flush()
        assert json.loads([process.stdout.readline() for _ in range(256)][-1])["i"] == 255
        time.sleep(0.5)  # For it to be waiting on its input again.
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert "Rows written before it stopped: 256" in process.stderr.read()


def test_nothing_is_overwritten_by_accident(file, server, llama, tmp_path):
    (out := tmp_path / "out").write_text("precious")
    score = "score", file, "--url", server.url(), "-o"
    assert "--overwrite" in logitree(*score, out).stderr
    assert "is the input file" in logitree(*score, file, "--overwrite").stderr
    assert "not an empty folder" in logitree("build", llama, "--out", tmp_path).stderr
    assert (out.read_text(), file.read_text()) == ("precious", CLEAN)
    assert logitree(*score, out, "--overwrite").returncode == 0
    assert out.read_text().count("\n") == 3


def test_a_built_repository_can_be_moved_and_needs_no_cache(
    repository, llama, tmp_path, monkeypatch
):
    assert not any(path.is_symlink() for path in repository.rglob("*"))
    moved = shutil.copytree(repository, tmp_path / "a folder")
    monkeypatch.setenv("LOGITREE_CACHE", str(tmp_path / "unused"))
    with servers.embedded("--model-repository", "a folder", cwd=tmp_path) as server:
        [result] = server.score(ROWS[0])["results"]
    assert result["sum"] == pytest.approx(
        oracle.score_pair(llama, [1, 30], [40, 50])["sum"], abs=1e-4
    )
    assert not (tmp_path / "unused").exists()

    (moved / "logits/1/card.json").write_text('{"format_version": 99}')
    ended = logitree("serve", "--model-repository", moved, "--http-port=0", "--grpc-port=0")
    assert "format version 99" in ended.stderr
