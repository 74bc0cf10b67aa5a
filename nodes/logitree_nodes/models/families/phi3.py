"""Phi-3 and Phi-4: Llama with fused projections, a part of each head turned, and LongRoPE."""

from logitree_nodes.models.decoder import Linear, Size
from logitree_nodes.models.families import llama, windows
from logitree_nodes.models.rotary import Rope, nested_rope, read_rope


class _Config(windows.Uniform):
    vocab_size: Size = 32064
    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size = 4096
    hidden_size: Size = 3072
    intermediate_size: Size = 8192
    rms_norm_eps: float = 1e-5


class _Phi(llama.Llama[_Config]):
    settings = _Config
    turns_a_part = True
    reads_attention_bias = False

    def linear(self, name: str, inputs: int, outputs: int) -> Linear:
        module, _, part = name.rpartition(".")
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        if part in ("gate_proj", "up_proj"):
            fused, total, start = "gate_up_proj", 2 * outputs, outputs * (part == "up_proj")
        elif part in (starts := {"q_proj": 0, "k_proj": queries, "v_proj": queries + keys}):
            fused, total, start = "qkv_proj", queries + 2 * keys, starts[part]
        else:
            return super().linear(name, inputs, outputs)
        own, tensor = slice(start, start + outputs), f"{module}.{fused}.weight"
        module, get = tensor.removesuffix(".weight"), self.weights.get
        has_bias = self.weights.has_new_bias(module)
        bias = get(f"{module}.bias", total, part=(own,)) if has_bias else None
        return Linear(get(tensor, total, inputs, part=(own,)).transposed(), bias)

    def rope(self, index: int) -> Rope:
        config, nested = self.config, nested_rope(self.checkpoint.config)
        if nested.get("rope_type", nested.get("type")) in ("su", "yarn"):  # Its earlier names.
            nested["rope_type"] = "longrope"
        nested["original_max_position_embeddings"] = config.original_max_position_embeddings
        renamed = self.checkpoint.config | {"rope_scaling": nested}
        return read_rope(renamed, config.max_position_embeddings)


describe = _Phi.describe
