"""A small checkpoint for each kind of attention."""

from functools import partial

from tests.support import checkpoints

# Of a token's log-probability under these small models, whose random weights are large.
TOLERANCES = {"float32": 1e-4, "float16": 0.1, "bfloat16": 0.4}

_llama = partial(
    checkpoints.write_llama, hidden_size=64, num_attention_heads=4, num_hidden_layers=2
)
MODELS = {
    "rotary": partial(_llama, model_type="qwen3", head_dim=16),
    "learned": partial(checkpoints.write_gpt2, n_embd=48),
    "windowed": partial(_llama, model_type="qwen2", **checkpoints.WINDOWS),
}
