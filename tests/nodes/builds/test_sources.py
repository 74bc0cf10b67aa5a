"""Which weights are used, from a folder and from the Hub, and what is said when none can be."""

import errno
import resource
import shutil
from fnmatch import fnmatch
from functools import partial

import httpx2
import onnx
import pytest
from huggingface_hub import errors

from logitree_nodes import ModelError
from logitree_nodes.builds import hub
from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.builds.store import built_model
from logitree_nodes.runtime.card import Card
from tests.support import exports, servers


def is_padded(model, **recipe):
    return Card.read(built_model(str(model), Recipe(**recipe))).padded


@pytest.fixture
def both(gpt2, tmp_path):
    folder = shutil.copytree(gpt2, tmp_path / "both")
    return exports.write(gpt2, folder, "onnx/model.onnx", external=True)


def test_safetensors_of_a_known_family_win_unless_told_otherwise(both):
    assert not is_padded(both)
    assert is_padded(both, weights="onnx")
    assert is_padded(both, weights="onnx/model.onnx")
    assert is_padded(both / "onnx/model.onnx")
    (both / "config.json").write_text('{"model_type": "unheard_of", "limit": Infinity}')
    assert is_padded(both)
    with pytest.raises(ModelError, match="not 'unheard_of'"):
        is_padded(both, weights="safetensors")


def test_one_of_several_files_must_be_named(gpt2, tmp_path):
    assert is_padded(exports.write(gpt2, tmp_path, "a.onnx"))
    with pytest.raises(ModelError, match=r"pass one to --weights: a.onnx, b.onnx"):
        is_padded(exports.write(gpt2, tmp_path, "b.onnx"))
    assert is_padded(tmp_path, weights="b.onnx")


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ({"weights": "onnx", "precision": "float16"}, "leave out --precision"),
        ({"weights": "../model.onnx"}, "within the model's folder"),
        ({"weights": "gguf"}, "not 'gguf'"),
        ({"weights": "other.onnx"}, "other.onnx is missing"),
    ],
)
def test_flags_that_cannot_be_followed(both, recipe, cause):
    with pytest.raises(ModelError, match=cause):
        is_padded(both, **recipe)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx_data"])
def test_a_truncated_export_is_named(both, name):
    assert is_padded(both, weights="onnx")
    path = both / "onnx" / name
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(ModelError, match=f"{name} .*download it again"):
        is_padded(both, weights="onnx")


def test_weights_of_any_name_are_watched_for_changes(gpt2, tmp_path):
    path = exports.write(gpt2, tmp_path) / "model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, all_tensors_to_one_file=False)
    (tmp_path / "dangling.bin").symlink_to("nowhere")
    first = built_model(str(tmp_path))
    (tmp_path / "wte.weight").write_bytes(zeros := bytes((tmp_path / "wte.weight").stat().st_size))
    assert (built_model(str(tmp_path)) / "export/wte.weight").read_bytes() == zeros
    assert not first.exists()


def test_an_export_reads_no_file_outside_its_folder(both):
    model = onnx.load(path := both / "onnx/model.onnx", load_external_data=False)
    next(t for t in model.graph.initializer if t.external_data).external_data[0].value = "../x"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside its folder"):
        is_padded(both, weights="onnx")


@pytest.mark.parametrize(
    ("weights", "fetched"),
    [("auto", {"model.safetensors"}), ("onnx", {"model.onnx", "model.onnx_data"})],
)
def test_only_the_weights_that_are_used_are_fetched(both, tmp_path, monkeypatch, weights, fetched):
    names = [str(path.relative_to(both)) for path in both.rglob("*.*")]
    (snapshot := tmp_path / "snapshot").joinpath("onnx").mkdir(parents=True)

    def download(*_, allow_patterns, **__):
        for name in names:
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                shutil.copyfile(both / name, snapshot / name)
        return snapshot

    monkeypatch.setattr(hub, "snapshot_download", download)
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: names)
    assert is_padded("example/both", weights=weights) == (weights == "onnx")
    assert {path.name for path in snapshot.rglob("model*")} == fetched


def refusal(kind, status):
    response = httpx2.Response(status, request=httpx2.Request("GET", "http://127.0.0.1/"))
    return kind("refused", response=response)


def not_cached(cause):
    (error := errors.LocalEntryNotFoundError("no snapshot")).__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (refusal(errors.GatedRepoError, 403), "accept its terms"),
        (refusal(errors.HfHubHTTPError, 403), "accept its terms"),
        (not_cached(refusal(errors.HfHubHTTPError, 403)), "accept its terms"),
        (refusal(errors.HfHubHTTPError, 429), "wait a few minutes"),
        (not_cached(refusal(errors.HfHubHTTPError, 429)), "wait a few minutes"),
        (not_cached(refusal(errors.HfHubHTTPError, 500)), "try again later"),
        (refusal(errors.RepositoryNotFoundError, 404), "check the name"),
        (refusal(errors.RevisionNotFoundError, 404), "names a revision"),
        (OSError(errno.ENOSPC, "No space left on device"), "set HF_HUB_CACHE"),
    ],
)
def test_a_failed_download_says_what_to_do(monkeypatch, error, advice):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(hub, "snapshot_download", fail)
    with pytest.raises(ModelError, match=advice):
        built_model("example/failing")


def test_a_disk_that_fills_says_what_to_do_and_is_left_as_it_was(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("LOGITREE_CACHE", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Or the limit would leave it cut short.
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    ended = servers.logitree("build", llama, "--out", tmp_path / "out", preexec_fn=limit)
    assert ended.returncode == 1
    assert "free some space, or set LOGITREE_CACHE" in ended.stderr.splitlines()[-1]
    assert not list(tmp_path.rglob("*.onnx*"))
