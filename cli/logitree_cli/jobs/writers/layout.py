"""The fields that are written for a row: its result, and then what is copied of it."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import msgspec

from logitree import Choice, Divergence, Perplexity, Score
from logitree.core.fields import plain
from logitree_cli.jobs.commands import COMMANDS, SIDES
from logitree_cli.jobs.outcomes import Outcome
from logitree_cli.jobs.readers.rows import Stored, plain_name
from logitree_cli.jobs.requests.items import Item
from logitree_cli.jobs.writers import positions
from logitree_cli.jobs.writers.formats import Format
from logitree_cli.jobs.writers.probabilities import LABELS, MOST_LABELS
from logitree_cli.options import JobOptions

FORMAT_VERSION = 1
"""Of the rows, which may gain fields within it."""

JUDGEMENTS = "correct", "correct_sum", "correct_per_char"
FOR_TRAINERS = "prompt", *SIDES, *(f"ref_{side}_logps" for side in SIDES)


class _Ranked(msgspec.Struct):
    token_count: int
    perplexity: float


class _Judged(msgspec.Struct):
    correct: bool


class _Chosen(_Judged):
    correct_sum: bool
    correct_per_char: bool
    margin: float


_BESIDE: dict[type, tuple[type[msgspec.Struct], ...]] = {
    Score: (_Ranked,),
    Choice: (_Chosen,),
    Perplexity: (),
    Divergence: (),
}


class Cell(NamedTuple):
    """In place of a value that is copied with its type, from where its row is stored."""

    column: str


class Line(NamedTuple):
    row: dict[str, Any]
    stored: Stored | None
    is_kept: bool


@dataclass(frozen=True)
class Layout:
    result: type[msgspec.Struct]
    format: Format
    per: str | None = None
    keeps_input: bool = False
    bounds: tuple[float, float] | None = None  # Of the perplexity of the rows that are written.
    skips: bool = False
    is_first: bool = False  # As the first release wrote rows, for a file that it began.

    @classmethod
    def of(cls, options: JobOptions, format: Format) -> Self:
        least, most = options.min_perplexity, options.max_perplexity
        bounds = (least or 0.0, most or math.inf) if least or most else None
        result, skips = COMMANDS[options.command].result, options.skips
        return cls(result, format, options.per, options.keep_input, bounds, skips)

    @cached_property
    def declared(self) -> tuple[type[msgspec.Struct], ...]:
        """A typed file has all of these fields, so that every shard has the same columns."""
        if self.per:
            return (positions.Position,)
        return self.result, *_BESIDE.get(self.result, (_Judged,))

    def keeps(self, outcome: Outcome) -> bool:
        return not self.bounds or self.bounds[0] <= outcome.perplexity <= self.bounds[1]

    def rows(self, item: Item, outcome: Outcome, index: int) -> Iterator[dict[str, Any]]:
        result, copied = outcome.result, self.copied(item)
        key = {} if result.key is msgspec.UNSET else {"key": result.key}
        if self.format.is_typed and item.row.stored:
            key = {"key": Cell("key")} if key and "key" in item.row.columns else key
            copied = {n: Cell(n) if n in item.row.columns else x for n, x in copied.items()}
        for own, reserved in self._results(item, outcome):
            row = {"i": index} | key | {name: x for name, x in own.items() if x is not None}
            for name, value in copied.items():
                if name in FOR_TRAINERS and name in own and own[name] == plain(name, value):
                    continue
                row[self.free_name(name, row, reserved)] = value
            yield row | self._labels(item) | {"format_version": FORMAT_VERSION}

    def free_name(self, name: str, row: Container[str], reserved: Container[str] = ()) -> str:
        while name in row or name in reserved or name in self._always_reserved:
            name = f"input_{name}"
        return name

    def copied(self, item: Item) -> Mapping[str, Any]:
        if self.format.is_table and not self.per:  # Or a text would be repeated for each token.
            columns = item.fields if self.is_first else item.columns
        elif self.keeps_input:
            columns = item.row.columns
        else:
            return item.question.extra
        key = item.fields.get("key")
        return {name: x for name, x in columns.items() if x is not key or plain_name(name) != "key"}

    @cached_property
    def _always_reserved(self) -> set[str]:
        declared = self.declared if self.format.is_typed or self.bounds else ()
        return {"key", "format_version"}.union(*(struct.__struct_fields__ for struct in declared))

    def _results(
        self, item: Item, outcome: Outcome
    ) -> Iterator[tuple[Mapping[str, Any], tuple[str, ...]]]:
        """Each with the names that another result of the run may have."""
        result = outcome.result
        if self.per:
            text = getattr(item.question.requests[0], "continuation", None)
            names = positions.Position.__struct_fields__
            return ((row, names) for row in positions.rows(result, self.per, text))
        own = msgspec.structs.asdict(result) | {"i": None, "key": None}
        own |= {"isolated": own.get("isolated") or None, "correct": outcome.correct}
        own |= {f"correct_{method}": x for method, x in outcome.by_method.items()}
        own |= {"margin": outcome.margin} | self._to_rank_by(outcome)
        if pair := item.question.to_train_on:  # As TRL's DPOTrainer reads a row.
            own |= dict(
                zip(FOR_TRAINERS, [pair.prompt, *pair.answers, *outcome.sums], strict=False)
            )
        judgements = JUDGEMENTS if item.question.labels or "text" in own else ()
        margin = ["margin"] * item.question.is_preference
        more = () if self.is_first else (*judgements, *margin)
        return iter([(own, (*result.__struct_fields__, *more))])

    def _to_rank_by(self, outcome: Outcome) -> dict[str, Any]:
        """Since chats, and rows that are filtered, have any length."""
        if not isinstance(result := outcome.result, Score) or result.sum is None:
            return {}
        ranked = {"token_count": len(result.continuation_ids), "perplexity": outcome.perplexity}
        return ranked if result.turns or self.bounds or self.format.is_typed else {}

    def _labels(self, item: Item) -> dict[str, Any]:
        if not self.format.is_table or self.is_first or not (labels := item.question.labels):
            return {}
        return {LABELS: labels.names} if len(labels.names) <= MOST_LABELS else {}
