"""Granite: Llama with a multiplier for its embedding, its scores, its blocks and its logits."""

from dataclasses import replace

from logitree_nodes.models.decoder import Attention, Block, Decoder
from logitree_nodes.models.families import llama
from logitree_nodes.models.rotary import Positive


class _Config(llama.Config):
    embedding_multiplier: float = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0


class _Granite(llama.Llama[_Config]):
    settings = _Config
    reads_mlp_bias = True

    def decoder(self, state_tokens: int) -> Decoder:
        config, plain = self.config, super().decoder(state_tokens)
        factor = config.residual_multiplier
        return replace(
            plain,
            embedding_factor=config.embedding_multiplier,
            steps=[replace(x, factor=factor) if isinstance(x, Block) else x for x in plain.steps],
            final_norm=plain.final_norm.times(1 / config.logits_scaling),
        )

    def attention(self, name: str, index: int) -> Attention:
        return replace(super().attention(name, index), scale=self.config.attention_multiplier)


describe = _Granite.describe
