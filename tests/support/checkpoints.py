"""Small random checkpoints, laid out as transformers saves them."""

import json
from functools import partial

import numpy as np
from safetensors.numpy import save_file

from tests.support import relatives, tokenizers

VOCABULARY = 400  # Wider than either tokenizer.
CONTEXT = 320
STATE = {"count": 3, "user_id": 20, "assistant_id": 21, "end_id": 22}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def write_llama(folder, *, edit=None, reshape=None, **settings):
    """`reshape` turns the names and shapes of Llama's tensors into those of a relative."""
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "max_position_embeddings": CONTEXT,
        "hidden_size": 48,
        "intermediate_size": 100,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | settings
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    size = hidden // config["num_attention_heads"]
    kv = size * config["num_key_value_heads"]
    extra = config.get("state_tokens", {}).get("count", 0)
    shapes = {
        "model.embed_tokens.weight": (config["vocab_size"] + extra, hidden),
        "model.norm.weight": (hidden,),
        "lm_head.weight": (config["vocab_size"], hidden),
    }
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    layer = {f"{name}.weight": shape for name, shape in layer.items()}
    if config["model_type"] == "qwen2":
        layer |= {f"self_attn.{x}_proj.bias": (hidden if x == "q" else kv,) for x in "qkv"}
    if config["model_type"] == "qwen3":
        layer |= {f"self_attn.{x}_norm.weight": (size,) for x in "qk"}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    _write(folder, config, (reshape or dict)(shapes), tokenizers.sentencepiece(), edit)
    named = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    return folder


def write_gpt2(folder, *, edit=None, **settings):
    tokenizer = tokenizers.byte_level()
    end = tokenizer.token_to_id("<|endoftext|>")
    config = {
        "model_type": "gpt2",
        "vocab_size": VOCABULARY,
        "n_positions": CONTEXT,
        "n_embd": 36,
        "n_layer": 2,
        "n_head": 3,
        "layer_norm_epsilon": 1e-5,
        "bos_token_id": end,
        "eos_token_id": end,
    } | settings
    hidden = config["n_embd"]
    shapes = {"wte.weight": (VOCABULARY, hidden), "wpe.weight": (config["n_positions"], hidden)}
    parts = {"ln_f": (hidden,)}
    for index in range(config["n_layer"]):
        parts |= {
            f"h.{index}.ln_1": (hidden,),
            f"h.{index}.ln_2": (hidden,),
            f"h.{index}.attn.c_attn": (hidden, 3 * hidden),
            f"h.{index}.attn.c_proj": (hidden, hidden),
            f"h.{index}.mlp.c_fc": (hidden, 4 * hidden),
            f"h.{index}.mlp.c_proj": (4 * hidden, hidden),
        }
    for name, shape in parts.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return _write(folder, config, shapes, tokenizer, edit)


def _write_gptj(folder):
    sizes = {"n_positions": CONTEXT, "n_embd": 48, "n_layer": 2, "n_head": 4, "rotary_dim": 8}
    layer = {"ln_1": (48,), "mlp.fc_in": (192, 48), "mlp.fc_out": (48, 192)}
    parts = {f"transformer.h.{n}.{name}": shape for n in (0, 1) for name, shape in layer.items()}
    shapes = _with_biases(parts | {"transformer.ln_f": (48,), "lm_head": (VOCABULARY, 48)})
    for name in (f"{n}.attn.{part}" for n in (0, 1) for part in ("q", "k", "v", "out")):
        shapes[f"transformer.h.{name}_proj.weight"] = 48, 48
    shapes["transformer.wte.weight"] = VOCABULARY, 48
    config = {"model_type": "gptj", "vocab_size": VOCABULARY} | sizes
    return _write(folder, config, shapes, tokenizers.byte_level(), None)


def _write_gpt_neox(folder):
    sizes = {"max_position_embeddings": CONTEXT, "hidden_size": 48, "intermediate_size": 70}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 3}
    layer = {"input_layernorm": (48,), "post_attention_layernorm": (48,)}
    layer |= {"attention.query_key_value": (144, 48), "attention.dense": (48, 48)}
    layer |= {"mlp.dense_h_to_4h": (70, 48), "mlp.dense_4h_to_h": (48, 70)}
    parts = {f"gpt_neox.layers.{n}.{name}": shape for n in (0, 1) for name, shape in layer.items()}
    shapes = _with_biases(parts | {"gpt_neox.final_layer_norm": (48,)})
    shapes |= dict.fromkeys(("gpt_neox.embed_in.weight", "embed_out.weight"), (VOCABULARY, 48))
    config = {"model_type": "gpt_neox", "vocab_size": VOCABULARY} | sizes
    return _write(folder, config, shapes, tokenizers.byte_level(), None)


WINDOWS = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
FAMILIES = {
    "gpt2": write_gpt2,
    "gptj": _write_gptj,
    "gpt_neox": _write_gpt_neox,
    "llama": write_llama,
    "mistral": partial(write_llama, model_type="mistral", sliding_window=20),
    "qwen2": partial(write_llama, model_type="qwen2", **WINDOWS),
    "qwen3": partial(write_llama, model_type="qwen3", head_dim=8),
    **{name: partial(write_llama, model_type=name, **own) for name, own in relatives.ALL.items()},
}
RECURRENT = {"qwen3_5_text"}  # These refuse isolated parts.
CHOOSING = {"mixtral"}  # A rounding may change which experts a token gets.


def write(family, folder):
    return FAMILIES[family](folder)


def _with_biases(parts):
    weights = {f"{name}.weight": shape for name, shape in parts.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in parts.items()}


def _write(folder, config, shapes, tokenizer, edit):
    random = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        is_scale = len(shape) == 1 and name.endswith("weight")
        spread = 1.5 / np.sqrt(min(shape))
        weights[name] = random.normal(is_scale, spread, shape).astype(np.float32)
    if edit:
        edit(weights)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def blurred(weights):
    """An `edit` that does about what quantising does."""
    random = np.random.default_rng(1)
    for name, array in weights.items():
        weights[name] = (array * random.normal(1, 0.1, array.shape)).astype(np.float32)
