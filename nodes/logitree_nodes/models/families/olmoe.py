"""OLMoE: Llama with experts, and a norm over all the heads of queries and keys."""

from logitree_nodes.models.decoder import Experts, Norm, Size
from logitree_nodes.models.families import llama
from logitree_nodes.models.families.sparse import ALIASES, routed


class _Config(llama.Config):
    vocab_size: Size = 50304
    max_position_embeddings: Size = 4096
    hidden_size: Size = 2048
    intermediate_size: Size = 2048
    num_hidden_layers: Size = 16
    num_attention_heads: Size = 16
    rms_norm_eps: float = 1e-5
    num_experts: Size = 64
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    clip_qkv: None = None  # No operator clips.


class _Olmoe(llama.Llama[_Config]):
    settings, aliases = _Config, ALIASES

    def feed_forward(self, layer: str, index: int) -> Experts:
        config = self.config
        sizes, top = (config.num_experts, config.intermediate_size), config.num_experts_per_tok
        return routed(self, f"{layer}.mlp", *sizes, top=top, normalised=config.norm_topk_prob)

    def head_norm(self, name: str, heads: int) -> Norm:
        return self.norm(name, heads * self.head_size)


describe = _Olmoe.describe
