"""A query and its documents as rows for the `rerank` model, and their scores in order."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from logitree.core.answers import run
from logitree.core.errors import InvalidRequestError, TooLargeError
from logitree.core.fields import TEXT, about, declared, plain
from logitree.core.host import Infer
from logitree.core.offload import offload, while_awaited
from logitree.core.requests import CacheOptions, Count
from logitree.core.results import Reply
from logitree.core.routes.rerank import Judged, Method, PairRequest, Relevance

Document = str | Mapping[str, Any]


class RerankRequest(Judged, kw_only=True):
    query: Annotated[str | dict[str, Any], about("A text, or an object with a `text`.")]
    top_n: Annotated[
        Count | None, about("How many of the best to list. By default, or with 0, all.")
    ] = None
    rank_fields: Annotated[
        list[str] | None, about("The fields to read of a document that is an object, for `text`.")
    ] = None

    def __post_init__(self) -> None:
        for name, least in ("top_n", 0), ("max_tokens_per_doc", 1):
            if (count := getattr(self, name)) is not None and count < least:
                raise InvalidRequestError(f"{name} must be {least} or more, not {count}")
        for name in "template", "instruction", "yes_label", "no_label":
            if getattr(self, name) == "":
                raise InvalidRequestError(f"{name} is empty: leave it out for the usual one")


class RerankOptions(CacheOptions, total=False):
    top_n: int
    rank_fields: Sequence[str]
    method: Method
    template: str
    instruction: str
    yes_label: str
    no_label: str
    truncate: bool
    max_tokens_per_doc: int
    truncation_direction: Literal["right", "left"]


class Ranked(Struct, frozen=True):
    index: int  # Its place among the documents.
    relevance_score: float
    raw_score: float
    truncated: bool
    document: Any  # As it was given.


class Ranking(Reply[Ranked], frozen=True):
    """Best first. All but `results` is about every document, whatever `top_n` is."""

    method: str | None = None
    truncated: tuple[int, ...] = ()
    token_count: int = 0


async def rank(
    infer: Infer, asked: RerankRequest, documents: object, name: str = "documents"
) -> Ranking:
    if not isinstance(listed := plain(name, documents), list | tuple):
        raise InvalidRequestError(f"{name} must be a list, not {reprlib.repr(listed)}")
    size = sum(len(x) if isinstance(x, str) else 512 for x in listed) + 64 * len(listed)
    pairs = await offload(size, lambda: _pairs(asked, listed, name))
    try:
        found, stats = await run(infer, pairs)
    except (InvalidRequestError, TooLargeError) as error:
        raise _renamed(error, name) from None
    best = sorted(found, key=_order)[: asked.top_n or None]
    return Ranking(
        [Ranked(x.i, x.relevance_score, x.raw_score, x.truncated, listed[x.i]) for x in best],
        stats,
        method=found[0].method_used if found else None,
        truncated=tuple(x.i for x in found if x.truncated),
        token_count=sum(x.token_count for x in found),
    )


def _pairs(asked: RerankRequest, documents: Sequence[object], name: str) -> list[PairRequest]:
    shared = {field: getattr(asked, field) for field in declared(Judged)}
    shared["query"] = _text("query", asked.query)
    fields = {field: at for at, field in enumerate(dict.fromkeys(asked.rank_fields or ()))}
    return [
        PairRequest(document=_text(f"{name}[{at}]", document, fields), **shared)
        for at, document in enumerate(while_awaited(documents))
    ]


def _text(name: str, value: object, fields: Mapping[str, int] | None = None) -> str:
    """`fields` are those to read, each with its place in the text."""
    if not isinstance(value, Mapping):
        return str(TEXT.read(name, value))
    if not fields:
        if "text" not in value:
            raise InvalidRequestError(
                f"{name} has no text, only {reprlib.repr(list(value))}: add it, or for a document "
                "name the fields to read in rank_fields"
            )
        return str(TEXT.read(f"{name}.text", value["text"]))
    if not (held := [x for x in value if x in fields and value[x] is not None]):
        raise InvalidRequestError(f"{name} has none of the rank_fields, {reprlib.repr([*fields])}")
    held.sort(key=fields.__getitem__)
    return "\n".join(f"{x}: {_written(f'{name}.{x[:100]}', value[x])}" for x in held)


def _written(name: str, value: object) -> str:
    if isinstance(value, str):
        return _text(name, value)
    try:
        return msgspec.json.encode(plain(name, value)).decode()
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{name} cannot be written as JSON: {error}") from None


def _order(found: Relevance) -> float:
    """By the raw score, which still differs where the other has rounded to 0 or 1."""
    return math.inf if math.isnan(found.raw_score) else -found.raw_score


def _renamed(error: InvalidRequestError | TooLargeError, name: str) -> Exception:
    """The nodes name a row, also when the fault is in what all rows share."""
    if error.index is None:
        return error
    cause, own = error.cause, f"{name}[{error.index}]"
    if cause.startswith("the document "):
        return type(error)(cause.replace("the document", own, 1))
    return type(error)(f"{own}: {cause}" if error.index else cause)
