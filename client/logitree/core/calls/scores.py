"""Calls to score_ids and score_text."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from logitree.core.calls.call import (
    STATS,
    Call,
    Extent,
    column,
    is_isolated,
    isolation_names,
    prompt_tensors,
)
from logitree.core.host import Tensors
from logitree.core.requests import IdsRequest, TextRequest
from logitree.core.results import Candidate, Score

R = TypeVar("R", bound=IdsRequest | TextRequest)

_SIDES = "prompt", "continuation"
_TEXTS = [
    "prompt_lengths",
    "continuation_ids",
    "continuation_lengths",
    "tokens",
    "argmax_text",
    "prompt_overlap",
]


class _ScoreCall(Call[R, Score]):
    @staticmethod
    def extent(request: R) -> Extent:
        return Extent(1, len(request.prompt), len(request.continuation), max(request.top_k, 1))

    def output_names(self) -> list[str]:
        top = ["top_ids", "top_logprobs"] if any(r.top_k for r in self.requests) else []
        return ["over_ctx", "logprobs", "argmax", "sum", *STATS, *top]

    def _score(self, outputs: Tensors, row: int, ids: NDArray[np.int64], **fields: Any) -> Score:
        request, over_ctx = self.requests[row], bool(outputs["over_ctx"][row, 0])
        if not over_ctx:
            fields["logprobs"] = outputs["logprobs"][row, : len(ids)].tolist()
            fields["argmax"] = outputs["argmax"][row, : len(ids)].tolist()
            fields["sum"] = float(outputs["sum"][row, 0])
            if "argmax_text" in outputs:
                fields["argmax_text"] = outputs["argmax_text"][row, 0].decode()
            if request.top_k:
                fields["top_logprobs"] = [_candidates(outputs, row, at) for at in range(len(ids))]
        return Score(
            i=self.start + row,
            key=request.key,
            continuation_ids=ids.tolist(),
            over_ctx=over_ctx,
            **fields,
        )


class IdsCall(_ScoreCall[IdsRequest]):
    model = "score_ids"

    def _texts_or_ids(self) -> Tensors:
        tensors: Tensors = {}
        for side in _SIDES:
            rows = [getattr(request, side) for request in self.requests]
            tensors[f"{side}_lengths"] = column([len(row) for row in rows], np.int64)
            tensors[f"{side}_ids"] = padded = np.zeros((len(rows), max(map(len, rows))), np.int64)
            for at, row in enumerate(rows):
                padded[at, : len(row)] = row
        return tensors

    def _result(self, outputs: Tensors, row: int) -> Score:
        request = self.requests[row]
        return self._score(outputs, row, request.continuation, prompt_tokens=len(request.prompt))


class TextCall(_ScoreCall[TextRequest]):
    model = "score_text"

    def output_names(self) -> list[str]:
        names = super().output_names() + isolation_names(self.requests)
        return names + _TEXTS + (["top_tokens"] if "top_ids" in names else [])

    def _texts_or_ids(self) -> Tensors:
        continuations = column([request.continuation for request in self.requests], object)
        return prompt_tensors(self.requests) | {"continuation": continuations}

    def _result(self, outputs: Tensors, row: int) -> Score:
        ids = outputs["continuation_ids"][row, : outputs["continuation_lengths"][row, 0]]
        return self._score(
            outputs,
            row,
            ids,
            prompt_tokens=int(outputs["prompt_lengths"][row, 0]),
            tokens=[token.decode() for token in outputs["tokens"][row, : len(ids)]],
            prompt_overlap=outputs["prompt_overlap"][row, 0].decode(),
            isolated=is_isolated(outputs, row),
        )


def _candidates(outputs: Tensors, row: int, at: int) -> list[Candidate]:
    ids, logprobs = outputs["top_ids"][row, at].tolist(), outputs["top_logprobs"][row, at].tolist()
    texts = outputs["top_tokens"][row, at] if "top_tokens" in outputs else None
    return [
        Candidate(id=token, token=None if texts is None else texts[rank].decode(), logprob=logprob)
        for rank, (token, logprob) in enumerate(zip(ids, logprobs, strict=True))
        if token >= 0
    ]
