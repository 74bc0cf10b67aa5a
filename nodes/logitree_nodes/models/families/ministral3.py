"""Ministral 3: Mistral with YaRN, and queries that grow with each original context gone by."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from logitree_nodes.models.checkpoint import Weight
from logitree_nodes.models.checkpoint.files import typed
from logitree_nodes.models.decoder import Attention, Size
from logitree_nodes.models.families import llama, windows
from logitree_nodes.models.rotary import Rope, nested_rope, read_rope
from logitree_nodes.runtime.arrays import Floats

_USUAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "llama_4_scaling_beta": 0.1}
_USUAL_ROPE |= {"original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1}


class _Config(windows.Uniform):
    vocab_size: Size = 131072
    max_position_embeddings: Size = 262144
    intermediate_size: Size = 14336
    num_hidden_layers: Size = 34
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    rms_norm_eps: float = 1e-5


class _Growth(msgspec.Struct):
    llama_4_scaling_beta: float | None = None


class _Ministral(llama.Llama[_Config]):
    settings = _Config
    reads_attention_bias = False

    def attention(self, name: str, index: int) -> Attention:
        return replace(super().attention(name, index), query_factors=self._query_factors)

    def rope(self, index: int) -> Rope:
        nested = self._nested() | {"llama_4_scaling_beta": None}
        context = self.config.max_position_embeddings
        return read_rope(self.checkpoint.config | {"rope_scaling": nested}, context)

    def _nested(self) -> dict[str, Any]:
        return nested_rope(self.checkpoint.config) or _USUAL_ROPE

    @cached_property
    def _query_factors(self) -> Weight | None:
        context = self.config.max_position_embeddings
        original = self.rope(0).original_max_position_embeddings
        if not (beta := typed(self._nested(), _Growth, "config.json").llama_4_scaling_beta):
            return None

        def load() -> Floats:
            gone = np.arange(context)[:, None] // original
            return np.asarray(1 + beta * np.log1p(gone), np.float32)

        return Weight("query_factors", (context, 1), load)


describe = _Ministral.describe
