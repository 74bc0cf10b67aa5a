"""The settings that each family is tried with. Its first case has those of its published models."""

SIZES = {"vocab_size": 400, "hidden_size": 48, "num_attention_heads": 4, "num_hidden_layers": 3}
SIZES |= {"intermediate_size": 70, "max_position_embeddings": 512}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SHORT = {"factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SHORT
YARN = {"rope_type": "yarn"} | SHORT
TUNED = {"beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 1.3, "truncate": False}
GQA = {"num_key_value_heads": 2}
WINDOWS = GQA | {"use_sliding_window": True, "sliding_window": 37}
MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
BIASES = {"attention_bias": True, "mlp_bias": True}
TIED = {"tie_word_embeddings": True}
LINEAR = {"rope_type": "linear", "factor": 8.0}
FACTORS = {"short_factor": [1.0, 1.1, 1.3, 1.6, 2, 3], "long_factor": [1.2, 2, 3, 5, 8, 13]}
LONGROPE = {"rope_type": "longrope"} | FACTORS
ORIGINAL = {"original_max_position_embeddings": 64}
GEMMA = GQA | {"head_dim": 16, "sliding_window": 20}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
GEMMA4 = GEMMA | {"global_head_dim": 24, "vocab_size_per_layer_input": 400}
GEMMA4 |= {"final_logit_softcapping": 3.0, "head_dim": 8}
BORROWING = {"num_hidden_layers": 4, "layer_types": MIXED[:2] * 2, "num_kv_shared_layers": 2}
BORROWING |= {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 6}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
KEYS_AS_VALUES |= {"hidden_size_per_layer_input": 0}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 3}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 20}
GRANITE = {"embedding_multiplier": 12.0, "attention_multiplier": 0.1, "logits_scaling": 2.0}
GRANITE |= {"residual_multiplier": 0.22}
GROWING = YARN | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.1, "mscale": 1.0}
MINISTRAL3 = GQA | {"head_dim": 16}
OPT_350M = {"do_layer_norm_before": False, "word_embed_proj_dim": 24}
EXPERTS = GQA | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
QWEN3_5 = GQA | {"head_dim": 16, "num_hidden_layers": 4, "linear_num_key_heads": 2}
QWEN3_5 |= {"linear_key_head_dim": 12, "linear_value_head_dim": 20, "linear_num_value_heads": 4}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 20}
MROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5}
MROPE |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}


def _ropes(full, sliding):
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _theta(theta):
    return {"rope_type": "default", "rope_theta": theta}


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
    ("gemma2", GEMMA | CAPS | {"query_pre_attn_scalar": 9}),
    ("gemma2", GEMMA | dict.fromkeys(CAPS) | {"layer_types": MIXED[1:] + MIXED[:1]} | BIASES),
    ("gemma3_text", GEMMA | {"layer_types": MIXED} | _ropes(LINEAR, _theta(500.0))),
    ("gemma3_text", GEMMA | CAPS | {"query_pre_attn_scalar": 9, "sliding_window_pattern": 2}),
    ("gemma4_text", GEMMA4 | BORROWING),
    ("gemma4_text", GEMMA4 | KEYS_AS_VALUES | GEMMA4_EXPERTS),
    (
        "gemma4_text",
        GEMMA4
        | KEYS_AS_VALUES
        | GEMMA4_EXPERTS
        | _ropes(LINEAR | {"rope_theta": 1e3}, _theta(50.0)),
    ),
    ("granite", GQA | GRANITE | TIED),
    ("granite", GRANITE | BIASES),
    ("ministral", GQA | {"head_dim": 16, "sliding_window": 33, "layer_types": MIXED}),
    ("ministral3", MINISTRAL3 | TIED | {"rope_parameters": GROWING | {"mscale_all_dim": 1.0}}),
    ("ministral3", MINISTRAL3 | {"rope_parameters": GROWING | {"mscale_all_dim": 0.4}}),
    (
        "ministral3",
        MINISTRAL3
        | {
            "sliding_window": 20,
            "rope_parameters": GROWING | {"mscale_all_dim": 0.0, "llama_4_scaling_beta": 0.0},
        },
    ),
    ("mixtral", GQA | {"num_local_experts": 5}),
    ("mixtral", GQA | {"num_experts_per_tok": 3, "sliding_window": 20, "head_dim": 16}),
    ("olmo2", {"rope_parameters": _theta(5e5)}),
    ("olmo2", GQA | BIASES | TIED),
    (
        "olmo3",
        GQA
        | {"sliding_window": 20, "layer_types": MIXED}
        | _ropes(YARN | {"attention_factor": 1.2}, _theta(500.0)),
    ),
    ("olmoe", {"num_experts": 6, "num_experts_per_tok": 3}),
    ("olmoe", EXPERTS | BIASES | {"norm_topk_prob": True}),
    ("opt", OPT_350M | {"ffn_dim": 70}),
    ("opt", {"ffn_dim": 70}),
    ("opt", {"ffn_dim": 70, "enable_bias": False, "layer_norm_elementwise_affine": False}),
    (
        "opt",
        {"word_embed_proj_dim": 60, "activation_function": "gelu", "tie_word_embeddings": False},
    ),
    (
        "phi3",
        GQA
        | TIED
        | ORIGINAL
        | {"hidden_size": 64, "rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75}},
    ),
    ("phi3", ORIGINAL | {"rope_parameters": LONGROPE | {"factor": 3.0}, "sliding_window": 90}),
    ("phi3", ORIGINAL | {"rope_parameters": LONGROPE | {"attention_factor": 1.4}}),
    ("phi3", GQA | {"sliding_window": 20, "rope_parameters": _theta(2.5e5)}),
    ("qwen3_5_text", QWEN3_5 | {"rope_parameters": MROPE} | TIED),
    ("qwen3_5_text", QWEN3_5 | {"full_attention_interval": 3, "linear_conv_kernel_dim": 3}),
    ("qwen3_5_moe_text", QWEN3_5 | SHARED | {"rope_parameters": MROPE}),
    ("qwen3_5_moe_text", QWEN3_5 | SHARED | {"full_attention_interval": 2} | BIASES),
    ("qwen3_moe", EXPERTS | {"head_dim": 16, "norm_topk_prob": True}),
    (
        "qwen3_moe",
        EXPERTS
        | WINDOWS
        | {"decoder_sparse_step": 2, "num_hidden_layers": 4, "mlp_only_layers": [3]},
    ),
    ("smollm3", GQA | {"no_rope_layers": [1, 0, 1]}),
    ("smollm3", WINDOWS | BIASES | {"no_rope_layer_interval": 2, "rope_parameters": YARN}),
]
FIRST_CASES = dict(reversed(CASES))

OLD_SPELLINGS = [
    ("llama", {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 3.0}}),
    ("llama", {"rope_theta": 500.0, "rope_scaling": LLAMA3}),
    ("llama", {"rope_scaling": YARN | {"factor": None}}),
    ("qwen2", GQA | {"rope_theta": 1e6, "rope_scaling": {"type": "yarn"} | SHORT}),
    ("qwen3", GQA | {"rope_scaling": YARN | {"attn_factor": 0.88, "finetuned": True}}),
    ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 300, "rope_scaling": None}),
    ("gptj", {"num_attention_heads": 2, "rotary_dim": 8}),
    ("gpt2", {"num_attention_heads": 6}),
    ("mistral", GQA | {"head_dim": 16, "sliding_window": 20, "layer_types": MIXED}),
    ("gemma2", GEMMA | {"hidden_act": "gelu"}),
    ("gemma3_text", GEMMA | {"num_hidden_layers": 6}),
    (
        "gemma3_text",
        GEMMA
        | {
            "sliding_window_pattern": 2,
            "rope_scaling": LINEAR,
            "rope_theta": 3e3,
            "rope_local_base_freq": 50.0,
        },
    ),
    ("gemma4_text", GEMMA4 | {"num_hidden_layers": 7, "hidden_size_per_layer_input": 6}),
    ("granite", {}),
    ("ministral3", GQA),
    ("mixtral", GQA),
    ("olmo2", {}),
    ("olmo3", {"num_hidden_layers": 4, "sliding_window": 20, "rope_scaling": YARN}),
    ("olmoe", {"num_experts": 10}),
    ("opt", {}),
    ("phi3", ORIGINAL | {"rope_scaling": {"type": "su"} | FACTORS}),
    ("phi3", ORIGINAL | {"rope_scaling": {"type": "yarn"} | FACTORS, "rope_theta": 500.0}),
    ("phi3", {"rope_scaling": LONGROPE | ORIGINAL}),
    ("qwen3_moe", EXPERTS | {"sliding_window": 20}),
    ("smollm3", {"num_hidden_layers": 4, "sliding_window": 20}),
]
