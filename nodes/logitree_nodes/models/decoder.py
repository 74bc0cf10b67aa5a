"""A decoder described by its weights. Each model family fills this in, and knows no ONNX."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, TypeVar

import msgspec
import numpy as np

from logitree_nodes.models.checkpoint import Weight, Weights
from logitree_nodes.runtime.arrays import Floats, Ints
from logitree_nodes.runtime.node import ModelError

T = TypeVar("T")
Size = Annotated[int, msgspec.Meta(gt=0)]
Activation = Literal["gelu", "gelu_fast", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "swish"]

_WITHOUT_BIAS = re.compile(r"\.(experts\.|router\.|gate$)")  # The experts' operator has none.


@dataclass(frozen=True)
class Linear:
    weight: Weight  # [inputs, outputs]
    bias: Weight | None = None

    @staticmethod
    def read(weights: Weights, name: str, inputs: int, outputs: int, *, bias: bool) -> "Linear":
        """As torch stores it, outputs first."""
        weight = weights.get(f"{name}.weight", outputs, inputs).transposed()
        bias = bias or (weights.has_new_bias(name) and not _WITHOUT_BIAS.search(name))
        return Linear(weight, weights.get(f"{name}.bias", outputs) if bias else None)

    @staticmethod
    def head(
        weights: Weights, embedding: Weight, vocabulary: int, *, tied: bool, name: str = "lm_head"
    ) -> "Linear":
        if tied and f"{name}.weight" not in weights:
            return Linear(embedding.transposed().columns(slice(vocabulary)))
        return Linear.read(weights, name, embedding.shape[1], vocabulary, bias=False)

    @property
    def width(self) -> int:
        return self.weight.shape[1]

    def columns(self, index: slice | Ints) -> "Linear":
        return Linear(self.weight.columns(index), self.bias and self.bias.columns(index))


@dataclass(frozen=True)
class Norm:
    """LayerNorm if it has a bias, and RMSNorm if not. A wider row is normed head by head."""

    epsilon: float
    scale: Weight
    bias: Weight | None = None

    @staticmethod
    def read(weights: Weights, name: str, width: int, epsilon: float, *, bias: bool) -> "Norm":
        scale = weights.get(f"{name}.weight", width)
        return Norm(epsilon, scale, weights.get(f"{name}.bias", width) if bias else None)

    @staticmethod
    def unscaled(width: int, epsilon: float) -> "Norm":
        return Norm(epsilon, Weight("ones", (width,), lambda: np.ones(width, np.float32)))

    def plus_one(self) -> "Norm":
        """For a checkpoint that stores how far each scale is from 1."""
        return replace(self, scale=self.scale.mapped(lambda scale: scale + 1))

    def times(self, factor: float) -> "Norm":
        scale, bias = (x and x.mapped(lambda y: y * factor) for x in (self.scale, self.bias))
        return Norm(self.epsilon, scale or self.scale, bias)


@dataclass(frozen=True, eq=False)
class Rotary:
    """Turns the first pairs of each head's dimensions, one for each frequency."""

    frequencies: Floats
    amplitude: float = 1.0
    interleaved: bool = False  # A pair is two neighbours, and not one from each half.
    # LongRoPE turns all of a sequence otherwise if it is longer than this.
    short_context: int = 0
    long_frequencies: Floats | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class KeysValues:
    """What attention keeps of a token. Of several layers that have the same, the first makes it."""

    heads: int
    key: Linear
    value: Linear
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    rotary: Rotary | None = None  # For the queries too.

    @property
    def head_size(self) -> int:
        return self.key.width // self.heads


@dataclass(frozen=True, kw_only=True, eq=False)
class Attention:
    heads: int
    query: Linear
    query_norm: Norm | None = None
    query_factors: Weight | None = None  # [context, 1], by position.
    kept: KeysValues
    scale: float
    cap: float | None = None  # A score becomes cap * tanh(score / cap).
    window: int | None = None  # How many tokens each one sees, itself included.
    valve: Linear | None = None  # Its sigmoid multiplies what goes into the output.
    output: Linear

    def __post_init__(self) -> None:
        if (width := self.query.width) % self.heads:
            raise ModelError(f"config.json has {self.heads} heads, which do not divide {width}")
        if self.heads % self.kept.heads:
            raise ModelError("num_attention_heads is not a multiple of num_key_value_heads")


@dataclass(frozen=True, kw_only=True, eq=False)
class Recurrence:
    """A short convolution, and then the gated delta rule (Yang, Kautz and Hatamizadeh 2025)."""

    key_heads: int
    heads: int
    inputs: Linear  # Queries, keys and values, side by side.
    taps: Weight  # [tokens, width of the inputs], the oldest token's first.
    decay: Linear  # With the next two, a state shrinks by exp(-exp(speed) * softplus(this + bias)).
    decay_speed: Weight
    decay_bias: Weight
    rate: Linear  # Its sigmoid is how much of a value is learnt.
    norm: Norm
    gate: Linear
    output: Linear

    @property
    def value_size(self) -> int:
        return self.gate.width // self.heads

    @property
    def key_size(self) -> int:
        return (self.inputs.width - self.gate.width) // (2 * self.key_heads)


@dataclass(frozen=True, kw_only=True, eq=False)
class Mlp:
    activation: Activation
    gate: Linear | None = None
    up: Linear
    valve: Linear | None = None  # As attention's.
    down: Linear


@dataclass(frozen=True, kw_only=True, eq=False)
class Experts:
    """Each token goes through the `top` that its router likes best, weighted by its softmax."""

    router_norm: Norm | None = None
    router: Linear
    top: int
    normalised: bool  # The weights of the chosen sum to 1.
    factors: Weight | None = None  # Of each expert's weight.
    norm: Norm | None = None
    mlps: Sequence[Mlp]  # Gated, alike in shape, and without biases.

    def __post_init__(self) -> None:
        if self.top > len(self.mlps):
            raise ModelError(f"config.json chooses {self.top} experts of {len(self.mlps)}")


@dataclass(frozen=True, kw_only=True, eq=False)
class Lookup:
    """An MLP that gates a vector of the token itself: a table's row plus its embedding."""

    activation: Activation
    gate: Linear
    table: Weight  # [vocabulary, width]
    table_factor: float
    projection: Linear
    projection_norm: Norm
    down: Linear


@dataclass(frozen=True, eq=False)
class Block:
    """Adds to the residual stream. A body of several blocks is the sum of what those would add."""

    before: Norm | None
    body: "Attention | Recurrence | Mlp | Experts | Lookup | tuple[Block, ...]"
    after: Norm | None = None
    factor: float = 1.0


Step = Block | Norm | Weight
"""A norm replaces the stream, and a weight multiplies it."""


@dataclass(frozen=True, kw_only=True)
class Decoder:
    context: int
    embedding: Weight  # [vocabulary + state tokens, hidden]
    embedding_factor: float = 1.0
    learned_positions: Weight | None = None  # [context, hidden]
    steps: Sequence[Step]
    final_norm: Norm
    head: Linear
    logit_cap: float | None = None  # As attention's.

    def __post_init__(self) -> None:
        if not self.kept:
            raise ModelError("config.json has no layer with attention")

    @property
    def kept(self) -> list[KeysValues]:
        return list(dict.fromkeys(each.kept for each in bodies(self.steps, Attention)))

    @property
    def recurrences(self) -> list[Recurrence]:
        return list(bodies(self.steps, Recurrence))

    @property
    def short_context(self) -> int:
        """0 if no sequence can be so long that it is turned otherwise."""
        limit = max((each.rotary.short_context for each in self.kept if each.rotary), default=0)
        return limit if limit < self.context else 0


def bodies(steps: Sequence[Step], kind: type[T]) -> Iterator[T]:
    for body in (step.body for step in steps if isinstance(step, Block)):
        if isinstance(body, tuple):
            yield from bodies(body, kind)
        elif isinstance(body, kind):
            yield body
