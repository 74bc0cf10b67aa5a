"""GPT-2: learned positions, LayerNorm, and weights stored as [inputs, outputs]."""

import msgspec

from logitree_nodes.graphs.checkpoint import Checkpoint, Weights
from logitree_nodes.graphs.decoder import Activation, Decoder, Layer, Linear, Norm, Size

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

    def layer(index: int) -> Layer:
        fused = linear(f"h.{index}.attn.c_attn", hidden, 3 * hidden)
        scale = (hidden // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        return Layer(
            attention_norm=norm(f"h.{index}.ln_1"),
            query=fused.columns(slice(hidden)),
            key=fused.columns(slice(hidden, 2 * hidden)),
            value=fused.columns(slice(2 * hidden, None)),
            attention_scale=scale / (index + 1 if config.scale_attn_by_inverse_layer_idx else 1),
            output=linear(f"h.{index}.attn.c_proj", hidden, hidden),
            mlp_norm=norm(f"h.{index}.ln_2"),
            up=linear(f"h.{index}.mlp.c_fc", hidden, inner),
            down=linear(f"h.{index}.mlp.c_proj", inner, hidden),
        )

    embedding = weights.get("transformer.wte.weight", config.vocab_size + state_tokens, hidden)
    return Decoder(
        context=config.n_positions,
        heads=config.n_head,
        kv_heads=config.n_head,
        activation=config.activation_function,
        embedding=embedding,
        learned_positions=weights.get("transformer.wpe.weight", config.n_positions, hidden),
        layers=[layer(index) for index in range(config.n_layer)],
        final_norm=norm("ln_f"),
        head=Linear.head(weights, embedding, config.vocab_size, tied=config.tie_word_embeddings),
    )
