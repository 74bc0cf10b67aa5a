"""/choose"""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta

from logitree.core.call import Call, Extent
from logitree.core.errors import InvalidRequestError
from logitree.core.fields import about
from logitree.core.host import Tensors
from logitree.core.requests import Continued, ContinuedOptions, Text
from logitree.core.results import Floats, Reply, Result, Verification

_Method = Literal["sum", "per_token", "per_char", "pmi", "greedy"]
_NUMBER = re.compile(r"\s*[-+]?([0-9]{1,99}(\.[0-9]+)?|\.[0-9]+)\s*")


class ChoiceRequest(Continued, kw_only=True):
    """Has either prompt or messages."""

    choices: Annotated[
        list[Text], Meta(min_length=1), about("Mind their leading spaces.", flag=True)
    ]
    method: Annotated[_Method, about("How a choice is scored.", flag=True)] = "sum"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.choices:
            raise InvalidRequestError("choices is empty")
        if "" in self.choices:
            raise InvalidRequestError(f"choices[{self.choices.index('')}] is empty")


class ChoiceOptions(ContinuedOptions, total=False):
    method: _Method


class Choice(Result, frozen=True, kw_only=True):
    index: Annotated[
        int | None, about("Of the first choice with the highest score, if any is above -inf.")
    ] = None
    choice: Annotated[str | None, about("The text at that index.")] = None
    scores: Annotated[Floats, about("One for each choice.")] = None
    probabilities: Annotated[Floats, about("The softmax of the scores.")] = None
    over_ctx: Annotated[bool, about("If true, a choice does not fit, and those four are absent.")]
    prompt_overlap: Annotated[str, about("The end of the prompt that the scored tokens cover.")]
    isolated: Annotated[bool, about("True if some part attended to itself alone.")] = False
    verification: Annotated[Verification | None, about("With `verify`.")] = None
    expected: Annotated[
        float | None, about("If every choice is a number: their mean under `probabilities`.")
    ] = None


def expected(choices: Sequence[str], probabilities: Sequence[float]) -> float | None:
    if not all(map(_NUMBER.fullmatch, choices)):
        return None
    return math.fsum(float(x) * p for x, p in zip(choices, probabilities, strict=True))


class Choices(Reply[Choice], frozen=True):
    pass


class ChoiceCall(Call[ChoiceRequest]):
    """Pick a choice"""

    path, model, request, result, reply = "/choose", "choose", ChoiceRequest, Choice, Choices
    example = '{"prompt": "The capital of France is", "choices": [" Paris"]}'
    outputs = "over_ctx", "index", "scores", "probabilities", "prompt_overlap"

    @staticmethod
    def extent(request: ChoiceRequest) -> Extent:
        count, longest = len(request.choices), max(len(x.encode()) for x in request.choices)
        rows = count * (1 + (request.method == "pmi"))
        # An older repository's top is up to the count wide, and may fill 16 times a call's cells.
        top = -(-min(count, 1024) // 16) * (request.method == "greedy")
        return Extent(rows, len(request.form[1]), longest, max(top, 1))

    def _fields(self, outputs: Tensors, row: int, length: int = 0) -> dict[str, Any]:
        fields = super()._fields(outputs, row, len(choices := self.requests[row].choices))
        if fields["over_ctx"]:
            fields |= {"scores": None, "probabilities": None}
        if (index := fields["index"]) < 0:
            return fields | {"index": None}
        fields["expected"] = expected(choices, fields["probabilities"])
        return fields | {"choice": choices[index].encode().decode()}  # Not the caller's subclass.
