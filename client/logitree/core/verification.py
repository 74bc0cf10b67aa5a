"""`verify`: the same ids again under ordinary attention, and how far the two results differ."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from logitree.core.requests import ChoiceRequest, Request, TextRequest
from logitree.core.results import Choice, Score, Verification


def requests(asked: Sequence[Request], results: Sequence[Score | Choice]) -> dict[int, Request]:
    """Those to send again, by their place."""
    return {
        at: replace(request, isolate=False)
        for at, (request, result) in enumerate(zip(asked, results, strict=True))
        if isinstance(request, TextRequest | ChoiceRequest)
        and request.verify
        and not result.over_ctx
    }


def compared(result: Score | Choice, ordinary: Score | Choice) -> Score | Choice:
    values, total = ("logprobs", "sum") if isinstance(result, Score) else ("scores", "index")
    theirs: dict[str, Any] = {name: getattr(ordinary, name) for name in (values, total)}
    with np.errstate(invalid="ignore"):
        differences = np.subtract(getattr(result, values), theirs[values])
    found = Verification(
        **theirs, differences=differences.tolist(), largest_difference=float(abs(differences).max())
    )
    return msgspec.structs.replace(result, verification=found)
