"""The same requests through two of the harness's back ends, from its first call to its last."""

import time
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI


def run(model: str, device: str, url: str, pairs: list[list[str]]) -> dict[str, float]:
    requests = [Instance("loglikelihood", {}, tuple(pair), 0) for pair in pairs]
    fresh = [Instance("loglikelihood", {}, (f"2{a}", b), 0) for a, b in pairs]  # Not yet cached.

    def timed(back_end: Any, requests: list[Instance]) -> tuple[float, list[float]]:
        started = time.perf_counter()
        sums = [total for total, _ in back_end.loglikelihood(requests)]
        return time.perf_counter() - started, sums

    hf, sample = HFLM(model, dtype="float32", device=device, logits_cache=True), {}
    for size in 1, 1, 2, 4, 8:  # The first is a warm-up.
        hf.batch_size_per_gpu = size
        sample[size], _ = timed(hf, requests[:32])
    hf.batch_size_per_gpu = min(sample, key=sample.__getitem__)
    their_time, theirs = timed(hf, requests)
    found = {"hf": their_time}
    for size in 1, 32:
        client = LocalCompletionsAPI(base_url=f"{url}/v1/completions", batch_size=size)
        found[str(size)], ours = timed(client, requests if size == 1 else fresh)
        if size == 1:
            found["largest_difference"] = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    return found
