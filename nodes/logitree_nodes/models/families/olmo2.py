"""OLMo 2: Llama with its norms after each block, and one over all the heads of queries and keys."""

from logitree_nodes.models.decoder import Block, Norm, Size
from logitree_nodes.models.families import llama


class _Config(llama.Config):
    vocab_size: Size = 50304
    rms_norm_eps: float = 1e-5


class Olmo(llama.Llama[llama.C]):
    def layer(self, name: str, index: int) -> list[Block]:
        attention, mlp = self.attention(f"{name}.self_attn", index), self.feed_forward(name, index)
        return [
            Block(None, attention, self.norm(f"{name}.post_attention_layernorm")),
            Block(None, mlp, self.norm(f"{name}.post_feedforward_layernorm")),
        ]

    def head_norm(self, name: str, heads: int) -> Norm:
        return self.norm(name, heads * self.head_size)


class _Olmo2(Olmo[_Config]):
    settings = _Config


describe = _Olmo2.describe
