"""What the calls return. As JSON these are the replies of the routes, field for field."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec


class Candidate(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: int
    token: str | None = None  # For text requests.
    logprob: float


class Verification(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The same ids under ordinary attention. A score has the first two, and a choice the next."""

    logprobs: list[float] | None = None
    sum: float | None = None
    index: int | None = None
    scores: list[float] | None = None
    differences: list[float]  # The result's `logprobs` or `scores`, less these.
    largest_difference: float  # In size.


class Score(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One request's result. A field that does not apply is None, and is left out of the JSON."""

    i: int
    key: Any = msgspec.UNSET  # Not None, since null is a key like any other.
    prompt_tokens: int
    continuation_ids: list[int]
    over_ctx: bool
    logprobs: list[float] | None = None
    argmax: list[int] | None = None
    sum: float | None = None
    tokens: list[str] | None = None
    argmax_text: str | None = None
    prompt_overlap: str | None = None
    top_logprobs: list[list[Candidate]] | None = None
    isolated: bool = False  # Some part attended to itself alone.
    verification: Verification | None = None


class Stats(msgspec.Struct, frozen=True):
    tokens_requested: int = 0
    tokens_computed: int = 0
    forward_passes: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Stats") -> "Stats":
        return Stats(*(getattr(self, n) + getattr(other, n) for n in Stats.__struct_fields__))


class GenerationStats(Stats, frozen=True):
    shared_passes: int = 0  # Those of its passes that served other generations too.


class Scores(msgspec.Struct, frozen=True, omit_defaults=True):
    results: list[Score]
    stats: Stats
    ignored_fields: tuple[str, ...] = ()  # So that a misspelt option does not pass unnoticed.

    def __iter__(self) -> Iterator[Score]:
        return iter(self.results)


class Choice(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`index` and `choice` are None if the request is `over_ctx`, or no option is possible."""

    i: int
    key: Any = msgspec.UNSET
    index: int | None = None
    choice: str | None = None
    scores: list[float] | None = None
    probabilities: list[float] | None = None
    over_ctx: bool
    prompt_overlap: str
    isolated: bool = False
    verification: Verification | None = None


class Choices(msgspec.Struct, frozen=True, omit_defaults=True):
    results: list[Choice]
    stats: Stats
    ignored_fields: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[Choice]:
        return iter(self.results)


class Perplexity(msgspec.Struct, frozen=True, kw_only=True):
    """A text with no tokens has NaN for the last two."""

    i: int
    key: Any = msgspec.UNSET
    sum: float
    token_count: int
    perplexity: float
    bits_per_byte: float


class Perplexities(msgspec.Struct, frozen=True, omit_defaults=True):
    results: list[Perplexity]
    stats: Stats
    ignored_fields: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[Perplexity]:
        return iter(self.results)


class Token(msgspec.Struct, frozen=True, omit_defaults=True):
    id: int
    text: str
    logprob: float | None  # The model's own, before any sampling option. None if not finite.
    special: bool
    top_logprobs: list[Candidate] | None = None


class Generation(msgspec.Struct, frozen=True):
    """A whole generation, or one piece of a stream. Only the last piece has more than its token."""

    text: str
    tokens: list[Token]
    finish_reason: Literal["length", "eos_token", "stop_sequence"] | None = None
    prompt_tokens: int | None = None
    stats: GenerationStats | None = None
    isolated: bool = False


class ApiChoice(msgspec.Struct, frozen=True, kw_only=True):
    index: int
    choice: str
    calls: int
    prompt_tokens: int | None  # Over all the calls, or None if the API does not report it.
    completion_tokens: int | None
    guessed: bool  # The model wrote no valid character at some point, so the first option stood in.
