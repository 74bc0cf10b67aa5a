import json
import shutil
import zipfile

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from logitree import Client
from logitree_nodes import ModelError
from logitree_nodes.builds import hub
from logitree_nodes.builds.inspection import inspect
from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.builds.store import built_model
from logitree_nodes.models.checkpoint.gguf import vocabulary
from logitree_nodes.models.checkpoint.gguf.settings import MODEL_TYPES
from tests.support import checkpoints, oracle
from tests.support.engine import Engine
from tests.support.llama_gguf import write_gguf
from tests.support.servers import ROOT
from tests.support.sources import Hub, edited, write_lora

CONVERTED = zipfile.Path(ROOT / "tests/formats/gguf.zip")  # By tests/reference/convert_gguf.py.
PAIR = [1, 30, 40], [50, 60]
CHAT = [{"role": "user", "content": "The capital is"}, {"role": "assistant", "content": "Paris é"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its rows are whole blocks of 32."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    folder = checkpoints.write_llama(tmp_path_factory.mktemp("wide"), **sizes)
    named = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(named | {"tokenizer_class": "LlamaTokenizer", "legacy": False}))
    return folder


def convert(model, path, stored="F32", splitting="default", **options):
    path.parent.mkdir(exist_ok=True)
    weights = load_file(model / "model.safetensors")
    return write_gguf(model, weights, path, stored, splitting, **options)


def logprobs(name):
    return Engine(name).score([PAIR])["logprobs"][0]


@pytest.mark.parametrize("family", sorted({*MODEL_TYPES.values(), "mistral", "mixtral", "olmo3"}))
def test_what_llama_cpp_converted_scores_as_transformers_did(tmp_path, caplog, family):
    (path := tmp_path / "x.gguf").write_bytes((CONVERTED / f"{family}.gguf").read_bytes())
    ids, expected = json.loads((CONVERTED / f"{family}.json").read_text())
    found = Engine(path).score([(ids[:1], ids[1:])])["logprobs"][0]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert "no use for" not in caplog.text


@pytest.mark.parametrize("stored", ["F16", "Q8_0", "Q4_1"])
def test_it_scores_as_its_values_in_float32(model, tmp_path, stored):
    kind, weights = gguf.GGMLQuantizationType[stored], load_file(model / "model.safetensors")
    wide = {
        k: gguf.dequantize(gguf.quantize(v, kind), kind) for k, v in weights.items() if v.ndim > 1
    }
    expected = oracle.score_pair(edited(model, tmp_path / "wide", weights | wide), *PAIR)
    found = logprobs(convert(model, tmp_path / "x.gguf", stored))
    np.testing.assert_allclose(found, expected["logprobs"], atol=1e-4)


def test_its_tokenizer_and_template_are_its_own_whatever_lies_beside_it(model, gpt2, tmp_path):
    path = convert(model, shutil.copytree(gpt2, tmp_path / "both") / "x.gguf")
    rows = [{"messages": CHAT[:1], "continuation": "Paris é"}]
    rows += [{"prompt": "I like basket", "continuation": "ball 🦊", "add_eos": True}]
    with Client(model={"a": model, "b": path}, threads=1) as client:
        assert set(client.divergence(CHAT, against="b").kl) == {0}
    results = []
    for name in model, path:
        with Client(model=name, threads=1) as client:
            results.append(client.score_batch(rows).results)
    assert results[0] == results[1]
    assert inspect(str(path.parent), Recipe()).family == "gpt2"


def test_a_repository_gives_only_the_quantisation_that_is_named(model, tmp_path, monkeypatch):
    whole = convert(model, tmp_path / "repository/tiny-Q8_0.gguf", "Q8_0")
    convert(model, whole.parent / "Q4_1/tiny-Q4_1.gguf", "Q4_1", split_max_tensors=20)
    shutil.copy(whole, whole.with_name("mmproj-Q8_0.gguf"))
    remote = Hub(monkeypatch, tmp_path / "hub", {"example/tiny": whole.parent})
    monkeypatch.setattr(hub, "_HEADER_BYTES", 20_000)
    report = inspect("example/tiny:Q8_0", Recipe())
    assert report == inspect(str(whole), Recipe()) and report.widened == whole.name
    assert not remote.fetched

    expected = logprobs(convert(model, tmp_path / "one/x.gguf", "Q4_1"))
    assert logprobs("example/tiny:q4_1").tolist() == expected.tolist()
    assert remote.fetched == {f"Q4_1/tiny-Q4_1-0000{n}-of-00002.gguf" for n in (1, 2)}
    assert logprobs(whole.parent / max(remote.fetched)).tolist() == expected.tolist()
    assert logprobs(tmp_path / "one").tolist() == expected.tolist()
    for name in "example/tiny", "example/tiny:Q8":
        with pytest.raises(
            ModelError, match=r"QUANT or by its path: it has Q4_1/tiny.*, tiny-Q8_0"
        ):
            built_model(name)


def test_a_file_that_changes_is_built_again(model, tmp_path):
    before = logprobs(convert(model, tmp_path / "x.gguf"))
    assert logprobs(convert(model, tmp_path / "x.gguf", "Q4_1")).tolist() != before.tolist()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda x: b"", "cannot read"),
        (lambda x: b"version https://git-lfs.github.com/spec/v1\n", "cannot read"),
        (lambda x: x[:3000], "download it again"),
        (lambda x: x[:-3000], "download it again"),
        (lambda x: x.replace(b"llama", b"mamba"), "not 'mamba'"),
        (lambda x: x.replace(b"block_count", b"block_xxxxx"), "block_count"),
        (lambda x: x.replace(b"ffn_up", b"ffn_xx"), "blk.0.ffn_xx"),
        (lambda x: x.replace(b"ggml.scores", b"ggml.xxxxxx"), "tokenizer is damaged"),
    ],
)
def test_a_damaged_file_gets_its_cause(model, tmp_path, damage, cause):
    path = convert(model, tmp_path / "x.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=cause):
        built_model(str(path))


def test_a_tokenizer_that_we_do_not_know_is_not_guessed(model, tmp_path):
    with pytest.raises(ModelError, match="pre-tokenizer 'novel'"):
        built_model(str(convert(model, tmp_path / "x.gguf", splitting="novel")))


def test_a_missing_shard_is_named(model, tmp_path):
    convert(model, tmp_path / "x.gguf", split_max_tensors=20)
    (tmp_path / "x-00002-of-00002.gguf").unlink()
    with pytest.raises(ModelError, match="x-00002-of-00002"):
        built_model(str(tmp_path))


def test_other_weights_beside_it_come_first_unless_it_is_named(model, llama, tmp_path):
    write_lora(lora := tmp_path / "lora", llama)
    merged, own = logprobs(lora), logprobs(convert(model, lora / "sub/x.gguf"))
    shutil.copy(lora / "sub/x.gguf", lora)
    assert logprobs(lora).tolist() == merged.tolist() != own.tolist()
    (lora / "x.gguf").unlink()
    named = built_model(str(lora), Recipe(weights="sub/x.gguf"))
    assert named.name == built_model(str(lora / "sub/x.gguf")).name


def sentencepiece(architecture, pieces, prefix):
    """From each piece's score and type. Spaces are as llama.cpp's converter stores them."""
    pieces = {"<unk>": (0, 2), **dict.fromkeys("▁ab\n", (-9, 1)), "▁a": (-1, 1)} | pieces
    own = {"model": "llama", "tokens": list(pieces), "add_space_prefix": prefix}
    own["scores"], own["token_type"] = zip(*pieces.values(), strict=True)
    keys = {f"tokenizer.ggml.{name}": x for name, x in own.items()}
    return keys | {"general.architecture": architecture}


def test_gemmas_runs_of_spaces_are_whole():
    runs = {" " * n: (-1000, 4) for n in (2, 3, 4)}
    tokenizer = vocabulary.tokenizer(sentencepiece("gemma3", runs, prefix=False))
    assert tokenizer.encode("b\n    a a").tokens == ["b", "\n", "▁▁▁▁", "a", "▁a"]


def test_phi3s_markers_take_the_white_space_after_them_and_end_a_turn():
    keys = sentencepiece("phi3", dict.fromkeys(["<|user|>", "<|end|>"], (0, 3)), prefix=True)
    found = vocabulary.tokenizer(keys).encode("<|user|>\na<|end|>").tokens
    assert [x.strip() for x in found] == ["<|user|>", "▁a", "<|end|>"]
    assert vocabulary.special_ids(keys) == {"eos_token_id": [7]}
