"""GPT-J: attention and the MLP side by side behind one norm, and interleaved rotary positions."""

from dataclasses import replace

import msgspec

from logitree_nodes.models.checkpoint import Checkpoint, Weights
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
from logitree_nodes.models.families.gpt2 import ALIASES
from logitree_nodes.models.rotary import Rope, rotary
from logitree_nodes.runtime.node import ModelError


class _Config(msgspec.Struct):
    vocab_size: Size = 50400
    n_positions: Size = 2048
    n_embd: Size = 4096
    n_layer: Size = 28
    n_head: Size = 16
    rotary_dim: Size = 64
    n_inner: Size | None = None
    activation_function: Activation = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = False


def describe(checkpoint: Checkpoint, weights: Weights, state_tokens: int) -> Decoder:
    config = checkpoint.settings(_Config, aliases=ALIASES)
    hidden, inner = config.n_embd, config.n_inner or 4 * config.n_embd
    if config.rotary_dim > (head_size := hidden // config.n_head):
        raise ModelError(f"config.json has a rotary_dim above the size of a head, {head_size}")
    turn = replace(rotary(Rope(), config.rotary_dim), interleaved=True)

    def norm(name: str) -> Norm:
        return Norm.read(weights, name, hidden, config.layer_norm_epsilon, bias=True)

    def layer(name: str) -> Block:
        query, key, value, output = (
            Linear.read(weights, f"{name}.attn.{part}_proj", hidden, hidden, bias=False)
            for part in ("q", "k", "v", "out")
        )
        attention = Attention(
            heads=config.n_head,
            query=query,
            kept=KeysValues(heads=config.n_head, key=key, value=value, rotary=turn),
            scale=head_size**-0.5,
            output=output,
        )
        mlp = Mlp(
            activation=config.activation_function,
            up=Linear.read(weights, f"{name}.mlp.fc_in", hidden, inner, bias=True),
            down=Linear.read(weights, f"{name}.mlp.fc_out", inner, hidden, bias=True),
        )
        return Block(norm(f"{name}.ln_1"), (Block(None, attention), Block(None, mlp)))

    embedding = weights.get("transformer.wte.weight", config.vocab_size + state_tokens, hidden)
    head = Linear.head(weights, embedding, config.vocab_size, tied=config.tie_word_embeddings)
    return Decoder(
        context=config.n_positions,
        embedding=embedding,
        steps=[layer(f"transformer.h.{index}") for index in range(config.n_layer)],
        final_norm=norm("transformer.ln_f"),
        head=replace(head, bias=weights.get("lm_head.bias", config.vocab_size)),
    )
