"""Mistral: Llama with a sliding window in every layer, and never a bias."""

from logitree_nodes.graphs.decoder import Size
from logitree_nodes.graphs.families import llama


class _Config(llama.Config):
    max_position_embeddings: Size = 131072
    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    sliding_window: Size | None = 4096
    layer_types: list[str] | None = None

    def __post_init__(self) -> None:
        if self.layer_types is not None:
            raise ValueError("layer_types makes it a Ministral model: export that to ONNX")


class _Mistral(llama.Llama[_Config]):
    settings = _Config

    def has_bias(self, name: str) -> bool:
        return False

    def window(self, index: int) -> int | None:
        return self.config.sliding_window


describe = _Mistral.describe
