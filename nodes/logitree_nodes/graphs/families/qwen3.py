"""Qwen3: Qwen2 with a norm on each head of queries and keys, in place of their biases."""

from logitree_nodes.graphs.decoder import Size
from logitree_nodes.graphs.families import qwen2


class _Config(qwen2.Config):
    head_dim: Size | None = 128

    norms_heads = True

    def has_bias(self, projection: str) -> bool:
        return self.attention_bias and projection.startswith("self_attn")


describe = _Config.describe
