"""Qwen2 and 2.5: Llama with biased queries, keys and values, and a window in some layers."""

from typing import Literal, TypeVar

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


C = TypeVar("C", bound=Config)


class Qwen2(llama.Llama[C]):
    def has_bias(self, name: str) -> bool:
        return name.endswith(("q_proj", "k_proj", "v_proj"))

    def window(self, index: int) -> int | None:
        config = self.config
        slides = index >= config.max_window_layers
        if config.layer_types:
            slides = config.layer_types[index] == "sliding_attention"
        return config.sliding_window if config.use_sliding_window and slides else None


class _Qwen2(Qwen2[Config]):
    settings = Config


describe = _Qwen2.describe
