"""Tokens a second on an H100, through the server, by shape and precision."""

ONE_STREAM = "one stream"

TARGETS = {
    ("qwen3-0.6b", "float16"): {
        "few-shot": 330_000,
        "endings": 400_000,
        "documents": 380_000,
        "prompts": 460_000,
        "long": 290_000,
    },
    ("qwen3-0.6b", "float32"): {
        "few-shot": 150_000,
        "endings": 150_000,
        "documents": 140_000,
        "prompts": 170_000,
        "long": 100_000,
    },
    ("llama-3.1-8b", "bfloat16"): {
        "few-shot": 42_000,
        "endings": 42_000,
        "documents": 40_000,
        "prompts": 43_000,
    },
    ("smollm2-135m", "float16"): {ONE_STREAM: 250},
}
