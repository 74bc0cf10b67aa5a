"""Qwen3: Qwen2 with a norm on each head of queries and keys, in place of their biases."""

from logitree_nodes.models.decoder import Size
from logitree_nodes.models.families import llama, qwen2


class _Config(qwen2.Config):
    head_dim: Size | None = 128


class _Qwen3(llama.Llama[_Config]):
    settings = _Config
    norms_heads = True


describe = _Qwen3.describe
