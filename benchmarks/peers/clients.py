"""The same requests through two of the harness's back ends, from its first call to its last."""

import time
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI

from benchmarks.tuning import Settings, best_settings

_OPTIONS = 4  # A question's requests, which `hf` answers from one input.
_SAMPLE = 16 * _OPTIONS  # It shares nothing between questions, so some stand for all.


def run(model: str, device: str, url: str, pairs: list[list[str]]) -> dict[str, float]:
    requests = [Instance("loglikelihood", {}, tuple(pair), 0) for pair in pairs]
    fresh = [Instance("loglikelihood", {}, (f"2{a}", b), 0) for a, b in pairs]  # Not yet cached.
    their_time, theirs = _through_hf(model, device, requests)
    found = {"hf": their_time}
    for size in 1, 32:
        client = LocalCompletionsAPI(base_url=f"{url}/v1/completions", batch_size=size)
        found[str(size)], ours = _timed(client, requests if size == 1 else fresh)
        if size == 1:
            differences = (abs(a - b) for a, b in zip(ours, theirs, strict=False))
            found["largest_difference"] = max(differences)
    return found


def _through_hf(model: str, device: str, requests: list[Instance]) -> tuple[float, list[float]]:
    """The time for all of the requests, and the sums of the first."""
    hf = HFLM(model, dtype="float32", device=device, logits_cache=True)

    def cost(settings: Settings) -> float:
        hf.batch_size_per_gpu = settings["batch"]
        trial = requests[: _OPTIONS * settings["batch"]]
        return _timed(hf, trial)[0] / tokens(trial)

    def tokens(some: list[Instance]) -> int:
        return sum(len(hf.tok_encode(request.args[0])) for request in some)

    hf.batch_size_per_gpu = best_settings({"batch": [1, 2, 4, 8]}, cost)["batch"]
    seconds, sums = _timed(hf, requests[:_SAMPLE])
    return seconds * tokens(requests) / tokens(requests[:_SAMPLE]), sums


def _timed(back_end: Any, requests: list[Instance]) -> tuple[float, list[float]]:
    started = time.perf_counter()
    sums = [total for total, _ in back_end.loglikelihood(requests)]
    return time.perf_counter() - started, sums
