"""Mistral and Ministral: Llama with a sliding window in every layer or in some, and no bias."""

from logitree_nodes.models.decoder import Size
from logitree_nodes.models.families import llama, windows


class _Config(windows.Mixed):
    max_position_embeddings: Size = 131072
    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8


class _Mistral(llama.Llama[_Config]):
    settings = _Config
    reads_attention_bias = False


describe = _Mistral.describe
