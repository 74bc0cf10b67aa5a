"""A build that has changed since it was made is never served."""

import json
import os

import pytest

from logitree_nodes import ModelError
from logitree_nodes.builds.store import built_model
from logitree_server.host.repository import Repository
from tests.support import checkpoints, exports, oracle, repositories
from tests.support.commands import run

PAIR = {"prompt_ids": [1, 30, 40], "continuation_ids": [50, 60]}


def zeroed(path):
    """With its size and its mtime as they were."""
    before = path.stat()
    with path.open("rb+") as file:
        file.seek(before.st_size // 4)
        file.write(bytes(before.st_size // 2))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def mistyped(path):
    """Still JSON, and of the same size."""
    path.write_bytes(path.read_bytes().replace(b"2", b"3", 1))


def score(model, out):
    status, said = run("score", "--model", model, "--threads=1", "-o", out, rows=[PAIR])
    assert status == 0, said
    return json.loads(out.read_text())["sum"]


def expected(model):
    return pytest.approx(oracle.score_pair(model, *PAIR.values())["sum"], abs=1e-4)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGITREE_CACHE", str(tmp_path / "cache"))
    return checkpoints.write_llama(tmp_path / "model", num_hidden_layers=2)


def test_cached_weights_that_are_damaged_are_built_again(model, tmp_path, caplog):
    zeroed(path := built_model(str(model)) / "trunk.onnx.data")
    assert score(model, tmp_path / "out") == expected(model)
    assert f"Building the model again, since {path} is damaged" in caplog.text


@pytest.mark.parametrize(
    ("name", "harm"),
    [("card.json", mistyped), ("tokenizer.json", cut), ("digests.json", os.remove)],
)
def test_any_cached_file_is_built_again(gpt2, caplog, name, harm):
    whole = (path := built_model(str(gpt2)) / name).read_bytes()
    harm(path)
    assert (built_model(str(gpt2)) / name).read_bytes() == whole
    assert f"Building the model again, since {path} is" in caplog.text


def test_weights_of_the_same_size_and_mtime_are_not_taken_for_the_old(model, tmp_path):
    built_model(str(model))
    zeroed(model / "model.safetensors")
    assert score(model, tmp_path / "out") == expected(model)


@pytest.mark.parametrize(
    ("node", "name", "harm"),
    [
        ("logits", "trunk.onnx.data", zeroed),
        ("logits", "head.onnx.data", os.remove),
        ("choice_tokenizer", "tokenizer.json", mistyped),
        ("detokenize_stream", "tokenizer.json", mistyped),
        ("detokenizer", "card.json", mistyped),
        ("scorer", "card.json", cut),
    ],
)
def test_a_damaged_repository_is_refused(repository, tmp_path, node, name, harm):
    harm(path := repositories.copy(repository, node, tmp_path) / "1" / name)
    with pytest.raises(ModelError, match=f"{path} is .*`logitree build`"):
        Repository(tmp_path).close()


def test_a_damaged_export_is_refused(gpt2, tmp_path):
    model, out = exports.write(gpt2, tmp_path / "model", external=True), tmp_path / "repository"
    assert run("build", model, "--out", out)[0] == 0
    zeroed(path := out / "logits/1/export/model.onnx_data")
    with pytest.raises(ModelError, match=f"{path} is damaged"):
        Repository(out).close()


def test_an_edit_on_purpose_is_served_with_a_warning(repository, tmp_path, caplog):
    for node in "scorer", "vocabulary":
        mistyped(repositories.copy(repository, node, tmp_path) / "1/card.json")
    (tmp_path / "vocabulary/1/digests.json").unlink()
    Repository(tmp_path).close()
    assert "scorer/1/card.json, which has been edited" in caplog.text
    assert "vocabulary/1 has no digests.json" in caplog.text
