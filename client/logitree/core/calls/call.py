"""What all calls have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from logitree.core.host import Tensors
from logitree.core.requests import ChoiceRequest, TextRequest
from logitree.core.results import Stats

R = TypeVar("R")
Result = TypeVar("Result")

STATS = ["tokens_requested", "tokens_computed", "forward_passes", "seconds"]

_OPTIONS: list[tuple[str, object, DTypeLike]] = [
    ("temperature", 1.0, np.float64),
    ("top_k", 0, np.int64),
    ("cache", True, bool),
    ("cache_salt", b"", object),
    ("boundary", b"joint", object),
    ("add_bos", None, np.int8),
    ("window", 0, np.int64),
    ("stride", 0, np.int64),
    ("isolate", True, bool),
    ("method", b"sum", object),
]


class Extent(NamedTuple):
    """The padded tensors that requests need. A text's bytes stand in for its tokens."""

    rows: int
    prompt: int
    continuation: int
    top: int

    @property
    def cells(self) -> int:
        return self.rows * (self.prompt + self.continuation * self.top)


@dataclass(frozen=True)
class Call(ABC, Generic[R, Result]):
    """Consecutive requests of one kind."""

    model: ClassVar[str]

    start: int
    requests: Sequence[R]

    @staticmethod
    @abstractmethod
    def extent(request: R) -> Extent: ...

    @abstractmethod
    def output_names(self) -> list[str]:
        """The first is all that a dry run asks for."""

    @abstractmethod
    def _texts_or_ids(self) -> Tensors: ...

    @abstractmethod
    def _result(self, outputs: Tensors, row: int) -> Result: ...

    @cached_property
    def size(self) -> int:
        """About how many values it takes to pack and unpack."""
        return sum(self.extent(request).cells for request in self.requests)

    def inputs(self) -> Tensors:
        tensors = self._texts_or_ids()
        for name, default, dtype in _OPTIONS:
            values = [getattr(request, name, default) for request in self.requests]
            if any(value != default for value in values):
                tensors[name] = column([-1 if value is None else value for value in values], dtype)
        return tensors

    def results(self, outputs: Tensors) -> list[Result]:
        return [self._result(outputs, row) for row in range(len(self.requests))]


def read_stats(outputs: Tensors) -> Stats:
    """Token counts come per row. Passes and time are the whole call's, repeated in each row."""
    return Stats(
        int(outputs["tokens_requested"].sum()),
        int(outputs["tokens_computed"].sum()),
        int(outputs["forward_passes"][0, 0]),
        float(outputs["seconds"][0, 0]),
    )


def prompt_tensors(requests: Sequence[TextRequest] | Sequence[ChoiceRequest]) -> Tensors:
    return {
        form: column([r.prompt if r.form == form else b"" for r in requests], object)
        for form in {request.form for request in requests}
    }


def isolation_names(requests: Sequence[TextRequest] | Sequence[ChoiceRequest]) -> list[str]:
    """Only where it can be true, since a repository of format 1 has no such output."""
    return ["isolated"] if any(request.form != "prompt" for request in requests) else []


def is_isolated(outputs: Tensors, row: int) -> bool:
    return "isolated" in outputs and bool(outputs["isolated"][row, 0])


def column(values: Sequence[object], dtype: DTypeLike) -> NDArray[Any]:
    return np.array(values, dtype).reshape(-1, 1)
