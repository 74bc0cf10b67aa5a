"""Mixtral: Mistral with experts."""

from logitree_nodes.models.decoder import Experts, Size
from logitree_nodes.models.families import llama, windows
from logitree_nodes.models.families.sparse import ALIASES, routed


class _Config(windows.Uniform):
    max_position_embeddings: Size = 131072
    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    rms_norm_eps: float = 1e-5
    rope_theta: float | None = 1e6
    num_experts: Size = 8
    num_experts_per_tok: Size = 2


class _Mixtral(llama.Llama[_Config]):
    settings, aliases = _Config, ALIASES
    reads_attention_bias = False

    def feed_forward(self, layer: str, index: int) -> Experts:
        """transformers calls the module `mlp`, and saves it under either name."""
        config = self.config
        module = "mlp" if f"{layer}.mlp.gate.weight" in self.weights else "block_sparse_moe"
        sizes, top = (config.num_experts, config.intermediate_size), config.num_experts_per_tok
        return routed(self, f"{layer}.{module}", *sizes, top=top, parts=("w1", "w3", "w2"))


describe = _Mixtral.describe
