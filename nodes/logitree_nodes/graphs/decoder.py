"""A decoder described by its weights. Each model family fills this in, and knows no ONNX."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from logitree_nodes.graphs.checkpoint import Weight, Weights
from logitree_nodes.runtime.arrays import Floats, Ints
from logitree_nodes.runtime.node import ModelError

Size = Annotated[int, msgspec.Meta(gt=0)]
Activation = Literal["gelu", "gelu_fast", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "swish"]


@dataclass(frozen=True)
class Linear:
    weight: Weight  # [inputs, outputs]
    bias: Weight | None = None

    @staticmethod
    def read(weights: Weights, name: str, inputs: int, outputs: int, *, bias: bool) -> "Linear":
        """As torch stores it, outputs first."""
        weight = weights.get(f"{name}.weight", outputs, inputs).transposed()
        return Linear(weight, weights.get(f"{name}.bias", outputs) if bias else None)

    @staticmethod
    def head(
        weights: Weights, embedding: Weight, vocabulary: int, *, tied: bool, name: str = "lm_head"
    ) -> "Linear":
        if tied and f"{name}.weight" not in weights:
            return Linear(embedding.transposed().columns(slice(vocabulary)))
        return Linear.read(weights, name, embedding.shape[1], vocabulary, bias=False)

    def columns(self, index: slice | Ints) -> "Linear":
        return Linear(self.weight.columns(index), self.bias and self.bias.columns(index))


@dataclass(frozen=True)
class Norm:
    """LayerNorm if it has a bias, and RMSNorm if not."""

    epsilon: float
    scale: Weight
    bias: Weight | None = None

    @staticmethod
    def read(weights: Weights, name: str, width: int, epsilon: float, *, bias: bool) -> "Norm":
        scale = weights.get(f"{name}.weight", width)
        return Norm(epsilon, scale, weights.get(f"{name}.bias", width) if bias else None)


@dataclass(frozen=True)
class Rotary:
    """Turns the first pairs of each head's dimensions, one for each frequency."""

    frequencies: Floats
    amplitude: float = 1.0
    interleaved: bool = False  # A pair is two neighbours, and not one from each half.


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
    query_norm: Norm | None = None  # Of each head.
    key_norm: Norm | None = None
    attention_scale: float
    window: int | None = None  # How many tokens each one sees, itself included.
    output: Linear
    parallel: bool = False  # The MLP reads the layer's input, and not what attention made of it.
    mlp_norm: Norm
    gate: Linear | None = None
    up: Linear
    down: Linear


@dataclass(frozen=True, kw_only=True)
class Decoder:
    context: int
    heads: int
    kv_heads: int
    activation: Activation
    embedding: Weight  # [vocabulary + state tokens, hidden]
    learned_positions: Weight | None = None  # [context, hidden]
    rotary: Rotary | None = None
    layers: list[Layer]
    final_norm: Norm
    head: Linear

    def __post_init__(self) -> None:
        if (width := self.layers[0].query.weight.shape[1]) % self.heads:
            raise ModelError(f"config.json has {self.heads} heads, which do not divide {width}")
