"""LoRAs against merges in numpy. `tests/reference/test_sources.py` has those that PEFT writes."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from logitree_nodes import ModelError
from logitree_nodes.builds.recipe import Recipe
from logitree_nodes.builds.source import checkpoint_in
from logitree_nodes.builds.store import built_model
from logitree_nodes.models.checkpoint import Weights
from logitree_nodes.runtime.card import Card
from tests.support import checkpoints, commands, exports, oracle, tokenizers
from tests.support.engine import Engine
from tests.support.sources import QUERY, UP, Hub, edited, quantised, wrap, write_lora

PAIR = ([1, 30, 40], [50, 60])
EMBEDDING = "model.embed_tokens"


def merge(base, folder, tensors, scales=(3, 3), **settings):
    weights = {k: v.astype("f") for k, v in load_file(base / "model.safetensors").items()}
    for module, scale in zip((QUERY, UP), scales, strict=True):
        product = tensors[f"{module}.lora_B.weight"] @ tensors[f"{module}.lora_A.weight"]
        weights[f"{module}.weight"] += scale * product
    weights |= {name: tensor for name, tensor in tensors.items() if "lora" not in name}
    return edited(base, folder, weights, **settings)


def assert_scores(model, merged, pair=PAIR):
    expected = oracle.score_pair(merged, *pair)["logprobs"]
    np.testing.assert_allclose(Engine(model).score([pair])["logprobs"][0], expected, atol=1e-4)


def fingerprint(model, **recipe):
    return Card.read(built_model(str(model), Recipe(**recipe))).fingerprint


@pytest.fixture
def lora(tmp_path):
    return tmp_path / "lora"


@pytest.mark.parametrize(
    ("settings", "scales"),
    [
        ({}, (3, 3)),
        ({"use_rslora": True}, (6, 6)),
        ({"r": 9, "rank_pattern": {".*_proj": 4}, "alpha_pattern": {"2.mlp.up_proj": 2}}, (3, 0.5)),
    ],
)
def test_it_scores_as_the_merged_model(llama, lora, tmp_path, settings, scales):
    tensors = write_lora(lora, llama, **settings)
    assert_scores(lora, merge(llama, tmp_path / "merged", tensors, scales))


def test_a_bias_for_a_layer_that_has_none(llama, lora, tmp_path):
    bias = np.linspace(-1, 1, 48, dtype="f")
    tensors = write_lora(lora, llama, edit=lambda x: x.update({f"{QUERY}.lora_B.bias": bias}))
    assert_scores(lora, merge(llama, tmp_path / "merged", tensors | {f"{QUERY}.bias": 3 * bias}))


def test_a_tied_base_that_stores_only_its_head(llama, lora, tmp_path):
    weights = load_file(llama / "model.safetensors")
    weights[f"{EMBEDDING}.weight"] = weights["lm_head.weight"]
    both = edited(llama, tmp_path / "both", weights, tie_word_embeddings=True)
    del weights[f"{EMBEDDING}.weight"]
    assert_scores(head := edited(both, tmp_path / "head", weights), both)
    assert_scores(lora, merge(both, tmp_path / "merged", write_lora(lora, head)))
    with pytest.raises(ModelError, match=f"no tensor {EMBEDDING}"):
        built_model(str(edited(head, tmp_path / "untied", weights, tie_word_embeddings=False)))


def test_a_narrow_base_does_not_round_the_sum(llama, lora, tmp_path):
    weights = load_file(llama / "model.safetensors")
    narrow = edited(
        llama, tmp_path / "x", {k: v.astype(ml_dtypes.bfloat16) for k, v in weights.items()}
    )
    assert_scores(lora, merge(narrow, tmp_path / "merged", write_lora(lora, narrow)))


def test_a_wrapped_base_in_fp8(llama, lora, tmp_path):
    narrow, wide = quantised(llama, tmp_path, {"quant_method": "fp8"})
    merged = merge(wide, tmp_path / "merged", write_lora(lora, None))

    def as_wrapped(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.")] = tensors.pop(name)
        tensors["model.vision_tower.q_proj.lora_A.weight"] = np.ones((4, 4), "f")

    write_lora(lora, wrap(narrow, tmp_path / "wrapped", "language_model.model."), edit=as_wrapped)
    assert_scores(lora, merged)


def test_added_tokens_come_with_the_loras_tokenizer(llama, lora, tmp_path):
    rows = np.random.default_rng(0).normal(0, 0.3, (2, 410, 48)).astype("f")
    ends = {f"{EMBEDDING}.weight": rows[0], "lm_head.weight": rows[1]}
    tensors = write_lora(lora, llama, edit=lambda tensors: tensors.update(ends))
    (tokenizer := tokenizers.sentencepiece()).add_special_tokens(["<end>"])
    tokenizer.save(str(lora / "tokenizer.json"))
    (lora / "tokenizer_config.json").write_text('{"eos_token": "<end>", "chat_template": "own"}')
    assert_scores(lora, merge(llama, tmp_path / "x", tensors, vocab_size=410), ([1, 405], [409]))
    card = Card.read(built_model(str(lora)))
    assert (card.vocabulary, card.eos_id) == (410, tokenizer.token_to_id("<end>"))
    assert card.chat_template == "own"


def test_a_chat_template_may_come_alone(llama, lora):
    write_lora(lora, llama)
    (lora / "chat_template.jinja").write_text("own")
    assert Card.read(built_model(str(lora))).chat_template == "own"


@pytest.mark.parametrize(
    ("family", "names", "settings"),
    [
        ("mixtral", ["model.layers.0.block_sparse_moe.gate"], {}),
        (
            "gemma4_text",
            [EMBEDDING, f"{EMBEDDING}_per_layer", "lm_head"],
            {"vocab_size": 410, "vocab_size_per_layer_input": 410},
        ),
    ],
)
def test_saved_modules_that_only_one_family_has(lora, tmp_path, family, names, settings):
    """The oracle lacks these families, so the same weights go through a whole checkpoint."""
    base = checkpoints.write(family, tmp_path / "base")
    weights, rows = load_file(base / "model.safetensors"), settings.get("vocab_size", 4)
    own = {f"{x}.weight": np.resize(weights[f"{x}.weight"][::-1], (rows, 48)) for x in names}

    def save(tensors):
        tensors.clear()
        tensors.update({name.replace("block_sparse_moe", "mlp"): x for name, x in own.items()})

    write_lora(lora, base, edit=save)
    whole = edited(base, tmp_path / "whole", weights | own, **settings)
    ours, expected, before = (Engine(x).score([PAIR])["sum"] for x in (lora, whole, base))
    assert ours == expected != before


def test_a_change_to_a_tied_head_leaves_the_embedding(lora, tmp_path, caplog):
    tied = {"edit": lambda weights: weights.pop("lm_head.weight"), "tie_word_embeddings": True}
    base = checkpoints.write_llama(tmp_path / "base", **tied)
    a, b = np.full((4, 48), 0.1, "f"), np.random.default_rng(0).normal(size=(400, 4)).astype("f")
    own = {"lm_head.lora_A.weight": a, "lm_head.lora_B.weight": b}
    tensors = write_lora(lora, base, edit=lambda tensors: tensors.update(own))
    head = load_file(base / "model.safetensors")[f"{EMBEDDING}.weight"] + 3 * b @ a
    tensors["lm_head.weight"] = head
    assert_scores(lora, merge(base, tmp_path / "merged", tensors, tie_word_embeddings=False))
    assert "served untied" in caplog.text


def test_parts_of_a_changed_table(llama, lora):
    random = np.random.default_rng(0)
    a, b, lengths, rows = (
        random.normal(size=x).astype("f") for x in [(4, 400), (48, 4), 48, (2, 48)]
    )
    own = {"lora_embedding_A": a, "lora_embedding_B": b, "lora_magnitude_vector": lengths}
    own["token_adapter.trainable_tokens_delta"] = rows
    own = {f"{EMBEDDING}.{name}": tensor for name, tensor in own.items()}
    write_lora(lora, llama, edit=lambda x: x.update(own), trainable_token_indices=[9, 3])
    expected = load_file(llama / "model.safetensors")[f"{EMBEDDING}.weight"] + 3 * (b @ a).T
    expected *= lengths / np.linalg.norm(expected, axis=0)
    expected[[9, 3]] = rows
    weights = Weights(checkpoint_in(lora, Recipe(base=str(llama))))
    for part in (), (9,), (np.s_[2:12], np.s_[5:20]), (np.s_[:], 7):
        found = weights.get(f"{EMBEDDING}.weight", 400, 48, part=part).load()
        np.testing.assert_allclose(found, expected[part], atol=1e-6)


def test_the_fingerprint_and_the_build_follow_both(llama, lora, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    tensors = write_lora(lora, base)
    seen = [fingerprint(base), fingerprint(lora)]
    assert fingerprint(shutil.copytree(lora, tmp_path / "moved"), base=str(llama)) == seen[1]
    checkpoints.write_llama(base, edit=lambda weights: weights["lm_head.weight"][50].fill(0))
    assert_scores(lora, merge(base, tmp_path / "merged", tensors))
    seen.append(fingerprint(lora))
    write_lora(lora, base, lora_alpha=1)
    seen.append(fingerprint(lora))
    write_lora(lora, base, lora_alpha=1, edit=lambda x: x[f"{UP}.lora_A.weight"].fill(1))
    assert len({*seen, fingerprint(lora)}) == 5


@pytest.mark.parametrize("remote", ["lora", "base", "lora and base"])
def test_either_may_be_an_id_which_is_fetched_once(llama, lora, tmp_path, monkeypatch, remote):
    base = shutil.copytree(llama, tmp_path / "base")
    tensors = write_lora(lora, "example/base", revision="v2")
    name = f"example/{tmp_path.name}"
    hub = Hub(monkeypatch, tmp_path / "hub", {name: lora, "example/base@v2": base})
    model, recipe = name if "lora" in remote else lora, {} if "base" in remote else {"base": base}
    first = fingerprint(model, **recipe)
    assert first == fingerprint(lora, base=llama)
    hub.repositories.clear()
    assert fingerprint(model, **recipe) == first
    if not recipe:
        assert_scores(model, merge(llama, tmp_path / "merged", tensors))
    else:
        hub.repositories[name] = lora
        checkpoints.write_llama(base, rope_theta=50.0)
        assert fingerprint(model, **recipe) != first


def test_a_lora_from_the_hub_picks_no_folder_here(llama, lora, tmp_path, monkeypatch):
    write_lora(lora, llama)
    hub = Hub(monkeypatch, tmp_path / "hub", {"example/of-a-folder": lora})
    with pytest.raises(ModelError, match="pass its model as --base"):
        built_model("example/of-a-folder")
    assert hub.fetched == {"adapter_config.json"}


def test_the_commands_take_a_base(llama, lora, tmp_path, capsys):
    merged = merge(llama, tmp_path / "merged", write_lora(lora, "/where/it/was/trained"))
    row = {"prompt_ids": PAIR[0], "continuation_ids": PAIR[1]}
    status, said = commands.run("score", "--model", lora, rows=[row])
    assert status == 1 and "/where/it/was/trained: pass its model as --base" in said
    assert commands.run("score", "--model", lora, "--base", llama, rows=[row])[0] == 0
    expected = oracle.score_pair(merged, *PAIR)["sum"]
    assert json.loads(capsys.readouterr().out)["sum"] == pytest.approx(expected, abs=1e-4)


def test_a_folder_with_weights_of_its_own_is_merged_only_if_asked(llama, lora, tmp_path, caplog):
    tensors = write_lora(shutil.copytree(llama, lora), llama)
    assert fingerprint(lora) == fingerprint(llama) != fingerprint(lora, base=lora)
    assert "to merge its LoRA, pass --base" in caplog.text
    (lora / "model.safetensors").unlink()
    assert_scores(lora, merge(llama, tmp_path / "merged", tensors))


def adding(name, *shape):
    return {"edit": lambda tensors: tensors.update({name: np.ones(shape, "f")})}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, "not IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"base_model_name_or_path": None}, "pass --base"),
        ({"alpha_pattern": {"(": 1}}, "the pattern"),
        ({"r": 8}, r"A for .* has shape \(4, 48\), but .* \(8, 48\)"),
        ({"use_dora": True}, "no magnitude"),
        ({"edit": dict.clear}, "holds no tensors"),
        ({"edit": lambda tensors: tensors.pop(f"{UP}.lora_B.weight")}, "no B for .*up_proj"),
        (adding("model.layers.3.mlp.up_proj.lora_A.weight", 4, 48), "layers.3.* its base lacks"),
        (adding(f"{UP}.lora_E", 4, 1), "lora_E, which its base lacks"),
        (adding("model.norm.lora_B.bias", 48), "cannot give this layer a lora_bias: model.norm"),
        (adding(f"{EMBEDDING}.weight", 410, 48), "but no lm_head.weight"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(llama, lora, settings, cause):
    write_lora(lora, llama, **settings)
    with pytest.raises(ModelError, match=cause):
        built_model(str(lora))


def test_files_and_flags_that_do_not_fit(llama, gpt2, lora, tmp_path):
    write_lora(lora, llama)
    for model, recipe, cause in [
        (llama, {"base": llama}, "no LoRA: omit --base"),
        (lora, {"base": tmp_path / "missing"}, "--base must be a folder"),
        (lora, {"base": lora}, "a LoRA itself"),
        (lora, {"base": gpt2}, "its base lacks"),
        (lora, {"base": exports.write(gpt2, tmp_path / "export")}, "only as an ONNX export"),
        (lora, {"weights": "onnx"}, "leave out --weights"),
    ]:
        with pytest.raises(ModelError, match=cause):
            fingerprint(model, **recipe)
    (lora / "adapter_model.safetensors").rename(lora / "adapter_model.bin")
    with pytest.raises(ModelError, match=r"pickled adapter_model\.bin"):
        fingerprint(lora)
