"""The sums behind a summary. They are stored with the run, so a resumed one counts every row."""

from collections.abc import Iterator, Mapping
from heapq import nsmallest
from typing import TypeVar

import msgspec

from logitree import Perplexity, Score, Stats
from logitree_cli.jobs.outcomes import Outcome
from logitree_cli.jobs.requests.items import Item
from logitree_cli.jobs.summary.spread import Spread
from logitree_cli.jobs.summary.sums import Sums

MOST_UNUSED = 50  # Names that are kept, since every row may have others.


class Figures(msgspec.Struct, frozen=True):
    """Of all the rows, or of one group's."""

    rows: int = 0
    over_ctx: int = 0
    ties: int = 0
    sums: dict[str, Sums] = {}

    def __add__(self, other: "Figures") -> "Figures":
        return Figures(
            self.rows + other.rows,
            self.over_ctx + other.over_ctx,
            self.ties + other.ties,
            _added(self.sums, other.sums),
        )


class Tally(msgspec.Struct, frozen=True):
    whole: Figures = Figures()
    groups: dict[str, Figures] = {}
    generated: int = 0  # Tokens.
    stats: Stats = Stats()
    unused: frozenset[str] = frozenset()
    spread: Spread = Spread()
    dropped: int = 0  # Rows that were scored, and are not between the bounds.
    rejected: int = 0  # Bad rows, which count in nothing else.

    @property
    def rows(self) -> int:
        return self.whole.rows

    @property
    def read(self) -> int:
        return self.rows + self.rejected

    @staticmethod
    def of(item: Item, outcome: Outcome, *, is_kept: bool = True) -> "Tally":
        over_ctx = getattr(result := outcome.result, "over_ctx", False)
        sums = {} if over_ctx else dict(_sums(item, outcome))
        own = Figures(1, int(over_ctx), int(outcome.margin == 0), sums)
        generated = result.token_count if hasattr(result, "finish_reason") else 0
        groups = {} if item.group is None else {item.group: own}
        unused, spread = frozenset(item.unused), Spread.of(outcome.perplexity)
        return Tally(own, groups, generated, Stats(), unused, spread, int(not is_kept))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.whole + other.whole,
            _added(self.groups, other.groups),
            self.generated + other.generated,
            self.stats + other.stats,
            frozenset(nsmallest(MOST_UNUSED, self.unused | other.unused)),
            self.spread + other.spread,
            self.dropped + other.dropped,
            self.rejected + other.rejected,
        )


def _sums(item: Item, outcome: Outcome) -> Iterator[tuple[str, Sums]]:
    result, question = outcome.result, item.question
    if isinstance(result, Score) and result.sum is not None:
        yield "sum", Sums.of(result.sum)
        yield "per_token", Sums.of(result.sum, len(result.continuation_ids))
        if not getattr(result, "turns", None):
            yield "greedy_accuracy", Sums.of(result.argmax == result.continuation_ids)
    if isinstance(result, Perplexity):
        yield "per_token", Sums.of(result.sum, result.token_count)
        yield "per_byte", Sums.of(result.sum, len(question.requests[0].text.encode()))
    if outcome.correct is not None:
        yield (
            (name := "win_rate" if question.is_preference else "accuracy"),
            Sums.of(outcome.correct),
        )
        own = {question.method: outcome.correct} if outcome.by_method else {}
        for method, correct in (own | outcome.by_method).items():
            yield f"{name}_{method}", Sums.of(correct)
    if outcome.margin is not None:
        yield "margin", Sums.of(outcome.margin)


_T = TypeVar("_T", Sums, Figures)


def _added(first: Mapping[str, _T], second: Mapping[str, _T]) -> dict[str, _T]:
    return {
        **first,
        **{name: first[name] + x if name in first else x for name, x in second.items()},
    }
