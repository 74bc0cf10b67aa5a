"""Qwen3.5: recurrent layers between those of attention, whose output has a valve."""

from dataclasses import replace
from typing import Annotated, Literal, TypeVar

import msgspec
import numpy as np

from logitree_nodes.models.checkpoint import Weight
from logitree_nodes.models.decoder import (
    Attention,
    Block,
    Norm,
    Recurrence,
    Size,
)
from logitree_nodes.models.families import llama
from logitree_nodes.models.families.sparse import routed
from logitree_nodes.models.rotary import Rope, read_rope


class _Config(llama.Config):
    vocab_size: Size = 248320
    max_position_embeddings: Size = 32768
    intermediate_size: Size = 12288
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_act: Literal["silu", "swish"] = "silu"
    partial_rotary_factor: float = 0.25
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Annotated[int, msgspec.Meta(gt=1)] = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32

    def __post_init__(self) -> None:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")

    def attends(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "full_attention"
        return (index + 1) % self.full_attention_interval == 0


class _SparseConfig(_Config):
    hidden_size: Size = 2048
    num_hidden_layers: Size = 40
    num_key_value_heads: Size | None = 2
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: Size = 256
    num_experts_per_tok: Size = 8


C = TypeVar("C", bound=_Config)


class _Qwen(llama.Llama[C]):
    norms_heads = turns_a_part = True

    def layer(self, name: str, index: int) -> list[Block]:
        mixer: Attention | Recurrence
        if self.config.attends(index):
            mixer = self.attention(f"{name}.self_attn", index)
        else:
            mixer = self._recurrence(f"{name}.linear_attn")
        return [
            Block(self.norm(f"{name}.input_layernorm"), mixer),
            Block(self.norm(f"{name}.post_attention_layernorm"), self.feed_forward(name, index)),
        ]

    def attention(self, name: str, index: int) -> Attention:
        size, width = self.head_size, self.heads * self.head_size
        both = self.linear(f"{name}.q_proj", self.hidden, 2 * width)
        query, valve = np.arange(2 * width).reshape(-1, 2, size).swapaxes(0, 1).reshape(2, -1)
        return Attention(
            heads=self.heads,
            query=both.columns(query),
            query_norm=self.norm(f"{name}.q_norm", size),
            kept=self.kept(name, index),
            scale=size**-0.5,
            valve=both.columns(valve),
            output=self.linear(f"{name}.o_proj", width, self.hidden),
        )

    def _recurrence(self, name: str) -> Recurrence:
        config, hidden = self.config, self.hidden
        heads, size = config.linear_num_value_heads, config.linear_value_head_dim
        width = 2 * config.linear_num_key_heads * config.linear_key_head_dim + heads * size
        taps = self.weights.get(f"{name}.conv1d.weight", width, 1, config.linear_conv_kernel_dim)
        return Recurrence(
            key_heads=config.linear_num_key_heads,
            heads=heads,
            inputs=self.linear(f"{name}.in_proj_qkv", hidden, width),
            taps=Weight(taps.name, (taps.shape[2], width), lambda: taps.load()[:, 0].T),
            decay=self.linear(f"{name}.in_proj_a", hidden, heads),
            decay_speed=self.weights.get(f"{name}.A_log", heads),
            decay_bias=self.weights.get(f"{name}.dt_bias", heads),
            rate=self.linear(f"{name}.in_proj_b", hidden, heads),
            norm=super().norm(f"{name}.norm", size),
            gate=self.linear(f"{name}.in_proj_z", hidden, heads * size),
            output=self.linear(f"{name}.out_proj", heads * size, hidden),
        )

    def rope(self, index: int) -> Rope:
        context, part = self.config.max_position_embeddings, self.config.partial_rotary_factor
        return read_rope(self.checkpoint.config, context, partial_rotary_factor=part)

    def norm(self, name: str, width: int | None = None) -> Norm:
        return super().norm(name, width).plus_one()


class _Dense(_Qwen[_Config]):
    settings = _Config


class _Sparse(_Qwen[_SparseConfig]):
    settings = _SparseConfig

    def feed_forward(self, layer: str, index: int) -> tuple[Block, ...]:
        config, name, top = self.config, f"{layer}.mlp", self.config.num_experts_per_tok
        chosen = routed(self, name, config.num_experts, config.moe_intermediate_size, top=top)
        shared = self.mlp(f"{name}.shared_expert", config.shared_expert_intermediate_size)
        valve = self.linear(f"{name}.shared_expert_gate", self.hidden, 1)
        return Block(None, chosen), Block(None, replace(shared, valve=valve))


describe, describe_sparse = _Dense.describe, _Sparse.describe
