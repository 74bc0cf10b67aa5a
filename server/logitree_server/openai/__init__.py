"""OpenAI's completions and chat APIs, and the tokenizer routes that vLLM serves beside them."""
