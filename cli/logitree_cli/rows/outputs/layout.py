"""The fields that are written for a row: its result, and then what is copied of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from logitree.files.rows import plain_name
from logitree_cli.rows.inputs.items import Item
from logitree_cli.rows.outcomes import Outcome
from logitree_cli.rows.outputs import positions
from logitree_cli.rows.outputs.probabilities import LABELS, MOST_LABELS

FORMAT_VERSION = 1
"""Of the rows, which may gain fields within it."""

JUDGEMENTS = "correct", "correct_sum", "correct_per_char"


@dataclass(frozen=True)
class Layout:
    is_table: bool = False
    per: str | None = None
    is_first: bool = False  # As the first release wrote rows, for a file that it began.

    def rows(self, item: Item, outcome: Outcome, index: int) -> Iterator[dict[str, Any]]:
        result = outcome.result
        key = {} if result.key is msgspec.UNSET else {"key": result.key}
        for own, reserved in self._results(item, outcome):
            row = {"i": index} | key | {name: x for name, x in own.items() if x is not None}
            for name, value in self.copied(item).items():
                while name in row or name in reserved or name in ("key", "format_version"):
                    name = f"input_{name}"
                row[name] = value
            yield row | self._labels(item) | {"format_version": FORMAT_VERSION}

    def _results(
        self, item: Item, outcome: Outcome
    ) -> Iterator[tuple[Mapping[str, Any], tuple[str, ...]]]:
        """Each with the names that another result of the run may have."""
        result = outcome.result
        if self.per:
            text = getattr(item.question.requests[0], "continuation", None)
            return ((row, positions.NAMES) for row in positions.rows(result, self.per, text))
        own = msgspec.structs.asdict(result) | {"i": None, "key": None}
        own |= {"isolated": own.get("isolated") or None, "correct": outcome.correct}
        own |= {f"correct_{method}": x for method, x in outcome.by_method.items()}
        own |= {"margin": outcome.margin} | positions.of_a_chat(result)
        judgements = JUDGEMENTS if item.question.labels or "text" in own else ()
        margin = ["margin"] * item.question.is_preference
        more = () if self.is_first else (*judgements, *margin)
        return iter([(own, (*result.__struct_fields__, *more))])

    def copied(self, item: Item) -> Mapping[str, Any]:
        if not self.is_table or self.per:  # Or a whole text would be repeated for each token.
            return item.question.extra
        columns, key = item.fields if self.is_first else item.columns, item.fields.get("key")
        return {name: x for name, x in columns.items() if x is not key or plain_name(name) != "key"}

    def _labels(self, item: Item) -> dict[str, Any]:
        labels = item.question.labels
        if not self.is_table or self.is_first or not labels or len(labels.names) > MOST_LABELS:
            return {}
        return {LABELS: labels.names}
