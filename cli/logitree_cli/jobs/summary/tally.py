"""The sums behind a summary. They are stored with the run, so a resumed one counts every row."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from heapq import nsmallest
from itertools import chain, starmap
from typing import NamedTuple, TypeVar

import msgspec

from logitree import Choice, Divergence, Perplexity, Score, Stats
from logitree_cli.jobs.outcomes import Outcome
from logitree_cli.jobs.requests.items import Item
from logitree_cli.jobs.summary import moved
from logitree_cli.jobs.summary.spread import Spread
from logitree_cli.jobs.summary.sums import Sums

MOST_UNUSED = 50  # Names that are kept, since every row may have others.
BINS = [f"confidence_{at}" for at in range(10)]  # By the winner's probability, in tenths.


class Counted(NamedTuple):
    item: Item
    outcome: Outcome
    is_kept: bool


class Figures(msgspec.Struct, frozen=True):
    """Of all the rows, or of one group's."""

    rows: int = 0
    over_ctx: int = 0
    ties: int = 0
    sums: dict[str, Sums] = {}

    @staticmethod
    def of(rows: Sequence[Counted]) -> "Figures":
        scored = [row for row in rows if not getattr(row.outcome.result, "over_ctx", False)]
        terms = defaultdict[str, list[tuple[float, float]]](list)
        for item, outcome, _ in scored:
            for name, x, y in _terms(item, outcome):
                terms[name].append((x, y))
        ties = sum(row.outcome.margin == 0 for row in rows)
        sums = {name: Sums.of(own) for name, own in terms.items()}
        return Figures(len(rows), len(rows) - len(scored), ties, sums)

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
    most_moved: tuple[moved.Moved, ...] = ()

    @property
    def rows(self) -> int:
        return self.whole.rows

    @property
    def read(self) -> int:
        return self.rows + self.rejected

    @staticmethod
    def of(rows: Sequence[Counted]) -> "Tally":
        members = defaultdict[str, list[Counted]](list)
        for row in rows:
            if row.item.group is not None:
                members[row.item.group].append(row)
        results = [row.outcome.result for row in rows]
        unused = {name for row in rows for name in row.item.unused}
        compared = [(x, y.result) for x, y, _ in rows if isinstance(y.result, Divergence)]
        values = chain((row.outcome.perplexity for row in rows), *(x.kl or () for _, x in compared))
        return Tally(
            Figures.of(rows),
            {name: Figures.of(own) for name, own in members.items()},
            generated=sum(x.token_count for x in results if hasattr(x, "finish_reason")),
            unused=frozenset(nsmallest(MOST_UNUSED, unused)),
            spread=Spread.of(values),
            most_moved=moved.most(chain(*starmap(moved.of_row, compared))),
            dropped=sum(not row.is_kept for row in rows),
        )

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
            moved.most(self.most_moved + other.most_moved),
        )


def _terms(item: Item, outcome: Outcome) -> Iterator[tuple[str, float, float]]:
    """Of each measure, what the row adds above and below the line."""
    result, question = outcome.result, item.question
    if isinstance(result, Score) and result.sum is not None:
        yield "sum", result.sum, 1
        yield "per_token", result.sum, len(result.continuation_ids)
        if not getattr(result, "turns", None):
            yield "greedy_accuracy", result.argmax == result.continuation_ids, 1
    if isinstance(result, Divergence):
        yield from moved.terms(item, result)
    if isinstance(result, Perplexity):
        yield "per_token", result.sum, result.token_count
        yield "per_byte", result.sum, len(question.requests[0].text.encode())
    if outcome.correct is not None:
        yield (name := "win_rate" if question.is_preference else "accuracy"), outcome.correct, 1
        own = {question.method: outcome.correct} if outcome.by_method else {}
        for method, correct in (own | outcome.by_method).items():
            yield f"{name}_{method}", correct, 1
    if outcome.correct is not None and isinstance(result, Choice):
        confidence = max((x for x in result.probabilities or () if x > 0), default=0)
        yield BINS[min(int(confidence * len(BINS)), len(BINS) - 1)], outcome.correct - confidence, 1
    if outcome.margin is not None:
        yield "margin", outcome.margin, 1


_T = TypeVar("_T", Sums, Figures)


def _added(first: Mapping[str, _T], second: Mapping[str, _T]) -> dict[str, _T]:
    return {
        **first,
        **{name: first[name] + x if name in first else x for name, x in second.items()},
    }
