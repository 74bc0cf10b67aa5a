"""lm-evaluation-harness's `hf` back end, with its logits cache on."""

from functools import cache, partial
from typing import Any

from lm_eval.models.huggingface import HFLM

from benchmarks.peers.packing import Pair
from benchmarks.peers.timing import WARM_UP, batch_sizes, timed


def types(has_bfloat16: bool) -> list[str]:
    return ["float32", "bfloat16"] if has_bfloat16 else ["float32"]


def offer(pairs: list[Pair]) -> dict[str, Any]:
    return {"sharing": False, "settings": {"batch": batch_sizes(pairs)}}


def score(setup: dict[str, str], pairs: list[Pair], batch: int) -> dict[str, Any]:
    harness = _load(setup["model"], setup["dtype"], setup["device"])
    harness.batch_size_per_gpu = batch
    return timed(partial(_sums, harness), pairs)


@cache
def _load(model: str, dtype: str, device: str) -> HFLM:
    harness = HFLM(model, dtype=dtype, device=device, logits_cache=True)
    _sums(harness, WARM_UP)
    return harness


def _sums(harness: HFLM, pairs: list[Pair]) -> list[float]:
    # What `loglikelihood` calls once it has tokenized, so that all score the same ids.
    requests = [(("", str(at)), *pair) for at, pair in enumerate(pairs)]
    return [total for total, _ in harness._loglikelihood_tokens(requests, disable_tqdm=True)]
