"""transformers in float64, which the errors are measured against."""

from functools import lru_cache

import torch
from transformers import AutoModelForCausalLM

from benchmarks.peers.packing import Pair


def run(model: str, pairs: list[Pair]) -> list[float]:
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float64)

    @lru_cache(maxsize=1)
    @torch.no_grad()
    def logprobs(ids: tuple[int, ...], rows: int) -> torch.Tensor:
        return network(torch.tensor([ids]), logits_to_keep=rows).logits[0].log_softmax(-1)

    return [float(logprobs((*p, *c[:-1]), len(c))[range(len(c)), c].sum()) for p, c in pairs]
