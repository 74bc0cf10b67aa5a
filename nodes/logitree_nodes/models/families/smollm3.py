"""SmolLM3: Llama with no positions in some layers."""

from logitree_nodes.models.decoder import Rotary, Size
from logitree_nodes.models.families import llama, windows


class _Config(windows.Mixed):
    vocab_size: Size = 128256
    max_position_embeddings: Size = 32768
    hidden_size: Size = 2048
    num_hidden_layers: Size = 36
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    rope_theta: float | None = 2e6
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    sliding_window: Size | None = None
    no_rope_layers: list[int] | None = None  # Despite its name, 1 for a layer that has RoPE.
    no_rope_layer_interval: Size = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers must have num_hidden_layers entries")

    def turns(self, index: int) -> bool:
        if self.no_rope_layers:
            return bool(self.no_rope_layers[index])
        return (index + 1) % self.no_rope_layer_interval != 0

    def usually_slides(self, index: int) -> bool:
        return self.use_sliding_window and not self.turns(index)


class _SmolLM(llama.Llama[_Config]):
    settings = _Config
    reads_mlp_bias = True

    def rotary(self, index: int, size: int) -> Rotary | None:
        return super().rotary(index, size) if self.config.turns(index) else None


describe = _SmolLM.describe
