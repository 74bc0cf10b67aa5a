"""CTranslate2, used as well as its API allows.

`score_batch` shares nothing. Only generation can keep a prefix, and one step of it gives the logits
for continuations of one token, so those go that way.
"""

import json
import os
from functools import cache, partial
from os.path import commonprefix
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np

from benchmarks.peers.converted import converted
from benchmarks.peers.packing import Pair
from benchmarks.peers.timing import WARM_UP, batch_sizes, timed


def types(has_bfloat16: bool) -> list[str]:
    supported = ctranslate2.get_supported_compute_types("cpu")
    return [dtype for dtype in ("float32", "bfloat16") if dtype in supported]


def offer(pairs: list[Pair]) -> dict[str, Any]:
    if all(len(continuation) == 1 for _, continuation in pairs) and _prefix(pairs):
        return {"sharing": True, "settings": {}}
    return {"sharing": False, "settings": {"batch": batch_sizes(pairs)}}


def score(setup: dict[str, str], pairs: list[Pair], batch: int | None = None) -> dict[str, Any]:
    peer = _load(setup["model"], setup["dtype"], setup["scratch"])
    if batch:
        return timed(partial(peer.scored, batch), pairs)
    peer.step(prefix := _prefix(pairs), [0], cached=True)
    return timed(partial(peer.generated, prefix), pairs)


def _prefix(pairs: list[Pair]) -> list[int]:
    return commonprefix([prompt[:-1] for prompt, _ in pairs])


class _Peer:
    def __init__(self, folder: Path, dtype: str) -> None:
        self._names = json.loads((folder / "vocabulary.json").read_text(encoding="utf-8"))
        self._generator = ctranslate2.Generator(
            str(folder), compute_type=dtype, intra_threads=os.cpu_count()
        )

    def scored(self, batch: int, pairs: list[Pair]) -> list[float]:
        texts = [self._tokens(prompt + continuation) for prompt, continuation in pairs]
        results = self._generator.score_batch(texts, max_batch_size=batch, max_input_length=0)
        return [sum(r.log_probs[-len(c) :]) for r, (_, c) in zip(results, pairs, strict=True)]

    def generated(self, prefix: list[int], pairs: list[Pair]) -> list[float]:
        """Its cache cannot be emptied, so the first prompt pays for the prefix by going past it."""
        rests = dict.fromkeys(tuple(prompt[len(prefix) :]) for prompt, _ in pairs)
        rows = {rest: self.step(prefix, list(rest), cached=at > 0) for at, rest in enumerate(rests)}
        return [float(rows[tuple(p[len(prefix) :])][c[0]]) for p, c in pairs]

    def step(self, prefix: list[int], rest: list[int], *, cached: bool) -> np.ndarray:
        [result] = self._generator.generate_batch(
            [self._tokens(rest)],
            static_prompt=self._tokens(prefix),
            cache_static_prompt=cached,
            include_prompt_in_result=False,
            max_length=1,
            return_end_token=True,
            return_logits_vocab=True,
        )
        logits = np.array(result.logits[0][0], np.float64).ravel()
        logits -= logits.max()
        return logits - np.log(np.exp(logits).sum())

    def _tokens(self, ids: list[int]) -> list[str]:
        return [self._names[token] for token in ids]


@cache
def _load(model: str, dtype: str, scratch: str) -> _Peer:
    def convert(folder: Path) -> None:
        converter = ctranslate2.converters.TransformersConverter(model)
        converter.convert(str(folder), quantization="float32", force=True)

    peer = _Peer(converted(Path(scratch, "ctranslate2"), convert), dtype)
    peer.scored(1, WARM_UP)
    return peer
