"""A GGUF file's tensors, widened, with the names and the order that transformers has."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from gguf import ReaderTensor, dequantize

from logitree_nodes.models.checkpoint.tensors import FLOATS, Part, Tensor
from logitree_nodes.runtime.arrays import Array, Floats, Ints
from logitree_nodes.runtime.node import ModelError

_Change = Callable[[Floats], Array]

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)(\.weight|\.bias|)")
_LLAMA = {
    "": "model.layers.{}.",
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "qkv")},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_exps": f"mlp.experts.*.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm"}
_RECURRENT = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_a": "linear_attn.A_log",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_OTHERS = {
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gpt2": {"": "h.{}.", "token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"}
    | {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
    | {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
    "gpt_neox": {"": "layers.{}.", "token_embd": "embed_in", "output_norm": "final_layer_norm"}
    | {"attn_qkv": "attention.query_key_value", "attn_output": "attention.dense"}
    | {"ffn_up": "mlp.dense_h_to_4h", "ffn_down": "mlp.dense_4h_to_h"},
    "mixtral": {
        f"ffn_{x}_exps": f"mlp.experts.*.w{n}" for n, x in enumerate(("gate", "down", "up"), 1)
    },
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "qwen3_5_moe_text": _RECURRENT,
    "qwen3_5_text": _RECURRENT,
}
_JOINED = {  # Two matrices with the same input, the rows of one below the other's.
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_TURNS_NEIGHBOURS = "granite", "llama", "ministral3", "mixtral", "smollm3"
_ADDS_ONE = "gemma2", "gemma3_text", "qwen3_5_moe_text", "qwen3_5_text"


def _one_channel(taps: Floats) -> Floats:
    return taps[:, None]


_RESHAPING = np.transpose, np.atleast_2d, _one_channel


def as_in_transformers(
    stored: Mapping[str, ReaderTensor], config: Mapping[str, Any]
) -> dict[str, Tensor]:
    names, found = _LLAMA | _OTHERS.get(config["model_type"], {}), dict[str, Tensor]()
    for name, tensor in _apart(stored, config):
        layer, role, end = parts.groups() if (parts := _NAME.fullmatch(name)) else (None, "?", "")
        if role.startswith("rope_") or int(layer or 0) >= config["num_hidden_layers"]:
            continue  # Settings, and the layers that predict further ahead.
        if role not in names:
            raise ModelError(f"logitree does not know what the GGUF tensor {name} is for")
        own = (names[""].format(layer) if layer else "") + names[role] + end * (role != "ssm_dt")
        found.update(_tensors(own, tensor, list(_changes(role, end, bool(layer), config))))
    return found


def _apart(
    stored: Mapping[str, ReaderTensor], config: Mapping[str, Any]
) -> Iterator[tuple[str, ReaderTensor]]:
    for name, tensor in stored.items():
        if not (joined := next((x for x in _JOINED if f".{x}." in name), None)):
            yield name, tensor
            continue
        last = tensor.data.shape[-2] // 2
        if joined == "attn_qkv_gate":
            last = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        for role, rows in zip(_JOINED[joined], np.split(tensor.data, [-last], -2), strict=True):
            shape = np.array([tensor.shape[0], rows.shape[-2], *tensor.shape[2:]], np.uint32)
            yield name.replace(joined, role), tensor._replace(shape=shape, data=rows)


def _tensors(
    name: str, stored: ReaderTensor, changes: list[_Change]
) -> Iterator[tuple[str, Tensor]]:
    """One, or one for each expert."""

    def read(data: Array, part: Part) -> Floats:
        try:
            values = np.array(dequantize(data, stored.tensor_type))
        except NotImplementedError:
            raise ModelError(f"the gguf package cannot widen {kind}, as {stored.name} is") from None
        for change in changes:
            values = change(values)
        return values[part]

    kind, shape = stored.tensor_type.name, tuple(stored.shape[::-1].tolist())
    dtype = kind if kind in FLOATS and "norm" not in name else "F32"
    if "*" in name:
        for at, data in enumerate(stored.data):
            yield name.replace("*", str(at)), Tensor(dtype, shape[1:], partial(read, data))
        return
    for change in filter(_RESHAPING.__contains__, changes):
        shape = change(np.broadcast_to(np.float32(0), shape)).shape
    yield name, Tensor(dtype, shape, partial(read, stored.data))


def _changes(role: str, end: str, in_layer: bool, config: Mapping[str, Any]) -> Iterator[_Change]:
    """Undoes what llama.cpp's converter does."""
    kind, size = config["model_type"], config["head_dim"]
    if kind in _TURNS_NEIGHBOURS and role in ("attn_q", "attn_k"):
        yield lambda x: x[_swapped(len(x) // size, size // 2, 2)]
    if kind in _ADDS_ONE and role.endswith("norm") and role != "ssm_norm":
        yield lambda x: x - 1
    if kind == "gpt2" and in_layer and end == ".weight":
        yield np.transpose
    if kind == "gpt_neox" and role == "attn_qkv":
        yield lambda x: x[_swapped(1, 3, config["num_attention_heads"], size)]
    if role == "ffn_gate_inp_shexp":
        yield np.atleast_2d
    if kind.startswith("qwen3_5") and role in _RECURRENT and role != "ssm_norm":
        yield from _of_recurrence(role, config)


def _of_recurrence(role: str, config: Mapping[str, Any]) -> Iterator[_Change]:
    """The values' heads, which come last, are stored with one of each key's after another."""
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    is_wide = role in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out")
    order = _swapped(1, heads // keys, keys, config["linear_value_head_dim"] if is_wide else 1)
    if role == "ssm_out":
        yield lambda x: x[:, order]
    else:
        yield lambda x: np.concatenate([x[: -len(order)], x[-len(order) :][order]])
    if role == "ssm_a":
        yield lambda x: np.log(-x)
    if role == "ssm_conv1d":
        yield _one_channel


def _swapped(groups: int, first: int, second: int, size: int = 1) -> Ints:
    """An order of rows that lie as [groups, first, second, size], with the middle two exchanged."""
    rows = np.arange(groups * first * second * size)
    return rows.reshape(groups, first, second, size).swapaxes(1, 2).ravel()
