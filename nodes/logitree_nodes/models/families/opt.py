"""OPT: learned positions and LayerNorm. The 350m model norms the stream after each block, and has
a narrower embedding."""

from dataclasses import replace

import msgspec
import numpy as np

from logitree_nodes.models.checkpoint import Checkpoint, Weight, Weights
from logitree_nodes.models.decoder import (
    Activation,
    Attention,
    Block,
    Decoder,
    KeysValues,
    Linear,
    Mlp,
    Norm,
    Size,
)

_ROOT, _EPSILON = "model.decoder", 1e-5
_UNUSED_POSITIONS = 2


class _Config(msgspec.Struct):
    vocab_size: Size = 50272
    max_position_embeddings: Size = 2048
    hidden_size: Size = 768
    word_embed_proj_dim: Size | None = None
    ffn_dim: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    activation_function: Activation = "relu"
    do_layer_norm_before: bool = True
    _remove_final_layer_norm: bool = False
    enable_bias: bool = True
    layer_norm_elementwise_affine: bool = True
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        if self.do_layer_norm_before and self._remove_final_layer_norm:
            raise ValueError("_remove_final_layer_norm is set: export that model to ONNX")


def describe(checkpoint: Checkpoint, weights: Weights, state_tokens: int) -> Decoder:
    config = checkpoint.settings(_Config)
    hidden, heads = config.hidden_size, config.num_attention_heads

    def linear(name: str, inputs: int = hidden, outputs: int = hidden) -> Linear:
        return Linear.read(weights, f"{_ROOT}.{name}", inputs, outputs, bias=config.enable_bias)

    def norm(name: str) -> Norm:
        if config.layer_norm_elementwise_affine:
            return Norm.read(weights, f"{_ROOT}.{name}", hidden, _EPSILON, bias=True)
        plain = Norm.unscaled(hidden, _EPSILON)
        return replace(plain, bias=plain.scale.mapped(np.zeros_like))

    def layer(name: str) -> list[tuple[Norm, Attention | Mlp]]:
        query, key, value, output = (
            linear(f"{name}.self_attn.{part}_proj") for part in ("q", "k", "v", "out")
        )
        kept, scale = KeysValues(heads=heads, key=key, value=value), (hidden / heads) ** -0.5
        attention = Attention(heads=heads, query=query, kept=kept, scale=scale, output=output)
        mlp = Mlp(
            activation=config.activation_function,
            up=linear(f"{name}.fc1", outputs=config.ffn_dim),
            down=linear(f"{name}.fc2", inputs=config.ffn_dim),
        )
        first, second = norm(f"{name}.self_attn_layer_norm"), norm(f"{name}.final_layer_norm")
        return [(first, attention), (second, mlp)]

    parts = [part for index in range(config.num_hidden_layers) for part in layer(f"layers.{index}")]
    steps: list[Block | Norm]
    if config.do_layer_norm_before:
        steps, last = [Block(*part) for part in parts], norm("final_layer_norm")
    else:
        steps = [step for after, body in parts for step in (Block(None, body), after)][:-1]
        last = parts[-1][0]
    embedding, head = _ends(config, weights, state_tokens)
    context = config.max_position_embeddings
    rows, used = context + _UNUSED_POSITIONS, (slice(_UNUSED_POSITIONS, None),)
    return Decoder(
        context=context,
        embedding=embedding,
        learned_positions=weights.get(f"{_ROOT}.embed_positions.weight", rows, hidden, part=used),
        steps=steps,
        final_norm=last,
        head=head,
    )


def _ends(config: _Config, weights: Weights, state_tokens: int) -> tuple[Weight, Linear]:
    """The embedding and the head, each with any projection folded in."""
    hidden, vocabulary = config.hidden_size, config.vocab_size
    width = config.word_embed_proj_dim or hidden
    embedding = weights.get(f"{_ROOT}.embed_tokens.weight", vocabulary + state_tokens, width)
    head = Linear.head(weights, embedding, vocabulary, tied=config.tie_word_embeddings)
    if width == hidden:
        return embedding, head
    inward = weights.get(f"{_ROOT}.project_in.weight", hidden, width).transposed()
    outward = weights.get(f"{_ROOT}.project_out.weight", width, hidden).transposed()
    return _product(embedding, inward), Linear(_product(outward, head.weight))


def _product(left: Weight, right: Weight) -> Weight:
    """Summed in float64, so that its float32 bits hardly depend on the machine's BLAS."""
    product = left.mapped(lambda matrix: matrix.astype(np.float64) @ right.load())
    return replace(product, shape=(left.shape[0], right.shape[1]))
