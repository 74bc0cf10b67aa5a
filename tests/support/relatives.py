"""How the checkpoints of newer families differ from that of `checkpoints.write_llama`."""

HIDDEN, INNER, HEAD, KEYS, LAYERS = 48, 100, 8, 16, range(3)


def _in_layers(shapes, parts, layers=LAYERS, without=()):
    """Adds `parts` to some layers, and drops their tensors whose names start as in `without`."""
    dropped = tuple(f"model.layers.{index}.{name}" for index in layers for name in without)
    kept = {name: shape for name, shape in shapes.items() if not name.startswith(dropped)}
    return kept | {f"model.layers.{n}.{x}": shape for n in layers for x, shape in parts.items()}


def _norms(*names):
    return {f"{name}.weight": (HIDDEN,) for name in names}


def _head_norms(queries, keys):
    return {"self_attn.q_norm.weight": (queries,), "self_attn.k_norm.weight": (keys,)}


def _scales_less_one(weights):
    for name, values in weights.items():
        if name.endswith("norm.weight") and "linear_attn" not in name:
            values -= 1


def _gemma2(shapes):
    return _in_layers(shapes, _norms("pre_feedforward_layernorm", "post_feedforward_layernorm"))


def _gemma4(shapes):
    """The last layer borrows its keys from the first, which is the other without a window."""
    parts = _norms("post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
    parts |= _norms("pre_feedforward_layernorm_2", "post_per_layer_input_norm")
    parts |= {"experts.gate_up_proj": (2, 40, HIDDEN), "experts.down_proj": (2, HIDDEN, 20)}
    parts |= {"router.proj.weight": (2, HIDDEN), "router.scale": (HIDDEN,)}
    parts |= {"router.per_expert_scale": (2,), "layer_scalar": (1,)} | _head_norms(HEAD, HEAD)
    parts |= {"per_layer_input_gate.weight": (16, HIDDEN)}
    parts |= {"per_layer_projection.weight": (HIDDEN, 16)}
    shapes = _in_layers(_gemma2(shapes), parts)
    wide = {"self_attn.q_proj.weight": (96, HIDDEN), "self_attn.o_proj.weight": (HIDDEN, 96)}
    shapes = _in_layers(shapes, wide | _head_norms(16, 16), [0, 2], ["self_attn"])
    shapes = _in_layers(shapes, {"self_attn.k_proj.weight": (16, HIDDEN)}, [0])
    return shapes | {
        "model.embed_tokens_per_layer.weight": (400, 48),
        "model.per_layer_model_projection.weight": (48, HIDDEN),
        "model.per_layer_projection_norm.weight": (16,),
    }


def _tame_gemma4(weights):
    """Its scores have no scale but that of the queries' norm."""
    for name, values in weights.items():
        if name.endswith(("q_norm.weight", "per_layer_input_gate.weight")):
            values *= 0.4
        elif name.endswith(("layer_scalar", "per_expert_scale")):
            values[:] = 0.8 + values / 10


def _phi3(shapes):
    fused = {"self_attn.qkv_proj.weight": (HIDDEN + 2 * KEYS, HIDDEN)}
    fused |= {"mlp.gate_up_proj.weight": (2 * INNER, HIDDEN)}
    apart = "self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"
    return _in_layers(shapes, fused, without=apart)


def _olmo2(shapes):
    parts = _norms("post_feedforward_layernorm") | _head_norms(HIDDEN, KEYS)
    return _in_layers(shapes, parts, without=["input_layernorm"])


def _mixtral(shapes):
    expert = {"w1": (INNER, HIDDEN), "w2": (HIDDEN, INNER), "w3": (INNER, HIDDEN)}
    parts = {f"experts.{n}.{name}": shape for n in range(4) for name, shape in expert.items()}
    parts = {f"block_sparse_moe.{name}.weight": x for name, x in parts.items()}
    parts["block_sparse_moe.gate.weight"] = 4, HIDDEN
    return _in_layers(shapes, parts, without=["mlp"])


def _tame_gates(weights):
    for name, values in weights.items():
        if name.endswith(("moe.gate.weight", "in_proj_a.weight", "in_proj_b.weight")):
            values *= 0.2


def _qwen3_5(shapes):
    linears = {"in_proj_qkv": (96, HIDDEN), "in_proj_z": (64, HIDDEN), "out_proj": (HIDDEN, 64)}
    linears |= {"in_proj_a": (4, HIDDEN), "in_proj_b": (4, HIDDEN)}
    linears |= {"conv1d": (96, 1, 4), "norm": (16,)}
    parts = {f"linear_attn.{name}.weight": shape for name, shape in linears.items()}
    parts |= {"linear_attn.A_log": (4,), "linear_attn.dt_bias": (4,)}
    shapes = _in_layers(shapes, parts, [0, 2], ["self_attn"])
    valved = {"self_attn.q_proj.weight": (2 * HIDDEN, HIDDEN)} | _head_norms(HEAD, HEAD)
    return _in_layers(shapes, valved, [1])


def _tame_qwen3_5(weights):
    """A state must last for many tokens, or losing it would not show."""
    _scales_less_one(weights)
    _tame_gates(weights)
    for name, values in weights.items():
        if name.endswith("A_log"):
            values -= 3


_GEMMA = {"head_dim": HEAD, "sliding_window": 20, "tie_word_embeddings": False}
_LONG = {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.5, 3.0, 7.0]}
ALL = {
    "gemma2": {
        **_GEMMA,
        "reshape": _gemma2,
        "edit": _scales_less_one,
        "query_pre_attn_scalar": 12,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 4.0,
    },
    "gemma4_text": {
        **_GEMMA,
        "reshape": _gemma4,
        "edit": _tame_gemma4,
        "final_logit_softcapping": 4.0,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "vocab_size_per_layer_input": 400,
        "hidden_size_per_layer_input": 16,
        "enable_moe_block": True,
        "num_experts": 2,
        "top_k_experts": 2,
        "moe_intermediate_size": 20,
        "num_kv_shared_layers": 1,
    },
    "phi3": {
        "reshape": _phi3,
        "partial_rotary_factor": 0.75,
        "pad_token_id": 0,
        "rope_scaling": _LONG,
        "original_max_position_embeddings": 40,
    },
    "olmo2": {"reshape": _olmo2},
    "mixtral": {"reshape": _mixtral, "edit": _tame_gates, "num_local_experts": 4},
    "qwen3_5_text": {
        "reshape": _qwen3_5,
        "edit": _tame_qwen3_5,
        "head_dim": HEAD,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "rms_norm_eps": 1e-3,  # Or the norm makes a sign of a first token's slight recall.
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 8,
        "partial_rotary_factor": 0.5,
        "linear_num_value_heads": 4,
        "linear_value_head_dim": 16,
    },
}
