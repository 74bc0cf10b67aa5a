"""transformers' `generate`, greedy, with its cache."""

import time
from functools import cache

import torch
from transformers import AutoModelForCausalLM

_load = cache(AutoModelForCausalLM.from_pretrained)


def run(model: str, device: str, prompt: list[int], tokens: int) -> float:
    loaded = _load(model, dtype="float32").to(device)
    ids = torch.tensor([prompt], device=device)

    def seconds(count: int) -> float:
        started = time.perf_counter()
        with torch.inference_mode():
            loaded.generate(ids, min_new_tokens=count, max_new_tokens=count, do_sample=False).cpu()
        return time.perf_counter() - started

    seconds(8)
    return seconds(tokens)
