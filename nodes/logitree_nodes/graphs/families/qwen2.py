"""Qwen2 and 2.5: Llama with biased queries, keys and values, and a window in some layers."""

from typing import Literal

from logitree_nodes.graphs.decoder import Size
from logitree_nodes.graphs.families import llama


class Config(llama.Config):
    vocab_size: Size = 151936
    max_position_embeddings: Size = 32768
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28  # Despite its name, how many layers come before the windows start.
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")

    def has_bias(self, projection: str) -> bool:
        return projection in ("self_attn.q", "self_attn.k", "self_attn.v")

    def window(self, layer: int) -> int | None:
        slides = layer >= self.max_window_layers
        if self.layer_types:
            slides = self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if self.use_sliding_window and slides else None


describe = Config.describe
