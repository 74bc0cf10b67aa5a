"""Calls to choose."""

from typing import Any

import numpy as np

from logitree.core.calls.call import (
    STATS,
    Call,
    Extent,
    is_isolated,
    isolation_names,
    prompt_tensors,
)
from logitree.core.host import Tensors
from logitree.core.requests import ChoiceRequest
from logitree.core.results import Choice


class ChoiceCall(Call[ChoiceRequest, Choice]):
    model = "choose"

    @staticmethod
    def extent(request: ChoiceRequest) -> Extent:
        count, longest = len(request.choices), max(map(len, request.choices))
        rows, top = count * (1 + (request.method == b"pmi")), count * (request.method == b"greedy")
        return Extent(rows, len(request.prompt), longest, max(top, 1))

    def output_names(self) -> list[str]:
        names = ["over_ctx", "index", "scores", "probabilities", "prompt_overlap", *STATS]
        return names + isolation_names(self.requests)

    def _texts_or_ids(self) -> Tensors:
        width = max(len(request.choices) for request in self.requests)
        choices = [r.choices + [b""] * (width - len(r.choices)) for r in self.requests]
        return prompt_tensors(self.requests) | {"choices": np.array(choices, object)}

    def _result(self, outputs: Tensors, row: int) -> Choice:
        request, fields = self.requests[row], dict[str, Any]()
        if not (over_ctx := bool(outputs["over_ctx"][row, 0])):
            for name in ("scores", "probabilities"):
                fields[name] = outputs[name][row, : len(request.choices)].tolist()
        if (index := int(outputs["index"][row, 0])) >= 0:
            fields |= {"index": index, "choice": request.choices[index].decode()}
        fields["isolated"] = is_isolated(outputs, row)
        overlap = outputs["prompt_overlap"][row, 0].decode()
        return Choice(
            i=self.start + row, key=request.key, over_ctx=over_ctx, prompt_overlap=overlap, **fields
        )
