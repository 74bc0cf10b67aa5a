"""What is said when results or a repository cannot be written."""

import gc
import os
import sys

import pytest

from logitree_server.host import launch
from tests.support import checkpoints
from tests.support.commands import choices, run

needs_a_full_disk = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")


@needs_a_full_disk
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["x.xlsx", "x.parquet", "x.csv", "x.jsonl.resume"])
def test_a_full_disk_is_one_line_and_the_run_goes_on_later(server, tmp_path, name):
    out = tmp_path / name.removesuffix(".resume")
    command = "choose", "--url", server.url(), "-o", out
    (tmp_path / f".{name}.draft").symlink_to("/dev/full")
    status, said = run(*command, rows=choices(2))
    gc.collect(1)
    [line] = said.splitlines()
    assert status == 1 and f"cannot write to {out} (No space left on device): free some" in line
    assert run(*command, rows=choices(2))[0] == 0
    assert list(tmp_path.iterdir()) == [out]


@needs_a_full_disk
def test_a_full_disk_under_a_stream(server):
    status, said = run("choose", "--url", server.url(), "-o", "/dev/full", rows=choices(1))
    assert status == 1 and said.startswith("logitree: cannot write to /dev/full (No space left")


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"continuation": " yes" * 2, "top_k": 400}, "top_logprobs"),
        ({"note": "🦊" * 16384}, "note"),
        ({"n" * 32768: 1}, "n" * 100),
    ],
    ids=["result", "input", "header"],
)
def test_a_cell_that_a_sheet_cannot_hold_is_found_at_its_row(server, tmp_path, row, column):
    rows = [{"prompt": "Hi", "continuation": " yes"} | own for own in ({}, row)]
    flags = "--url", server.url(), *["--column=top_k=top_k"] * ("top_k" in row)
    status, said = run("score", *flags, "-o", tmp_path / "x.xlsx", rows=rows)
    assert status == 1 and f"line 2: {column} is past the 32767 characters" in said
    assert not list(tmp_path.iterdir())


def test_two_builds_into_one_folder(llama, tmp_path, monkeypatch):
    command, built = ("build", llama, "--out", out := tmp_path / "out"), launch.built

    def overtaken(*arguments):
        monkeypatch.setattr(launch, "built", built)
        assert run(*command)[0] == 0
        return built(*arguments)

    monkeypatch.setattr(launch, "built", overtaken)
    status, said = run(*command)
    assert status == 1 and f"{out} is not empty any more, as when another build" in said
    assert list(tmp_path.iterdir()) == [out] and (out / "logits/1/card.json").exists()


def test_a_file_where_a_folder_should_be(llama, tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    said = run("build", "example/never-fetched/", "--out", file / "out")[1]
    assert f"cannot write to {file}/out (Not a directory)" in said and "another --out" in said
    monkeypatch.setenv("LOGITREE_CACHE", str(file))
    said = run("build", llama, "--out", tmp_path / "out")[1]
    assert f"cannot write to {file}" in said and "set LOGITREE_CACHE" in said


@pytest.mark.parametrize(
    ("make", "remedy"),
    [(os.mkdir, "put the file in"), (lambda path: path.symlink_to("gone"), "download it again")],
)
def test_a_source_file_that_cannot_be_read(tmp_path, make, remedy):
    make(path := checkpoints.write_gpt2(tmp_path) / "tokenizer_config.json")
    said = run("build", tmp_path, "--out", tmp_path / "out")[1]
    assert f"cannot read {path}" in said and remedy in said
