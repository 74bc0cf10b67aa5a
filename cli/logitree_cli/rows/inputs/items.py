"""Each row, with all that is needed to answer it, judge it and write it."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import msgspec

from logitree import InvalidRequestError
from logitree.files.rows import Row, plain_name
from logitree_cli.rows.commands import Command
from logitree_cli.rows.inputs.fields import Filler
from logitree_cli.rows.inputs.gold import Gold, GoldReader
from logitree_cli.rows.inputs.groups import Groups
from logitree_cli.rows.inputs.questions import Asker, Question
from logitree_cli.rows.inputs.source import Source
from logitree_cli.rows.inputs.templates import Templates
from logitree_cli.rows.notices import Notices

_SHAPING = "template", "chat", "label", "calibrate", "blank", "per", "group_by"
"""The flags that change what a run writes, and are no fields."""


class Item(NamedTuple):
    place: str
    fields: dict[str, Any]
    columns: dict[str, Any]
    json: bytes  # A resumed run compares this.
    question: Question
    gold: int | str | None
    group: str | None
    unused: list[str]


class Items:
    def __init__(self, command: Command, arguments: Namespace, notice: Notices) -> None:
        self._command, self._notice = command, notice
        self._templates = templates = Templates(arguments.template, command, notice)
        self.source = source = Source(command, arguments, templates, notice)
        unsaid = {"prompt": ""} if source.is_unprompted else {}
        self._filler = Filler(source.given, unsaid, templates, notice)
        self._asker = Asker(command, arguments, templates, notice)
        self._groups = Groups(arguments.group_by, notice)
        self._shaping = {name: x for name in _SHAPING if (x := getattr(arguments, name))}
        self._used = templates.reads | {plain_name(arguments.group_by or "")}
        self._head: list[Row] = []
        self._gold = GoldReader(arguments.gold_from, self._golds_ahead, notice)

    def __iter__(self) -> Iterator[Item]:
        rows, count, first, differ = self.source.rows(), 0, None, False
        if self._command.takes("choices") and not self.source.can_repeat:
            self._head = list(islice(rows, self._command.batch_rows))
        for row in chain(self._head, rows):
            try:
                item = self._item(row)
            except InvalidRequestError as error:
                raise InvalidRequestError(f"{row.place}: {error}") from None
            count, first = count + 1, first or _asked(item)
            differ = differ or _asked(item) != first
            yield item
        if count:
            self._filler.notice_unused()
        if count > 1 and not differ:
            self._notice(
                f"Warning: all {count} rows make the same request. To put a column into it, pass "
                f"--template '{self._command.text_field}=... {{{{ column }}}} ...'"
            )

    def batches(self, items: Iterator[Item]) -> Iterator[list[Item]]:
        batch, size = [], 0
        for item in items:
            batch.append(item)
            size += len(item.json)
            if size > self._command.batch_bytes or len(batch) == self._command.batch_rows:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _item(self, row: Row) -> Item:
        fields, columns = self._filler.fill(row)
        question = self._asker.ask(row, fields)
        is_judged = self._command.takes_gold and not question.is_preference
        gold = self._gold.read(fields, question.labels) if is_judged else Gold()
        # Without the newer flags, this is what the first release made of the row.
        known: object = [fields, gold.value] if gold.renumbered else fields
        json = msgspec.json.encode([known, self._shaping] if self._shaping else known)
        used = self._used if gold.value is None else self._used | {"gold"}
        unused = [name for name in question.extra if plain_name(name) not in used]
        group = self._groups.of(row)
        return Item(row.place, fields, columns, json, question, gold.value, group, unused)

    def _golds_ahead(self) -> Iterable[object]:
        """Of as many rows as can be read without using them up."""
        rows = self.source.rows() if self.source.can_repeat else self._head
        applied = self._templates.applied if self._templates.get("gold") else lambda x: x.fields
        return (applied(row).get("gold") for row in rows)


def _asked(item: Item) -> list[object]:
    return [msgspec.structs.asdict(x) | {"key": None} for x in item.question.requests]
