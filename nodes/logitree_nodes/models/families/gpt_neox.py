"""GPT-NeoX and Pythia: queries, keys and values fused head by head, and a part of each turned."""

import msgspec
import numpy as np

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
from logitree_nodes.models.rotary import read_rope, rotary


class _Config(msgspec.Struct):
    vocab_size: Size = 50432
    max_position_embeddings: Size = 2048
    hidden_size: Size = 6144
    intermediate_size: Size = 24576
    num_hidden_layers: Size = 44
    num_attention_heads: Size = 64
    hidden_act: Activation = "gelu"
    layer_norm_eps: float = 1e-5
    rotary_emb_base: float = 10000.0
    rotary_pct: float = 0.25
    use_parallel_residual: bool = True
    attention_bias: bool = True
    tie_word_embeddings: bool = False


def describe(checkpoint: Checkpoint, weights: Weights, state_tokens: int) -> Decoder:
    config = checkpoint.settings(_Config)
    hidden, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    rope = read_rope(
        checkpoint.config,
        config.max_position_embeddings,
        rope_theta=config.rotary_emb_base,
        partial_rotary_factor=config.rotary_pct,
    )
    turn = rotary(rope, hidden // heads)

    def norm(name: str) -> Norm:
        return Norm.read(weights, name, hidden, config.layer_norm_eps, bias=True)

    def layer(name: str) -> list[Block]:
        bias, attention = config.attention_bias, f"{name}.attention"
        fused = Linear.read(weights, f"{attention}.query_key_value", hidden, 3 * hidden, bias=bias)
        role = np.arange(3 * hidden) // (hidden // heads) % 3
        query, key, value = (fused.columns(np.flatnonzero(role == at)) for at in range(3))
        mixer = Attention(
            heads=heads,
            query=query,
            kept=KeysValues(heads=heads, key=key, value=value, rotary=turn),
            scale=(hidden // heads) ** -0.5,
            output=Linear.read(weights, f"{attention}.dense", hidden, hidden, bias=bias),
        )
        mlp = Mlp(
            activation=config.hidden_act,
            up=Linear.read(weights, f"{name}.mlp.dense_h_to_4h", hidden, inner, bias=True),
            down=Linear.read(weights, f"{name}.mlp.dense_4h_to_h", inner, hidden, bias=True),
        )
        first = Block(norm(f"{name}.input_layernorm"), mixer)
        second = Block(norm(f"{name}.post_attention_layernorm"), mlp)
        return [Block(None, (first, second))] if config.use_parallel_residual else [first, second]

    names = (f"gpt_neox.layers.{index}" for index in range(config.num_hidden_layers))
    embedding = weights.get("gpt_neox.embed_in.weight", config.vocab_size + state_tokens, hidden)
    head = "lm_head" if "lm_head.weight" in weights else "embed_out"
    return Decoder(
        context=config.max_position_embeddings,
        embedding=embedding,
        steps=[block for name in names for block in layer(name)],
        final_norm=norm("gpt_neox.final_layer_norm"),
        head=Linear.head(
            weights, embedding, config.vocab_size, tied=config.tie_word_embeddings, name=head
        ),
    )
