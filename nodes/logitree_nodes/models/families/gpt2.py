"""GPT-2: learned positions, LayerNorm, and weights stored as [inputs, outputs]."""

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

ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class _Config(msgspec.Struct):
    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: Size = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: Activation = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True


def describe(checkpoint: Checkpoint, weights: Weights, state_tokens: int) -> Decoder:
    config = checkpoint.settings(_Config, aliases=ALIASES)
    hidden, inner = config.n_embd, config.n_inner or 4 * config.n_embd
    epsilon = config.layer_norm_epsilon

    def linear(name: str, inputs: int, outputs: int) -> Linear:
        weight = weights.get(f"transformer.{name}.weight", inputs, outputs)
        return Linear(weight, weights.get(f"transformer.{name}.bias", outputs))

    def norm(name: str) -> Norm:
        return Norm.read(weights, f"transformer.{name}", hidden, epsilon, bias=True)

    def layer(index: int) -> list[Block]:
        fused = linear(f"h.{index}.attn.c_attn", hidden, 3 * hidden)
        scale = (hidden // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        query, key, value = (fused.columns(slice(x * hidden, (x + 1) * hidden)) for x in range(3))
        attention = Attention(
            heads=config.n_head,
            query=query,
            kept=KeysValues(heads=config.n_head, key=key, value=value),
            scale=scale / (index + 1 if config.scale_attn_by_inverse_layer_idx else 1),
            output=linear(f"h.{index}.attn.c_proj", hidden, hidden),
        )
        mlp = Mlp(
            activation=config.activation_function,
            up=linear(f"h.{index}.mlp.c_fc", hidden, inner),
            down=linear(f"h.{index}.mlp.c_proj", inner, hidden),
        )
        return [Block(norm(f"h.{index}.ln_1"), attention), Block(norm(f"h.{index}.ln_2"), mlp)]

    embedding = weights.get("transformer.wte.weight", config.vocab_size + state_tokens, hidden)
    return Decoder(
        context=config.n_positions,
        embedding=embedding,
        learned_positions=weights.get("transformer.wpe.weight", config.n_positions, hidden),
        steps=[block for index in range(config.n_layer) for block in layer(index)],
        final_norm=norm("ln_f"),
        head=Linear.head(weights, embedding, config.vocab_size, tied=config.tie_word_embeddings),
    )
