"""Qwen3: Qwen2 with a norm on each head of queries and keys, in place of their biases."""

from logitree_nodes.graphs.decoder import Size
from logitree_nodes.graphs.families import qwen2


class _Config(qwen2.Config):
    head_dim: Size | None = 128


class _Qwen3(qwen2.Qwen2[_Config]):
    settings = _Config
    norms_heads = True

    def has_bias(self, name: str) -> bool:
        return self.config.attention_bias and ".self_attn." in name


describe = _Qwen3.describe
