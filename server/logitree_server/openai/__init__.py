"""OpenAI's completions API, and the tokenizer routes that vLLM serves beside it."""
