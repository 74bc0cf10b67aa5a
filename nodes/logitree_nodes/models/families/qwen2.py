"""Qwen2 and 2.5: Llama with biased queries, keys and values, and a window in some layers."""

from logitree_nodes.models.decoder import Size
from logitree_nodes.models.families import llama, windows


class Config(windows.Mixed):
    vocab_size: Size = 151936
    max_position_embeddings: Size = 32768
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    use_sliding_window: bool = False
    max_window_layers: int = 28  # Despite its name, how many layers come before the windows start.

    def usually_slides(self, index: int) -> bool:
        return index >= self.max_window_layers

    def window(self, index: int) -> int | None:
        return super().window(index) if self.use_sliding_window else None


class _Qwen2(llama.Llama[Config]):
    settings = Config

    def has_bias(self, name: str) -> bool:
        return name.endswith(("q_proj", "k_proj", "v_proj"))


describe = _Qwen2.describe
