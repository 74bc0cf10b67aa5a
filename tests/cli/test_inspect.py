"""`logitree inspect`, against what builds then take."""

import json
import shutil
from unittest.mock import Mock

import onnx_ir as ir
import pytest
from safetensors.numpy import load_file, save_file

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.loading import load_backend
from logitree_nodes.builds import hub
from logitree_nodes.builds.inspection import BUILDS, inspect
from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.builds.store import built_model
from logitree_nodes.runtime.card import Card
from tests.support import checkpoints, commands, exports
from tests.support.sources import Hub, edited, wrap, write_lora


def said(capsys, *arguments):
    status, errors = commands.run("inspect", *arguments)
    assert status == 0, errors
    return {line[:18].strip(): line[18:] for line in capsys.readouterr().out.splitlines()}


def weight_bytes(build):
    graphs = [ir.load(path).graph for path in build.glob("*.onnx")]
    return sum(x.const_value.nbytes for graph in graphs for x in graph.initializers.values())


def cache_bytes(build):
    backend = load_backend(build, card := Card.read(build), Device())
    return backend.slot_bytes, backend.state_bytes, card.context * backend.slot_bytes


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_the_figures_are_those_of_builds(tmp_path, family):
    model = str(checkpoints.write(family, tmp_path))
    report = inspect(model, Recipe())
    for name in BUILDS if family in ("llama", "qwen3_5_text") else ["int16"]:
        build, sizes = built_model(model, BUILDS[name]), report.builds[name]
        assert sizes == (weight_bytes(build), *cache_bytes(build))
        assert report.context == Card.read(build).context


def test_a_lora_of_a_sharded_wrapper_on_the_hub(llama, tmp_path, monkeypatch, capsys):
    halved = {k: v.astype("float16") for k, v in load_file(llama / "model.safetensors").items()}
    base = wrap(edited(llama, tmp_path / "halved", halved), tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    (base / "model.safetensors").unlink()
    shards = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({k: v for k, v in weights.items() if shards[k] == shard}, base / shard)
    (base / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    write_lora(lora := tmp_path / "lora", "example/whole")
    remote = Hub(monkeypatch, tmp_path / "hub", {"example/tuned": lora, "example/whole": base})

    facts, sizes = said(capsys, "example/tuned"), inspect("example/tuned", Recipe()).builds
    assert not [name for name in remote.fetched if name.endswith(".safetensors")]
    assert (facts["supported"], facts["family"]) == ("yes", "llama, the text model of llava")
    assert (facts["LoRA of"], facts["context"]) == ("example/whole", "320 tokens")
    assert (
        facts["float32"]
        == "0.3 MB of weights, 576 bytes of cache for a token, 0.2 MB for a context"
    )
    assert sizes["float32"].weights == weight_bytes(built_model("example/tuned"))
    assert said(capsys, lora, "--base", llama)["family"] == "llama"


def test_settings_in_the_cache_are_no_model_when_offline(llama, tmp_path, monkeypatch, capsys):
    Hub(monkeypatch, tmp_path, {"example/seen": llama})
    said(capsys, "example/seen")
    monkeypatch.setattr(hub, "list_repo_files", Mock(side_effect=OSError))
    assert "cannot be fetched" in commands.run("inspect", "example/seen")[1]


def test_an_export(gpt2, tmp_path, monkeypatch, capsys):
    folder = exports.write(gpt2, tmp_path / "export", "onnx/model.onnx", external=True)
    remote = Hub(monkeypatch, tmp_path / "hub", {"example/exported": folder})
    size = sum(path.stat().st_size for path in folder.glob("onnx/*"))
    for model in str(folder), "example/exported":
        facts = said(capsys, model)
        assert (facts["export"], facts["context"]) == ("onnx/model.onnx", "320 tokens")
        assert ("if its graph" in facts["supported"]) == (model == "example/exported")
        assert inspect(model, Recipe()).builds["size"].weights == size
    assert not [name for name in remote.fetched if "onnx" in name]


@pytest.mark.parametrize(
    ("settings", "weights", "cause"),
    [
        ({}, "pytorch_model.bin", "pickled weights such as pytorch_model.bin: convert them"),
        ({"model_type": "mamba"}, "model.safetensors", "not 'mamba': export"),
        ({"quantization_config": {"quant_method": "hqq"}}, "model.safetensors", "with hqq"),
        ({"mlp_bias": True}, "model.safetensors", "no tensor model.layers.0.mlp.gate_proj.bias"),
    ],
)
def test_what_is_not_supported_gets_its_cause(tmp_path, monkeypatch, settings, weights, cause):
    folder = checkpoints.write_llama(tmp_path / "model", **settings)
    shutil.move(folder / "model.safetensors", folder / weights)
    remote = Hub(monkeypatch, tmp_path / "hub", {"example/unsupported": folder})
    for model in folder, "example/unsupported":
        status, errors = commands.run("inspect", model)
        assert status == 1 and cause in errors
    assert weights not in remote.fetched
