"""Qwen3 with experts, in all its layers or in some."""

from logitree_nodes.models.decoder import Experts, Mlp, Size
from logitree_nodes.models.families import llama
from logitree_nodes.models.families.sparse import ALIASES, routed


class _Config(llama.Config):
    vocab_size: Size = 151936
    max_position_embeddings: Size = 32768
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: Size = 24
    num_key_value_heads: Size | None = 4
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    moe_intermediate_size: Size = 768
    num_experts: int = 128
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def is_sparse(self, index: int) -> bool:
        is_due = self.num_experts > 0 and (index + 1) % self.decoder_sparse_step == 0
        return is_due and index not in (self.mlp_only_layers or ())


class _Qwen(llama.Llama[_Config]):
    settings, aliases = _Config, ALIASES
    norms_heads = True

    def feed_forward(self, layer: str, index: int) -> Mlp | Experts:
        config, name = self.config, f"{layer}.mlp"
        if not config.is_sparse(index):
            return self.mlp(name, config.intermediate_size)
        sizes, top = (config.num_experts, config.moe_intermediate_size), config.num_experts_per_tok
        return routed(self, name, *sizes, top=top, normalised=config.norm_topk_prob)


describe = _Qwen.describe
