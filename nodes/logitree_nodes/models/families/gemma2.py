"""Gemma 2: a norm on both sides of each block, soft caps, and a window in every other layer."""

from dataclasses import replace
from typing import TypeVar

from logitree_nodes.models.decoder import Activation, Attention, Block, Decoder, Norm, Size
from logitree_nodes.models.families import llama, windows
from logitree_nodes.models.rotary import Positive


class Config(windows.Mixed):
    vocab_size: Size = 256000
    max_position_embeddings: Size = 8192
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_activation: Activation = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.hidden_act = self.hidden_activation

    def usually_slides(self, index: int) -> bool:
        return index % 2 == 0


C = TypeVar("C", bound=Config)


class Gemma(llama.Llama[C]):
    def decoder(self, state_tokens: int) -> Decoder:
        plain, cap = super().decoder(state_tokens), self.config.final_logit_softcapping
        return replace(plain, embedding_factor=self.hidden**0.5, logit_cap=cap)

    def layer(self, name: str, index: int) -> list[Block]:
        def norm(part: str) -> Norm:
            return self.norm(f"{name}.{part}_layernorm")

        attention, mlp = self.attention(f"{name}.self_attn", index), self.feed_forward(name, index)
        return [
            Block(norm("input"), attention, norm("post_attention")),
            Block(norm("pre_feedforward"), mlp, norm("post_feedforward")),
        ]

    def attention(self, name: str, index: int) -> Attention:
        scale, cap = self.config.query_pre_attn_scalar**-0.5, self.config.attn_logit_softcapping
        return replace(super().attention(name, index), scale=scale, cap=cap)

    def norm(self, name: str, width: int | None = None) -> Norm:
        return super().norm(name, width).plus_one()


class _Gemma2(Gemma[Config]):
    settings = Config


describe = _Gemma2.describe
