"""Gemma 4: larger heads where there is no window, late layers that borrow the keys of earlier ones,
an embedding for each layer, and experts beside the MLP."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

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
    Lookup,
    Mlp,
    Norm,
    Size,
    Step,
)
from logitree_nodes.models.families import llama, windows
from logitree_nodes.models.families.sparse import read_experts
from logitree_nodes.models.families.windows import Kind, rope_by_kind
from logitree_nodes.models.rotary import Rope
from logitree_nodes.runtime.node import ModelError

_Count = Annotated[int, msgspec.Meta(ge=0)]
_ROPES: dict[str, dict[str, Any]] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


class _Heads(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class _Config(windows.Mixed):
    vocab_size: Size = 262144
    max_position_embeddings: Size = 131072
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 30
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_activation: Activation = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    sliding_window: Size | None = 512
    final_logit_softcapping: float | None = None
    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, _Heads] | None = None  # In place of those two.
    attention_k_eq_v: bool = False
    num_kv_shared_layers: _Count = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Size = 262144
    hidden_size_per_layer_input: _Count | None = 256
    enable_moe_block: bool = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.hidden_act = self.hidden_activation

    def kind(self, index: int) -> Kind:
        return "full_attention" if index == self.num_hidden_layers - 1 else super().kind(index)

    def usually_slides(self, index: int) -> bool:
        return (index + 1) % 6 != 0

    def borrows(self, index: int) -> bool:
        return index >= self.num_hidden_layers - self.num_kv_shared_layers

    def heads_of(self, index: int) -> _Heads:
        if self.per_layer_config is not None:
            own = (y for x, y in self.per_layer_config.items() if x.isdecimal() and int(x) == index)
            return next(own, _Heads())
        if self.kind(index) == "sliding_attention":
            return _Heads()
        count = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return _Heads(self.global_head_dim, count)


class _Gemma(llama.Llama[_Config]):
    settings = _Config

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(checkpoint, weights)
        self._latest: dict[Kind, KeysValues] = {}

    def decoder(self, state_tokens: int) -> Decoder:
        rows, config = self.config.vocab_size + state_tokens, self.config
        if config.hidden_size_per_layer_input and config.vocab_size_per_layer_input < rows:
            raise ModelError(
                "the model has ids past its vocab_size_per_layer_input: a LoRA that adds tokens "
                "needs embed_tokens_per_layer in modules_to_save"
            )
        cap = config.final_logit_softcapping
        return replace(
            super().decoder(state_tokens), embedding_factor=self.hidden**0.5, logit_cap=cap
        )

    def layer(self, name: str, index: int) -> list[Step]:
        return list(self._steps(name, index))

    def _steps(self, name: str, index: int) -> Iterator[Step]:
        def norm(part: str) -> Norm:
            return self.norm(f"{name}.{part}")

        config, attention = self.config, self.attention(f"{name}.self_attn", index)
        yield Block(norm("input_layernorm"), attention, norm("post_attention_layernorm"))
        is_wide = config.use_double_wide_mlp and config.borrows(index)
        mlp: Mlp | tuple[Block, ...] = self.mlp(f"{name}.mlp", config.intermediate_size << is_wide)
        before: Norm | None = norm("pre_feedforward_layernorm")
        if config.enable_moe_block:
            dense = Block(before, mlp, norm("post_feedforward_layernorm_1"))
            sparse = Block(None, self._experts(name), norm("post_feedforward_layernorm_2"))
            before, mlp = None, (dense, sparse)
        yield Block(before, mlp, norm("post_feedforward_layernorm"))
        if width := config.hidden_size_per_layer_input:
            yield Block(None, self._lookup(name, index, width), norm("post_per_layer_input_norm"))
        yield self.weights.get(f"{name}.layer_scalar", 1)

    def attention(self, name: str, index: int) -> Attention:
        config, kind = self.config, self.config.kind(index)
        if not config.borrows(index):
            self._latest[kind] = self.kept(name, index)
        elif kind not in self._latest:
            raise ModelError(f"config.json shares the keys of {kind}, and no layer makes them")
        self.weights.skip(*(f"{name}.{x}.weight" for x in ("k_proj", "v_proj", "k_norm")))
        size = self._latest[kind].head_size
        return Attention(
            heads=self.heads,
            query=self.linear(f"{name}.q_proj", self.hidden, self.heads * size),
            query_norm=self.norm(f"{name}.q_norm", size),
            kept=self._latest[kind],
            scale=1.0,
            window=config.window(index),
            output=self.linear(f"{name}.o_proj", self.heads * size, self.hidden),
        )

    def kept(self, name: str, index: int) -> KeysValues:
        config, own, kind = self.config, self.config.heads_of(index), self.config.kind(index)
        heads, size = own.num_key_value_heads or self.kv_heads, own.head_dim or self.head_size
        values = "k_proj" if config.attention_k_eq_v and kind == "full_attention" else "v_proj"
        return KeysValues(
            heads=heads,
            key=self.linear(f"{name}.k_proj", self.hidden, heads * size),
            value=self.linear(f"{name}.{values}", self.hidden, heads * size),
            key_norm=self.norm(f"{name}.k_norm", size),
            value_norm=Norm.unscaled(size, config.rms_norm_eps),
            rotary=self.rotary(index, size),
        )

    def rope(self, index: int) -> Rope:
        kind = self.config.kind(index)
        return rope_by_kind(self, kind, _ROPES[kind])

    def _experts(self, name: str) -> Experts:
        config, weights, hidden = self.config, self.weights, self.hidden
        count, top, inner = config.num_experts, config.top_k_experts, config.moe_intermediate_size
        if not (count and top and inner):
            raise ModelError(
                "config.json lacks num_experts, top_k_experts or moe_intermediate_size"
            )
        scale = weights.get(f"{name}.router.scale", hidden)
        return Experts(
            router_norm=Norm(config.rms_norm_eps, scale).times(hidden**-0.5),
            router=self.linear(f"{name}.router.proj", hidden, count),
            top=top,
            normalised=True,
            factors=weights.get(f"{name}.router.per_expert_scale", count),
            norm=self.norm(f"{name}.pre_feedforward_layernorm_2"),
            mlps=read_experts(
                weights, f"{name}.experts", count, (hidden, inner), config.hidden_act
            ),
        )

    def _lookup(self, name: str, index: int, width: int) -> Lookup:
        """The projection is over sqrt(hidden) before its norm, and the sum over sqrt(2)."""
        config, get, own = self.config, self.weights.get, slice(index * width, (index + 1) * width)
        rows, total = config.vocab_size_per_layer_input, config.num_hidden_layers * width
        projection = get("model.per_layer_model_projection.weight", total, self.hidden, part=(own,))
        norm = self.norm("model.per_layer_projection_norm", width).times(0.5**0.5)
        return Lookup(
            activation=config.hidden_act,
            gate=self.linear(f"{name}.per_layer_input_gate", self.hidden, width),
            table=get("model.embed_tokens_per_layer.weight", rows, total, part=(slice(None), own)),
            table_factor=(width / 2) ** 0.5,
            projection=Linear(projection.transposed()),
            projection_norm=replace(norm, epsilon=norm.epsilon * self.hidden),
            down=self.linear(f"{name}.per_layer_projection", width, self.hidden),
        )


describe = _Gemma.describe
