"""Llama: rotary positions, RMSNorm, grouped-query attention and a gated MLP."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Generic, TypeVar

import msgspec

from logitree_nodes.models.checkpoint import Checkpoint, Weights
from logitree_nodes.models.decoder import (
    Activation,
    Attention,
    Block,
    Decoder,
    Experts,
    KeysValues,
    Linear,
    Mlp,
    Norm,
    Rotary,
    Size,
    Step,
)
from logitree_nodes.models.rotary import Rope, read_rope, rotary
from logitree_nodes.runtime.node import ModelError


class Config(msgspec.Struct):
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
    rope_theta: float | None = 1e4
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    def window(self, index: int) -> int | None:
        return None


C = TypeVar("C", bound=Config)


class Llama(Generic[C]):
    """Its relatives derive from this, and say how they differ."""

    settings: type[C]
    aliases: ClassVar[Mapping[str, str]] = {}
    norms_heads = False  # Of queries and keys.
    turns_a_part = False  # Whether it reads partial_rotary_factor.
    reads_attention_bias = True
    reads_mlp_bias = False

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        self.checkpoint, self.weights = checkpoint, weights
        self.config = config = checkpoint.settings(self.settings, aliases=self.aliases)
        self.hidden, self.heads = config.hidden_size, config.num_attention_heads
        self.kv_heads = config.num_key_value_heads or self.heads
        self.head_size = config.head_dim or self.hidden // self.heads
        self._rotaries: dict[str, Rotary] = {}

    @classmethod
    def describe(cls, checkpoint: Checkpoint, weights: Weights, state_tokens: int) -> Decoder:
        return cls(checkpoint, weights).decoder(state_tokens)

    def decoder(self, state_tokens: int) -> Decoder:
        config, vocabulary = self.config, self.config.vocab_size
        if self.heads % self.kv_heads:
            raise ModelError("num_attention_heads is not a multiple of num_key_value_heads")
        rows = vocabulary + state_tokens
        embedding = self.weights.get("model.embed_tokens.weight", rows, self.hidden)
        layers = [self.layer(f"model.layers.{x}", x) for x in range(config.num_hidden_layers)]
        return Decoder(
            context=config.max_position_embeddings,
            embedding=embedding,
            steps=[step for layer in layers for step in layer],
            final_norm=self.norm("model.norm"),
            head=Linear.head(self.weights, embedding, vocabulary, tied=config.tie_word_embeddings),
        )

    def layer(self, name: str, index: int) -> Sequence[Step]:
        return [
            Block(self.norm(f"{name}.input_layernorm"), self.attention(f"{name}.self_attn", index)),
            Block(self.norm(f"{name}.post_attention_layernorm"), self.feed_forward(name, index)),
        ]

    def attention(self, name: str, index: int) -> Attention:
        size, width = self.head_size, self.heads * self.head_size
        return Attention(
            heads=self.heads,
            query=self.linear(f"{name}.q_proj", self.hidden, width),
            query_norm=self.head_norm(f"{name}.q_norm", self.heads),
            kept=self.kept(name, index),
            scale=size**-0.5,
            window=self.config.window(index),
            output=self.linear(f"{name}.o_proj", width, self.hidden),
        )

    def kept(self, name: str, index: int) -> KeysValues:
        width = self.kv_heads * self.head_size
        return KeysValues(
            heads=self.kv_heads,
            key=self.linear(f"{name}.k_proj", self.hidden, width),
            value=self.linear(f"{name}.v_proj", self.hidden, width),
            key_norm=self.head_norm(f"{name}.k_norm", self.kv_heads),
            rotary=self.rotary(index, self.head_size),
        )

    def feed_forward(self, layer: str, index: int) -> Mlp | Experts | tuple[Block, ...]:
        return self.mlp(f"{layer}.mlp", self.config.intermediate_size)

    def mlp(self, name: str, inner: int) -> Mlp:
        return Mlp(
            activation=self.config.hidden_act,
            gate=self.linear(f"{name}.gate_proj", self.hidden, inner),
            up=self.linear(f"{name}.up_proj", self.hidden, inner),
            down=self.linear(f"{name}.down_proj", inner, self.hidden),
        )

    def rotary(self, index: int, size: int) -> Rotary | None:
        """Layers that turn alike get the same object, and so share their tables."""
        rope = self.rope(index)
        takes_a_part = self.turns_a_part or rope.rope_type == "proportional"
        if rope.partial_rotary_factor != 1 and not takes_a_part:
            raise ModelError("config.json sets partial_rotary_factor, which this family lacks")
        return self._rotaries.setdefault(repr((rope, size)), rotary(rope, size))

    def rope(self, index: int) -> Rope:
        context, theta = self.config.max_position_embeddings, self.config.rope_theta
        return read_rope(self.checkpoint.config, context, rope_theta=theta)

    def head_norm(self, name: str, heads: int) -> Norm | None:
        return self.norm(name, self.head_size) if self.norms_heads else None

    def norm(self, name: str, width: int | None = None) -> Norm:
        width = width or self.hidden
        return Norm.read(self.weights, name, width, self.config.rms_norm_eps, bias=False)

    def linear(self, name: str, inputs: int, outputs: int) -> Linear:
        return Linear.read(self.weights, name, inputs, outputs, bias=self.has_bias(name))

    def has_bias(self, name: str) -> bool:
        if ".self_attn." in name:
            return self.reads_attention_bias and self.config.attention_bias
        return self.reads_mlp_bias and self.config.mlp_bias


class _Llama(Llama[Config]):
    settings = Config
    reads_mlp_bias = True


describe = _Llama.describe
