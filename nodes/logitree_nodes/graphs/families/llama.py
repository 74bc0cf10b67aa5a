"""Llama: rotary positions, RMSNorm, grouped-query attention and a gated MLP."""

from typing import ClassVar

import msgspec

from logitree_nodes.graphs.checkpoint import Checkpoint, Weights
from logitree_nodes.graphs.decoder import Activation, Decoder, Layer, Linear, Norm, Size
from logitree_nodes.graphs.rotary import read_rope, rotary
from logitree_nodes.runtime.node import ModelError


class Config(msgspec.Struct):
    """Llama's relatives derive from this, and say how they differ."""

    vocab_size: Size = 32000
    max_position_embeddings: Size = 2048
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Activation = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    norms_heads: ClassVar[bool] = False

    def has_bias(self, projection: str) -> bool:
        return self.mlp_bias if projection.startswith("mlp") else self.attention_bias

    def window(self, layer: int) -> int | None:
        return None

    @classmethod
    def describe(cls, checkpoint: Checkpoint, weights: Weights, state_tokens: int) -> Decoder:
        config = checkpoint.settings(cls)
        hidden, heads = config.hidden_size, config.num_attention_heads
        kv_heads, size = config.num_key_value_heads or heads, config.head_dim or hidden // heads
        if heads % kv_heads:
            raise ModelError("num_attention_heads is not a multiple of num_key_value_heads")
        rope = read_rope(checkpoint.config, config.max_position_embeddings)
        if rope.partial_rotary_factor != 1:
            raise ModelError("config.json sets partial_rotary_factor, which this family lacks")

        def norm(name: str, width: int = hidden) -> Norm:
            return Norm.read(weights, name, width, config.rms_norm_eps, bias=False)

        def layer(index: int) -> Layer:
            name, inner = f"model.layers.{index}", config.intermediate_size

            def linear(part: str, inputs: int, outputs: int) -> Linear:
                bias = config.has_bias(part)
                return Linear.read(weights, f"{name}.{part}_proj", inputs, outputs, bias=bias)

            return Layer(
                attention_norm=norm(f"{name}.input_layernorm"),
                query=linear("self_attn.q", hidden, heads * size),
                key=linear("self_attn.k", hidden, kv_heads * size),
                value=linear("self_attn.v", hidden, kv_heads * size),
                query_norm=norm(f"{name}.self_attn.q_norm", size) if cls.norms_heads else None,
                key_norm=norm(f"{name}.self_attn.k_norm", size) if cls.norms_heads else None,
                attention_scale=size**-0.5,
                window=config.window(index),
                output=linear("self_attn.o", heads * size, hidden),
                mlp_norm=norm(f"{name}.post_attention_layernorm"),
                gate=linear("mlp.gate", hidden, inner),
                up=linear("mlp.up", hidden, inner),
                down=linear("mlp.down", inner, hidden),
            )

        vocabulary = config.vocab_size
        embedding = weights.get("model.embed_tokens.weight", vocabulary + state_tokens, hidden)
        return Decoder(
            context=config.max_position_embeddings,
            heads=heads,
            kv_heads=kv_heads,
            activation=config.hidden_act,
            embedding=embedding,
            rotary=rotary(rope, size),
            layers=[layer(index) for index in range(config.num_hidden_layers)],
            final_norm=norm("model.norm"),
            head=Linear.head(weights, embedding, vocabulary, tied=config.tie_word_embeddings),
        )


describe = Config.describe
