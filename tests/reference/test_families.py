"""Small random checkpoints of every family, with unusual settings, against transformers."""

import json

import numpy as np
import pytest

from tests.support import checkpoints, tokenizers
from tests.support.engine import Engine, random_pairs, random_spans
from tests.support.reference import reference_logprobs, scored

pytestmark = pytest.mark.reference

SIZES = {"vocab_size": 400, "hidden_size": 48, "num_attention_heads": 4, "num_hidden_layers": 3}
SIZES |= {"intermediate_size": 70, "bos_token_id": 1, "eos_token_id": 2}
SHORT = {"factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SHORT
YARN = {"rope_type": "yarn"} | SHORT
TUNED = {"beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 1.3, "truncate": False}
GQA = {"num_key_value_heads": 2}
WINDOWS = GQA | {"use_sliding_window": True, "sliding_window": 37}
MIXED = ["sliding_attention", "full_attention", "sliding_attention"]

CASES = [
    ("gpt2", {"n_inner": 50, "activation_function": "gelu", "tie_word_embeddings": False}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
    ("gpt2", {"scale_attn_weights": False, "num_hidden_layers": 1}),
    ("gptj", {"rotary_dim": 4, "n_inner": 50}),
    ("gptj", {"rotary_dim": 12, "tie_word_embeddings": True, "activation_function": "silu"}),
    ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 300, "hidden_act": "gelu_fast"}),
    ("gpt_neox", {"rotary_pct": 1.0, "use_parallel_residual": False, "attention_bias": False}),
    ("gpt_neox", {"rotary_pct": 0.5, "rope_parameters": YARN, "tie_word_embeddings": True}),
    ("llama", {"num_key_value_heads": 1, "head_dim": 20, "tie_word_embeddings": True}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}}),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0}}),
    ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
    ("mistral", GQA | {"sliding_window": 33, "head_dim": 16}),
    ("mistral", GQA | {"sliding_window": 1}),
    ("mistral", GQA | {"sliding_window": None}),
    ("qwen2", WINDOWS | {"max_window_layers": 1, "tie_word_embeddings": True}),
    ("qwen2", GQA | {"sliding_window": 5, "max_window_layers": 0, "rope_parameters": YARN}),
    ("qwen3", WINDOWS | {"head_dim": 20, "layer_types": MIXED, "attention_bias": True}),
    ("qwen3", GQA | {"head_dim": 8, "rope_parameters": YARN | TUNED}),
]
OLD_SPELLINGS = [
    ("llama", {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 3.0}}),
    ("llama", {"rope_theta": 500.0, "rope_scaling": LLAMA3}),
    ("qwen2", {"rope_theta": 1e6, "rope_scaling": {"type": "yarn"} | SHORT}),
    ("qwen3", {"rope_scaling": YARN | {"attn_factor": 0.88, "finetuned": True}}),
    ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 300, "rope_scaling": None}),
    ("gptj", {"num_attention_heads": 2}),
    ("gpt2", {"num_attention_heads": 6}),
]


def assert_agrees(transformers, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float64")
    pairs = random_pairs(np.random.default_rng(0), 8, longest=300)
    isolating, spans = random_spans(np.random.default_rng(0), 6, longest=300)
    pairs, spans = pairs + isolating, [[]] * len(pairs) + spans
    expected = [reference_logprobs(model, *p, s)[0] for p, s in zip(pairs, spans, strict=True)]
    ours = scored(Engine(folder, pass_tokens=100), pairs, spans=spans)
    error = np.abs(ours - np.concatenate(expected)).max()
    print(f"largest error {error:.1e}")
    assert error < 1e-3


@pytest.mark.parametrize("case", range(len(CASES)), ids=lambda case: f"{case}-{CASES[case][0]}")
def test_unusual_settings(transformers, tmp_path, case):
    import torch

    torch.manual_seed(0)
    family, settings = json.loads(json.dumps(CASES[case]))  # transformers edits what it is given.
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    if case % 2:
        model.bfloat16().save_pretrained(tmp_path, max_shard_size="40KB")
    else:
        model.save_pretrained(tmp_path)
    tokenizers.byte_level().save(str(tmp_path / "tokenizer.json"))
    assert_agrees(transformers, tmp_path)


@pytest.mark.parametrize(("family", "settings"), OLD_SPELLINGS)
def test_configs_as_older_releases_wrote_them(transformers, tmp_path, family, settings):
    path = checkpoints.write(family, tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    assert_agrees(transformers, tmp_path)


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_the_checkpoints_of_the_other_tests_and_so_each_familys_defaults(
    transformers, tmp_path, family
):
    assert_agrees(transformers, checkpoints.write(family, tmp_path))
