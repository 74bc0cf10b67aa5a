import json
from unittest.mock import ANY

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from logitree_nodes import ModelError
from logitree_nodes.builds.store import built_model
from logitree_nodes.runtime.card import Card
from tests.support import checkpoints, oracle, tokenizers
from tests.support.engine import Engine

PAIR = ([1, 30, 40], [50, 60])


def test_sharded_bfloat16_weights(tmp_path):
    def round_off(weights):
        weights.update({k: v.astype(ml_dtypes.bfloat16).astype("f") for k, v in weights.items()})

    folder = checkpoints.write_llama(tmp_path, edit=round_off)
    expected = oracle.score_pair(folder, *PAIR)["logprobs"]
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shards = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(weights)}
    for shard in set(shards.values()):
        part = {k: v.astype(ml_dtypes.bfloat16) for k, v in weights.items() if shards[k] == shard}
        save_file(part, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    np.testing.assert_allclose(Engine(folder).score([PAIR])["logprobs"][0], expected, atol=1e-4)


def test_the_card_has_the_models_facts(llama, tmp_path):
    assert Card.read(built_model(str(llama))) == Card(
        name=llama.name,
        fingerprint=ANY,
        word_starts=ANY,
        vocabulary=400,
        context=320,
        head_size=8,
        hidden_size=48,
        for_kernels=True,
        banned_ids=(0, 1, 2),
        bos_id=1,
        eos_id=2,
        end_ids=(2,),
        rotary=True,
        chat_template=checkpoints.TEMPLATE,
        special_tokens={"bos_token": "<s>", "eos_token": "</s>"},
    )
    folder = checkpoints.write_gpt2(tmp_path)
    named = {"bos_token": None, "eos_token": {"content": "!"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    assert Card.read(built_model(str(folder))) == Card(
        name=folder.name,
        fingerprint=ANY,
        word_starts=ANY,
        vocabulary=400,
        context=320,
        head_size=12,
        hidden_size=36,
        for_kernels=True,
        special_tokens={"eos_token": "!", "unk_token": "<|endoftext|>"},
        eos_id=0,
        end_ids=(tokenizers.byte_level().token_to_id("<|endoftext|>"),),
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "mamba"}, "not 'mamba'"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": "on"}, "RoPE"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"type": "yarn", "short_mscale": 2}}, "short_mscale"),
        ({"model_type": "mistral", "layer_types": []}, "layer_types"),
        ({"model_type": "olmoe", "clip_qkv": 8.0}, "clip_qkv"),
        ({"model_type": "opt", "_remove_final_layer_norm": True}, "_remove_final_layer_norm"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        ({"model_type": "gemma2", "layer_types": ["chunked_attention"] * 3}, "layer_types"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "predicts no text"),
        ({"is_causal": False}, "is_causal"),
        ({"head_dim": 16}, "config.json implies"),
        ({"mlp_bias": True}, "no tensor model.layers.0.mlp.gate_proj.bias"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, settings, cause):
    with pytest.raises(ModelError, match=cause):
        built_model(str(checkpoints.write_llama(tmp_path, **settings)))


def test_a_shorter_context(llama):
    outputs = Engine(llama, context=4).score([PAIR, (PAIR[0], [50, 60, 70])])
    assert outputs["over_ctx"].tolist() == [[False], [True]]
    assert outputs["sum"][0, 0] == pytest.approx(oracle.score_pair(llama, *PAIR)["sum"], abs=1e-4)
    with pytest.raises(ModelError, match="from 1 to this model's 320"):
        Engine(llama, context=321)


def test_heads_that_do_not_divide_the_width(tmp_path):
    with pytest.raises(ModelError, match="5 heads"):
        built_model(str(checkpoints.write_gpt2(tmp_path, n_head=5)))


def test_a_weight_past_float16(tmp_path):
    folder = checkpoints.write_llama(tmp_path, edit=lambda w: w["lm_head.weight"][0].fill(1e6))
    with pytest.raises(ModelError, match=r"lm_head\.weight does not fit float16"):
        Engine(folder, precision="float16")


def test_tensors_that_the_config_has_no_use_for_get_a_warning(tmp_path, caplog):
    extra = {"model.layers.0.self_attn.q_proj.bias": np.ones(48, "f")}
    built_model(str(checkpoints.write_llama(tmp_path, edit=lambda w: w.update(extra))))
    assert "no use for 1 tensors, such as model.layers.0.self_attn.q_proj.bias" in caplog.text


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_or_missing_file_is_named(tmp_path, name):
    path = checkpoints.write_llama(tmp_path) / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ModelError, match=name):
        built_model(str(tmp_path))
    path.unlink()
    with pytest.raises(ModelError, match=f"has no {name}"):
        built_model(str(tmp_path))
