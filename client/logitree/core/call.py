"""Requests as the tensors of one call to a model, and its outputs as results.

A request's field travels in the input of its name, and a result's in the output of its name.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from operator import attrgetter
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from msgspec.inspect import CollectionType
from numpy.typing import DTypeLike, NDArray

from logitree.core.fields import ANY, FLAG, IDS, TEXT, TEXTS, Field, declared
from logitree.core.fingerprints import FINGERPRINT
from logitree.core.host import Tensors
from logitree.core.offload import while_awaited
from logitree.core.requests import Prompted, Request
from logitree.core.results import Reply, Result, Stats

R = TypeVar("R", bound=Request)

_DEEPER = "top_logprobs", "candidate_logprobs"  # These have a dimension more.
_PIECE = 1 << 20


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
class Call(ABC, Generic[R]):
    """Consecutive requests of one kind. Each subclass is a route."""

    path: ClassVar[str]
    example: ClassVar[str]  # Of a request, as JSON.
    model: ClassVar[str]
    request: ClassVar[type[Request]]
    result: ClassVar[type[Result]]
    reply: ClassVar[type[Reply[Any]]]
    outputs: ClassVar[tuple[str, ...]]  # The first is all that a dry run asks for.

    start: int
    requests: Sequence[R]

    @staticmethod
    @abstractmethod
    def extent(request: R) -> Extent: ...

    @cached_property
    def size(self) -> int:
        """About how many values it takes to pack and unpack."""
        return sum(self.extent(request).cells for request in self.requests)

    def inputs(self) -> Tensors:
        """An option is sent only if it is used, so a repository that lacks it serves the rest."""
        tensors: Tensors = {}
        fields, read = _sent(self.request)
        for field, values in zip(fields, zip(*map(read, self.requests), strict=True), strict=True):
            if values.count(field.default) < len(values):
                tensors |= to_tensors(field, values)
        forms = self._forms
        for name in {name for name, _ in forms}:
            tensors[name] = to_column([raw if own == name else b"" for own, raw in forms], object)
        return tensors

    def output_names(self) -> list[str]:
        """`isolated` only where it can be true, since a repository of format 1 lacks it."""
        has_parts = any(name != "prompt" for name, _ in self._forms)
        return [*self.outputs, *Stats.__struct_fields__, *["isolated"] * has_parts]

    def results(self, outputs: Tensors) -> list[Any]:
        return [
            self.result(i=self.start + row, key=request.key, **self._fields(outputs, row))
            for row, request in enumerate(while_awaited(self.requests))
        ]

    def _fields(self, outputs: Tensors, row: int, length: int = 0) -> dict[str, Any]:
        """Those of a result that outputs hold as they are. A list has `length` items."""
        fields = {}
        for name, is_list, is_text in self._layout:
            array = outputs[name]
            if is_list:
                values = array[row, :length].tolist()
                fields[name] = [x.decode() for x in values] if is_text else values
            else:
                fields[name] = array.item(row, 0).decode() if is_text else array.item(row, 0)
        return fields

    @cached_property
    def _layout(self) -> list[tuple[str, bool, bool]]:
        return _layout(self.result, tuple(self.output_names()))

    @cached_property
    def _forms(self) -> list[tuple[str, bytes]]:
        return [request.form for request in self.requests if isinstance(request, Prompted)]


def read_stats(outputs: Tensors) -> Stats:
    """Token counts come per row. Passes and time are the whole call's, repeated in each row."""
    return Stats(
        int(outputs["tokens_requested"].sum()),
        int(outputs["tokens_computed"].sum()),
        int(outputs["forward_passes"][0, 0]),
        float(outputs["seconds"][0, 0]),
        model_fingerprint=outputs[FINGERPRINT][0, 0].decode() if FINGERPRINT in outputs else "",
    )


def utf8_size(text: str) -> int:
    """With no copy of the whole, which for the longest would hold up other callers."""
    if text.isascii():
        return len(text)
    return sum(len(text[at : at + _PIECE].encode()) for at in range(0, len(text), _PIECE))


def to_column(values: Sequence[object], dtype: DTypeLike) -> NDArray[Any]:
    return np.array(values, dtype).reshape(-1, 1)


@cache
def _sent(kind: type[Request]) -> tuple[list[Field], Callable[[Request], tuple[Any, ...]]]:
    """The fields that are tensors, and a way to read them all."""
    fields = [x for x in declared(kind).values() if x.kind is not ANY and x.name != "verify"]
    return fields, attrgetter(*(field.name for field in fields))


@cache
def _layout(result: type[Result], outputs: tuple[str, ...]) -> list[tuple[str, bool, bool]]:
    """Of the fields that outputs hold as they are: whether each is a list, and whether of text."""
    return [
        (name, isinstance(x.types[0], CollectionType), x.kind in (TEXT, TEXTS))
        for name, x in declared(result).items()
        if name in outputs and name not in _DEEPER
    ]


def to_tensors(field: Field, values: Sequence[Any]) -> Tensors:
    name, kind = field.name, field.kind
    if kind is FLAG and field.default is None:
        return {name: to_column([-1 if value is None else value for value in values], np.int8)}
    if kind is TEXT:
        return {name: to_column([(value or "").encode() for value in values], object)}
    if kind not in (IDS, TEXTS):
        return {name: to_column([0 if value is None else value for value in values], kind.dtype)}
    values = [() if row is None else row for row in values]
    lengths, filler = list(map(len, values)), int(name.endswith("_mask")) if kind is IDS else b""
    padded = np.full((len(values), max(*lengths, 1)), filler, kind.dtype)
    for target, row in zip(padded, values, strict=True):
        target[: len(row)] = row if kind is IDS else [text.encode() for text in row]
    if not name.endswith("_ids"):
        return {name: padded}
    return {name: padded, name.replace("_ids", "_lengths"): to_column(lengths, np.int64)}
