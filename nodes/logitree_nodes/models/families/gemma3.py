"""Gemma 3: Gemma 2 with a norm on each head in place of its caps, and a RoPE for each kind of
layer."""

from logitree_nodes.models.decoder import Size
from logitree_nodes.models.families import gemma2
from logitree_nodes.models.families.windows import rope_by_kind
from logitree_nodes.models.rotary import Positive, Rope


class _Config(gemma2.Config):
    vocab_size: Size = 262208
    max_position_embeddings: Size = 131072
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Size = 6
    rope_theta: float | None = 1e6
    rope_local_base_freq: float = 1e4

    def __post_init__(self) -> None:
        super().__post_init__()
        self.attn_logit_softcapping = None  # transformers has the setting, and never applies it.

    def usually_slides(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0


class _Gemma3(gemma2.Gemma[_Config]):
    settings = _Config
    norms_heads = True

    def rope(self, index: int) -> Rope:
        config, kind = self.config, self.config.kind(index)
        theta = config.rope_theta if kind == "full_attention" else config.rope_local_base_freq
        return rope_by_kind(self, kind, {"rope_theta": theta})


describe = _Gemma3.describe
