import json
import shutil

import numpy as np
import onnx
import pytest

from logitree_nodes import ModelError
from logitree_nodes.builds import build, hub
from logitree_nodes.builds.identity import identify
from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.builds.store import built_model
from logitree_nodes.runtime import digests
from logitree_nodes.runtime.card import Card
from tests.support import exports

SETTINGS = """config.json tokenizer.json tokenizer_config.json special_tokens_map.json vocab.json
added_tokens.json merges.txt chat_template.jinja generation_config.json"""


def fingerprint(model, **recipe):
    return Card.read(built_model(str(model), Recipe(**recipe))).fingerprint


@pytest.fixture
def copy(gpt2, tmp_path):
    return shutil.copytree(gpt2, tmp_path / "copy")


def test_it_follows_the_precision_and_not_the_place_or_the_device(gpt2, copy, monkeypatch):
    (copy / "pytorch_model.bin").write_text("unread")
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: gpt2)
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: ["model.safetensors"])
    same = {fingerprint(gpt2), fingerprint(copy, for_gpu=True), fingerprint("example/the-same")}
    assert len(same) == 1 and fingerprint(gpt2, precision="int16") not in same


def test_each_source_file_counts_and_is_watched(copy):
    seen = [identify(copy, ["model.safetensors"], "float32")]
    for name in *SETTINGS.split(), "model.safetensors":
        assert seen[-1].holds(copy)
        with (copy / name).open("a") as file:
            file.write(" ")
        assert not seen[-1].holds(copy)
        seen.append(identify(copy, ["model.safetensors"], "float32"))
    assert len({identity.fingerprint for identity in seen}) == len(seen)


def test_a_folder_that_is_touched_or_added_to_keeps_its_build(copy):
    made = (built_model(str(copy)) / "card.json").stat().st_ctime_ns
    (copy / "model.safetensors").touch()
    (copy / "results.xlsx").touch()
    assert (built_model(str(copy)) / "card.json").stat().st_ctime_ns == made


def test_an_exports_data_counts_in_any_folder(gpt2, tmp_path):
    (path := exports.write(gpt2, tmp_path) / "model.onnx").with_name("deep").mkdir()
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="deep/weights.txt")
    first, data = fingerprint(tmp_path), tmp_path / "deep/weights.txt"
    data.write_bytes(data.read_bytes()[::-1])
    assert fingerprint(tmp_path) != first


def test_a_folder_that_changes_during_its_build_is_refused(copy, monkeypatch):
    def while_saving(*arguments, whole=build.build):
        whole(*arguments)
        (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": 3}))

    monkeypatch.setattr(build, "build", while_saving)
    with pytest.raises(ModelError, match="changed while it was built"):
        built_model(str(copy))


def test_a_digest_sees_a_bit_and_data_that_has_moved(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_PIECE_BYTES", 2 << 20)
    sound = np.random.default_rng(0).integers(0, 1 << 64, (3 << 17) + 5, np.uint64)
    harmed = []
    for places in [0], [-1], [1 << 18], [0, 1], [0, 512]:
        harmed.append(words := sound.copy())
        words[places] ^= np.uint64(1 << 63)  # Two of these cancel in a sum.
    for size in 1, 512, 1 << 17:  # Two words, two pages and two blocks change places.
        harmed.append(np.concatenate([sound[size : 2 * size], sound[:size], sound[2 * size :]]))
    for at, words in enumerate([sound, sound, *harmed]):
        words.tofile(tmp_path / str(at))
    digests.record(tmp_path)
    found = [entry.digest for entry in digests.read(tmp_path).values()]
    assert found[0] == found[1] and len(set(found)) == 1 + len(harmed)
