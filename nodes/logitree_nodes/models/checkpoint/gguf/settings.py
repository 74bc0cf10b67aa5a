"""A GGUF file's settings, as config.json has them. What it leaves out is as llama.cpp takes it."""

from collections.abc import Mapping
from typing import Any

from gguf import ReaderTensor

from logitree_nodes.runtime.node import ModelError

Settings = dict[str, Any]

MODEL_TYPES = {
    **{name: name for name in ("gemma2", "gpt2", "granite", "llama", "olmo2", "olmoe", "phi3")},
    **{name: name for name in ("qwen2", "qwen3", "smollm3")},
    "gemma3": "gemma3_text",
    "gptneox": "gpt_neox",
    "mistral3": "ministral3",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen3moe": "qwen3_moe",
}
_NAMES = {
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "embedding_scale": "embedding_multiplier",
    "expert_count": "num_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_used_count": "num_experts_per_tok",
    "feed_forward_length": "intermediate_size",
    "final_logit_softcapping": "final_logit_softcapping",
    "full_attention_interval": "full_attention_interval",
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.time_step_rank": "linear_num_value_heads",
    "use_parallel_residual": "use_parallel_residual",
}
_ROPE_NAMES = {
    "attention.temperature_scale": "llama_4_scaling_beta",
    "rope.scaling.attn_factor": "attention_factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.type": "rope_type",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "rope.scaling.yarn_truncate": "truncate",
}
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}  # Its queries have another scale, which no key tells.


def config(keys: Mapping[str, Any], tensors: Mapping[str, ReaderTensor]) -> Settings:
    if (kind := keys["general.architecture"]) not in MODEL_TYPES:
        raise ModelError(
            f"logitree reads the GGUF architectures {', '.join(sorted(MODEL_TYPES))}, not "
            f"{kind!r}: name the model that it was made from"
        )
    own = {name.removeprefix(f"{kind}."): value for name, value in keys.items()}
    found = {ours: own[name] for name, ours in _NAMES.items() if name in own}
    layers, heads = (
        own["block_count"] - own.get("nextn_predict_layers", 0),
        own["attention.head_count"],
    )
    size = own.get("attention.key_length") or own["embedding_length"] // heads
    found |= {
        "model_type": MODEL_TYPES[kind],
        "num_hidden_layers": layers,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": size,
        "vocab_size": int(tensors["token_embd.weight"].shape[1]),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(name.endswith(".attn_output.bias") for name in tensors),
        "mlp_bias": any(name.endswith(".ffn_up.bias") for name in tensors),
        "sliding_window": own.get("attention.sliding_window") or None,
        "rope_parameters": _rope(own, tensors, size),
    }
    if isinstance(pattern := own.get("attention.sliding_window_pattern"), list):
        found["layer_types"] = [f"{'sliding' if x else 'full'}_attention" for x in pattern]
    if kind in _LAYERS_OF_27B:
        is_27b = layers == _LAYERS_OF_27B[kind]
        found["query_pre_attn_scalar"] = found["hidden_size"] // heads if is_27b else size
    return found | _of_family(kind, own, found)


def _of_family(kind: str, own: Settings, found: Settings) -> Settings:
    rope = found["rope_parameters"]
    match kind:
        case "llama" if own.get("expert_count"):
            return {"model_type": "mixtral"}
        case "gemma3":
            local = {"rope_theta": own.get("rope.freq_base_swa", 1e4)}
            return {"rope_parameters": {"full_attention": rope, "sliding_attention": local}}
        case "olmo2" if found["sliding_window"]:
            local = {"rope_theta": own.get("rope.freq_base_swa", rope["rope_theta"])}
            ropes = {"full_attention": rope, "sliding_attention": local}
            return {"model_type": "olmo3", "rope_parameters": ropes}
        case "gpt2":
            epsilon = own["attention.layer_norm_epsilon"]
            return {"n_inner": found["intermediate_size"], "layer_norm_epsilon": epsilon}
        case "gptneox":
            return {"layer_norm_eps": own["attention.layer_norm_epsilon"]}
        case "phi3":
            original = rope.get("original_max_position_embeddings", own["context_length"])
            return {"original_max_position_embeddings": original}
        case "qwen3moe":
            return {"norm_topk_prob": True}
        case "qwen35" | "qwen35moe":
            return {"linear_value_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"]}
    return {}


def _rope(own: Settings, tensors: Mapping[str, ReaderTensor], head_size: int) -> Settings:
    rope = {ours: own[name] for name, ours in _ROPE_NAMES.items() if name in own}
    rope["rope_theta"] = own.get("rope.freq_base", 1e4)
    width = own.get("rope.dimension_count", head_size)
    rope["partial_rotary_factor"] = min((width + 0.5) / head_size, 1)  # Which is rounded down.
    if rope.get("rope_type") == "none":
        rope["rope_type"] = "default"
    if "mscale_all_dim" in rope:
        rope["mscale"] = 1.0
    if "rope_freqs.weight" in tensors:  # Llama 3's, as a divisor for each frequency.
        factors = tensors["rope_freqs.weight"].data.tolist()
        rope |= {"short_factor": factors, "long_factor": factors, "attention_factor": 1.0}
    for length in "short", "long":
        if (factors := tensors.get(f"rope_factors_{length}.weight")) is not None:
            rope[f"{length}_factor"] = factors.data.tolist()
    return rope | ({"rope_type": "longrope"} if "long_factor" in rope else {})
