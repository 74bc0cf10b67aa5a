"""Wrappers, FP8 and LoRAs, as transformers and PEFT write and read them."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import sources, tokenizers
from tests.support.engine import Engine, random_pairs
from tests.support.reference import reference_logprobs, scored

pytestmark = pytest.mark.reference

LAYERS = {"hidden_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
LAYERS |= {"intermediate_size": 64}
TEXT = LAYERS | {"vocab_size": 400, "num_key_value_heads": 2, "max_position_embeddings": 128}
EARS = {"d_model": 48, "encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 64}
QWEN = {"vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}}
RECURRENT = {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
RECURRENT |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_hidden_layers": 2}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
GEMMA = {"head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 4}
OWN_TEXT = {
    "gemma3": {"head_dim": 8},
    "gemma4": GEMMA | {"vocab_size_per_layer_input": 400},
    "qwen3_5": RECURRENT,
    "qwen3_5_moe": RECURRENT | EXPERTS,
}
WRAPPERS = {
    "gemma3": {"vision_config": LAYERS},
    "gemma4": {"vision_config": LAYERS},
    "qwen3_5": QWEN,
    "qwen3_5_moe": QWEN,
    "idefics3": {"vision_config": LAYERS, "pad_token_id": 0},
    "internvl": {"vision_config": LAYERS},
    "llava": {"vision_config": LAYERS},
    "llava_next": {"vision_config": LAYERS},
    "llava_onevision": {"vision_config": LAYERS},
    "mistral3": {"vision_config": LAYERS},
    "qwen2_audio": {"audio_config": EARS},
    "smolvlm": {"vision_config": LAYERS, "pad_token_id": 0},
    "voxtral": {"audio_config": LAYERS},
}


def shaken(model, spread=0.2):
    import torch

    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += spread * torch.randn_like(parameter)
    return model.eval()


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizers.byte_level().save(str(folder / "tokenizer.json"))
    return folder


def wrapper(transformers, kind):
    text = TEXT | OWN_TEXT.get(kind, {})
    config = transformers.AutoConfig.for_model(kind, text_config=text, **WRAPPERS[kind])
    name = type(config).__name__.replace("Config", "ForConditionalGeneration")
    return shaken(getattr(transformers, name)._from_config(config, experts_implementation="eager"))


def assert_agrees(model, folder, pairs=None):
    pairs = pairs or random_pairs(np.random.default_rng(0), 4, longest=40)
    expected = np.concatenate([reference_logprobs(model.double(), *pair)[0] for pair in pairs])
    error = np.abs(scored(Engine(folder), pairs) - expected).max()
    print(f"largest error {error:.1e}")
    assert error < 1e-4


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_on_text(transformers, tmp_path, caplog, kind):
    model = wrapper(transformers, kind)
    for older in (True, False):
        assert_agrees(model, saved(model, tmp_path / str(older), save_original_format=older))
    assert "no use for" not in caplog.text


def tiny(transformers, folder, kind="llama", **settings):
    config = transformers.AutoConfig.for_model(kind, **TEXT | settings)
    saved(shaken(transformers.AutoModelForCausalLM.from_config(config)), folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("block", [(16, 8), None])
def test_fp8_as_transformers_widens_it(transformers, tmp_path, block):
    tiny(transformers, tmp_path / "base", intermediate_size=64, head_dim=16)
    config = {"quant_method": "fp8", "weight_block_size": block, "activation_scheme": "static"}
    folder, _ = sources.quantised(tmp_path / "base", tmp_path, config, block)
    assert_agrees(
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), folder
    )


def trained(model, folder, spread=0.1, **settings):
    import peft

    config = peft.LoraConfig(**{"target_modules": "all-linear", "lora_alpha": 12} | settings)
    (adapted := shaken(peft.get_peft_model(model, config), spread)).save_pretrained(folder)
    return adapted


TIED, ENDS = {"tie_word_embeddings": True}, ["embed_tokens", "lm_head"]
PATTERNS = {"rank_pattern": {"q_proj": 2, r"1\.mlp\..*": 5}, "alpha_pattern": {"0.mlp.up_proj": 3}}
LORAS = [  # The base's settings, the LoRA's, and whether tokens are added.
    ({}, PATTERNS | {"use_rslora": True, "modules_to_save": ["norm"]}, False),
    ({}, {"target_modules": [*ENDS, "v_proj"], "use_dora": True}, False),
    ({}, {"target_modules": ENDS}, True),
    ({}, {"trainable_token_indices": {"embed_tokens": [403, 7], "lm_head": [402]}}, True),
    ({"kind": "gpt2"}, {"fan_in_fan_out": True, "lora_bias": True, "bias": "all"}, False),
    ({"kind": "gpt2"}, {"use_dora": True, "modules_to_save": ["wte"]}, False),
    (
        {"kind": "gpt_neox", "rotary_pct": 0.5},
        {"modules_to_save": ["embed_in", "embed_out", "lm_head"]},
        True,
    ),
    (TIED, {}, True),
    (TIED, {"modules_to_save": ["embed_tokens"]}, False),
    (TIED, {"modules_to_save": ["embed_tokens"]}, True),
    (TIED, {"modules_to_save": ["lm_head"]}, True),
    (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, False),
    (TIED, {"trainable_token_indices": [30, 7]}, False),
    (TIED, {"trainable_token_indices": [403, 402]}, True),
]
WITH_ADDED = [([1, 403, 30, 402, 7], [402, 7, 403, 30, 5])]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("base", "settings", "grows"), LORAS)
def test_a_lora_as_peft_merges_it(transformers, tmp_path, base, settings, grows):
    model = tiny(transformers, tmp_path / "base", **base)
    if grows:
        model.resize_token_embeddings(404, mean_resizing=False)
    merged = trained(model, tmp_path / "lora", **settings).merge_and_unload()
    assert_agrees(merged, tmp_path / "lora", WITH_ADDED if grows else [([1, 30, 7], [7, 30, 5])])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("stores_head", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": [30, 7]},
    ],
)
def test_tied_ends_as_peft_runs_them(transformers, tmp_path, settings, stores_head):
    """Its merge would add a change to both ends, and a tied change twice."""
    model = tiny(transformers, tmp_path / "base", **TIED)
    if stores_head:
        weights = load_file(path := tmp_path / "base/model.safetensors")
        save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, path)
    adapted = trained(model, tmp_path / "lora", **settings)
    assert_agrees(adapted, tmp_path / "lora", [([1, 30, 7], [7, 30, 5])])


def test_a_lora_of_a_wrapper(transformers, tmp_path):
    model = wrapper(transformers, "mistral3")
    model = type(model).from_pretrained(saved(model, tmp_path / "base"))
    patterns = {"alpha_pattern": {"language_model.layers.1.mlp.up_proj": 40}}
    adapted = trained(model, tmp_path / "lora", **patterns)
    assert_agrees(adapted.merge_and_unload(), tmp_path / "lora")


def test_a_lora_of_smollm2(transformers, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(
        "The capital of France is Paris, and the river that runs through it is the Seine."
    )
    plain = reference_logprobs(model, ids[:2], ids[2:])[0]
    merged = trained(model, tmp_path, 0.01, use_rslora=True, **PATTERNS).merge_and_unload()
    assert np.abs(reference_logprobs(merged, ids[:2], ids[2:])[0] - plain).max() > 0.1
    assert_agrees(merged, tmp_path, [(ids[:2], ids[2:])])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "settings", "targets"),
    [
        ("llama", TIED, ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj", "lm_head"]),
        ("phi3", {"pad_token_id": 0}, "all-linear"),
        ("gptj", {"rotary_dim": 4}, "all-linear"),
        ("qwen3_5_text", RECURRENT, "all-linear"),
    ],
)
def test_a_lora_bias_for_layers_that_have_none(transformers, tmp_path, kind, settings, targets):
    """PEFT cannot merge these, so the reference is its adapted model."""
    base = tiny(transformers, tmp_path / "base", kind, **settings)
    adapted = trained(base, tmp_path / "lora", target_modules=targets, lora_bias=True)
    assert_agrees(adapted, tmp_path / "lora")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "opt", "gpt_neox"])
def test_a_tied_model_that_stores_only_its_head(transformers, tmp_path, kind):
    model = tiny(transformers, tmp_path, kind, **TIED, hidden_size=64)
    weights = load_file(path := tmp_path / "model.safetensors")
    [embedding] = (x for x in weights if re.search(r"(embed_tokens|wte|embed_in)\.", x))
    weights["embed_out.weight" if kind == "gpt_neox" else "lm_head.weight"] = weights.pop(embedding)
    save_file(weights, path)
    assert_agrees(model, tmp_path)
