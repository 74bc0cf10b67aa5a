"""What all results have. As JSON, results are the replies of the routes, field for field."""

from collections.abc import Iterator
from itertools import repeat
from typing import Annotated, Any, Generic, SupportsIndex, TypeVar, overload

from msgspec import UNSET, Struct
from numpy.typing import NDArray

from logitree.core import arrow, display
from logitree.core.fields import about
from logitree.core.offload import while_awaited

T = TypeVar("T")

Floats = list[float] | None


class Result(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A field that does not apply is None, and is left out of the JSON."""

    i: Annotated[int, about("The request's place in the body, from 0.")]
    key: Annotated[Any, about("The request's key, if it has one.")] = UNSET  # Null is a key too.

    def _repr_html_(self) -> str | None:
        """For notebooks, which show the plain form of a result that has none."""
        return display.coloured(self)


class Candidate(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    id: Annotated[int, about("One of the likeliest tokens.")]
    token: Annotated[str | None, about("Its text, unless the request was of ids.")] = None
    logprob: Annotated[float, about("Its natural log-probability.")]


def alternatives(
    ids: NDArray[Any], logprobs: NDArray[Any], tokens: NDArray[Any] | None = None
) -> list[list[Candidate]]:
    """Of [positions, top] arrays. In pieces, since one `tolist` would keep other threads out."""
    found, arrays = [], (ids, logprobs) if tokens is None else (ids, logprobs, tokens)
    for start in while_awaited(range(0, len(ids), 64)):
        piece = (array[start : start + 64].tolist() for array in arrays)
        for own, values, *raw in zip(*piece, strict=True):
            each = zip(
                own, map(bytes.decode, raw[0]) if raw else repeat(None), values, strict=False
            )
            found.append([Candidate(id=x, token=text, logprob=y) for x, text, y in each if x >= 0])
    return found


class Verification(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The same ids under ordinary attention."""

    logprobs: Annotated[Floats, about("The `logprobs` with no part isolated.")] = None
    sum: Annotated[float | None, about("Their total.")] = None
    index: Annotated[int | None, about("The winning choice with no part isolated.")] = None
    scores: Annotated[Floats, about("The scores behind that index.")] = None
    differences: Annotated[list[float], about("The isolated values minus these.")]
    largest_difference: Annotated[float, about("The largest absolute difference.")]


class _OfAModel(Struct, frozen=True, kw_only=True):
    """By keyword, so that the positions of a subclass's own fields stay as they are."""

    model_fingerprint: Annotated[
        str,
        about(
            "Changes when the weights, the tokenizer or the precision do, and not when they are "
            "moved or built again. Empty for a repository of format 1 to 3."
        ),
    ] = ""


class Stats(_OfAModel, frozen=True):
    tokens_requested: Annotated[int, about("The tokens needed if no prefix were shared.")] = 0
    tokens_computed: Annotated[
        int,
        about("Those that were computed. A token that callers share counts for the first of them."),
    ] = 0
    forward_passes: Annotated[int, about("The passes that had work for this body.")] = 0
    seconds: Annotated[
        float, about("Time in the `logits` node, including that spent on other callers.")
    ] = 0.0

    def __add__(self, other: "Stats") -> "Stats":
        """The sum over several models has all of their fingerprints, joined by `+`."""
        models = {*self.model_fingerprint.split("+"), *other.model_fingerprint.split("+")} - {""}
        return Stats(
            self.tokens_requested + other.tokens_requested,
            self.tokens_computed + other.tokens_computed,
            self.forward_passes + other.forward_passes,
            self.seconds + other.seconds,
            model_fingerprint="+".join(sorted(models)),
        )


class Reply(Struct, Generic[T], frozen=True, omit_defaults=True):
    results: list[T]
    stats: Stats
    ignored_fields: tuple[str, ...] = ()  # So that a misspelt option does not pass unnoticed.

    def __iter__(self) -> Iterator[T]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    @overload
    def __getitem__(self, at: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, at: slice) -> list[T]: ...
    def __getitem__(self, at: SupportsIndex | slice) -> T | list[T]:
        return self.results[at]

    def to_arrow(self) -> Any:
        """A `pyarrow.Table`, with a row for each result, and a column for each field in use."""
        return arrow.table(self, self.stats.model_fingerprint)

    def _repr_html_(self) -> str | None:
        return display.all_coloured(self.results)
