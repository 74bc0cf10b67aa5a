"""Well-known models at their real sizes, of which only the tensors' names and shapes are made."""

import json

import numpy as np
import pytest

from logitree_nodes.models.checkpoint import Checkpoint, Weights
from logitree_nodes.models.checkpoint.tensors import Tensor
from logitree_nodes.models.families import FAMILIES, family_of

pytestmark = pytest.mark.reference

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def model(family, vocabulary, context, hidden, inner, layers, heads, kv_heads, **others):
    sizes = {"vocab_size": vocabulary, "max_position_embeddings": context, "hidden_size": hidden}
    sizes |= {"intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": family} | sizes | others


def yarn(factor, original, **others):
    scaling = {"rope_type": "yarn", "factor": factor}
    return scaling | {"original_max_position_embeddings": original} | others


GEMMA4 = {"global_head_dim": 512, "final_logit_softcapping": 30.0, "num_experts": None}
GEMMA4["rope_parameters"] = {
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
}
MROPE = {"rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.25}
MROPE |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
# Phi-4-mini has 48 of each, and these stand for its long ones.
FACTORS = {"short_factor": [1.0] * 48, "long_factor": np.geomspace(1, 47.77, 48).tolist()}

# fmt: off
PUBLISHED = {
    "gemma-2-9b": model(
        "gemma2", 256000, 8192, 3584, 14336, 42, 16, 8, hidden_act="gelu_pytorch_tanh",
        attn_logit_softcapping=50.0, final_logit_softcapping=30.0, sliding_window=4096),
    "gemma-3-27b": model(
        "gemma3_text", 262208, 131072, 5376, 21504, 62, 32, 16, head_dim=128, sliding_window=1024,
        query_pre_attn_scalar=168, attn_logit_softcapping=None, rope_local_base_freq=10000,
        rope_theta=10**6, rope_scaling={"rope_type": "linear", "factor": 8.0}),
    "gemma-4-E2B": model(
        "gemma4_text", 262144, 131072, 1536, 6144, 35, 8, 1, **GEMMA4, num_kv_shared_layers=20,
        use_double_wide_mlp=True, layer_types=([SLIDING] * 4 + [FULL]) * 7),
    "gemma-4-31B": model(
        "gemma4_text", 262144, 262144, 5376, 21504, 60, 32, 16, **GEMMA4, attention_k_eq_v=True,
        num_global_key_value_heads=4, hidden_size_per_layer_input=0, sliding_window=1024,
        use_bidirectional_attention="vision"),
    "granite-3.3-8b": model(
        "granite", 49159, 131072, 4096, 12800, 40, 32, 8, attention_multiplier=2**-7,
        embedding_multiplier=12.0, logits_scaling=16.0, residual_multiplier=0.22, rope_theta=1e7,
        rms_norm_eps=1e-5, tie_word_embeddings=True),
    "Ministral-3-3B": model(
        "ministral3", 131072, 262144, 3072, 9216, 26, 32, 8, tie_word_embeddings=True,
        rope_parameters=yarn(16.0, 16384, rope_theta=1e6, mscale=1.0, mscale_all_dim=1.0,
                             llama_4_scaling_beta=0.1, type="yarn")),
    "Devstral-2-123B": model(
        "ministral3", 131072, 262144, 12288, 28672, 88, 96, 8,
        rope_parameters=yarn(64.0, 4096, rope_theta=1e6, mscale=1.0, mscale_all_dim=0.0,
                             llama_4_scaling_beta=0.0, beta_fast=4.0)),
    "Mixtral-8x7B": model(
        "mixtral", 32000, 32768, 4096, 14336, 32, 32, 8, num_local_experts=8, sliding_window=None),
    "OLMo-2-7B": model(
        "olmo2", 100352, 4096, 4096, 11008, 32, 32, 32, rope_theta=500000, rms_norm_eps=1e-6),
    "Olmo-3.1-32B": model(
        "olmo3", 100278, 65536, 5120, 27648, 64, 40, 8, rope_theta=500000, rms_norm_eps=1e-6,
        rope_scaling=yarn(8.0, 8192, attention_factor=1.2079441541679836, beta_fast=32)),
    "OLMoE-1B-7B": model("olmoe", 50304, 4096, 2048, 1024, 16, 16, 16, clip_qkv=None),
    "opt-350m": {
        "model_type": "opt", "hidden_size": 1024, "ffn_dim": 4096, "num_hidden_layers": 24,
        "num_attention_heads": 16, "word_embed_proj_dim": 512, "do_layer_norm_before": False},
    "phi-4": model(
        "phi3", 100352, 16384, 5120, 17920, 40, 40, 10, original_max_position_embeddings=16384,
        rope_theta=250000.0, rope_scaling=None, sliding_window=None),
    "Phi-4-mini": model(
        "phi3", 200064, 131072, 3072, 8192, 32, 24, 8, partial_rotary_factor=0.75,
        rope_scaling={"type": "longrope"} | FACTORS, sliding_window=262144,
        tie_word_embeddings=True),
    "Qwen3-30B-A3B": model(
        "qwen3_moe", 151936, 40960, 2048, 6144, 48, 32, 4, head_dim=128, num_experts=128,
        norm_topk_prob=True, mlp_only_layers=[], sliding_window=None, rope_theta=1e6),
    "Qwen3.5-9B": model(
        "qwen3_5_text", 248320, 262144, 4096, 12288, 32, 16, 4, rope_parameters=MROPE,
        layer_types=([LINEAR] * 3 + [FULL]) * 8),
    "Qwen3.5-122B-A10B": {
        "model_type": "qwen3_5_moe_text", "max_position_embeddings": 262144, "hidden_size": 3072,
        "num_hidden_layers": 48, "num_attention_heads": 32, "linear_num_value_heads": 64,
        "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024,
        "rope_parameters": MROPE},
    "SmolLM3-3B": model(
        "smollm3", 128256, 65536, 2048, 11008, 36, 16, 4, no_rope_layers=[1, 1, 1, 0] * 9,
        rope_theta=5e6, sliding_window=None),
}
# fmt: on
DEFAULTS = {family: {"model_type": family} for family in FAMILIES}
DEFAULTS["ministral"] |= {"head_dim": 128}  # transformers cannot build it without.


def shapes_of(reference):
    """As it would be saved, but with its experts stacked."""
    tensors = reference.state_dict()
    if reference.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    return {name: Tensor.unread("BF16", tuple(x.shape)) for name, x in tensors.items()}


def frequencies_of(reference):
    """Each kind of layer's, where a model has a module for them."""
    owner = getattr(reference.base_model, "rotary_emb", None)
    buffers = type(owner)(reference.config).named_buffers() if owner else ()
    return [x.numpy() for name, x in buffers if "inv_freq" in name]


@pytest.mark.parametrize("name", PUBLISHED | DEFAULTS)
def test_no_tensor_is_missing_or_unused(transformers, tmp_path, name):
    import torch

    (tmp_path / "config.json").write_text(json.dumps((PUBLISHED | DEFAULTS)[name]))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        reference = transformers.AutoModelForCausalLM.from_config(config)
    weights = Weights(checkpoint := Checkpoint(tmp_path), lambda _: shapes_of(reference))
    decoder = family_of(checkpoint)(checkpoint, weights, 0)
    assert weights.unused() == []
    assert decoder.context == config.max_position_embeddings
    assert decoder.final_norm.epsilon == getattr(config, "rms_norm_eps", 1e-5)
    rotaries = {kept.rotary for kept in decoder.kept} - {None}
    for right in frequencies_of(reference):
        alike = (x.frequencies for x in rotaries if x.frequencies.shape == right.shape)
        assert any(np.allclose(ours, right, rtol=3e-7, atol=0) for ours in alike)
