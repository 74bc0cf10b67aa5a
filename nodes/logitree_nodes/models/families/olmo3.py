"""OLMo 3: OLMo 2 with a window in three layers of four, and RoPE scaled only in the others."""

from logitree_nodes.models.decoder import Size
from logitree_nodes.models.families import olmo2, windows
from logitree_nodes.models.rotary import Rope


class _Config(windows.Mixed):
    vocab_size: Size = 50304
    rms_norm_eps: float = 1e-5
    rope_theta: float | None = 5e5

    def usually_slides(self, index: int) -> bool:
        return (index + 1) % 4 != 0


class _Olmo3(olmo2.Olmo[_Config]):
    settings = _Config

    def rope(self, index: int) -> Rope:
        usual = {"rope_theta": self.config.rope_theta}
        return windows.rope_by_kind(self, self.config.kind(index), usual)


describe = _Olmo3.describe
