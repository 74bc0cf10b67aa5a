"""Each row, with all that is needed to answer it, judge it and write it."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple, cast

import msgspec

from logitree import InvalidRequestError
from logitree_cli.jobs.commands import COMMANDS
from logitree_cli.jobs.notices import Notices
from logitree_cli.jobs.readers.rows import Bad, Row, plain_name
from logitree_cli.jobs.requests.columns import FlagError
from logitree_cli.jobs.requests.fields import Filler
from logitree_cli.jobs.requests.gold import Gold, GoldReader
from logitree_cli.jobs.requests.groups import Groups
from logitree_cli.jobs.requests.questions import Asker, Question
from logitree_cli.jobs.requests.shards import Corpus, Shard
from logitree_cli.jobs.requests.source import Source
from logitree_cli.jobs.requests.templates import Templates
from logitree_cli.options import JobOptions

SHAPING: tuple[str, ...] = "template", "chat", "label", "calibrate", "blank", "per", "group_by"
SHAPING += "keep_input", "min_perplexity", "max_perplexity"
"""The flags that change what a run writes, and are no fields."""

_COPIED_BYTES = 1 << 22
_KEPT_BYTES, _ITEM_BYTES = 1 << 25, 1 << 10  # Of JSON. In memory it takes about four times that.


class Item(NamedTuple):
    place: str
    fields: dict[str, Any]
    columns: dict[str, Any]
    json: bytes  # A resumed run compares this.
    question: Question
    gold: int | str | None
    group: str | None
    unused: list[str]
    row: Row

    def refused(self, cause: str) -> Bad:
        return Bad(self.place, cause, self.row.columns)


Entry = Item | Bad
"""A bad row is one only under `--on-error skip`. Otherwise it is raised."""


def json_of(entry: Entry) -> bytes:
    return entry.json if isinstance(entry, Item) else b"null"


class Items:
    def __init__(self, options: JobOptions, corpus: Corpus, notice: Notices) -> None:
        self._command = command = COMMANDS[options.command]
        self._notice, self._skips = notice, options.skips
        self._templates = templates = Templates(options.template, command, notice)
        self.source = source = Source(command, options, corpus, templates, notice)
        unsaid = {"prompt": ""} if source.is_unprompted else {}
        self._filler = Filler(source.given, unsaid, source.unclaimed, templates, notice)
        self._asker = Asker(command, options, templates, notice)
        self._groups = Groups(options.group_by, notice)
        self._shaping = {name: x for name in SHAPING if (x := getattr(options, name))}
        paths = [options.group_by or "", *(path for path, _ in options.column)]
        self._used = templates.reads | {plain_name(x) for y in paths for x in (y, y.split(".")[0])}
        self._head: list[Row | Bad] = []
        self._kept: list[Entry] = []
        self._gold = GoldReader(options.gold_from, self._golds_ahead, notice)

    def read(self, shard: Shard | None = None) -> Iterator[Entry]:
        """By default, of all the input."""
        return iter(self._kept) if self._kept and not shard else self._read(shard)

    def keeping(self) -> Iterator[Entry]:
        """All the input. If there is little, it is not read and parsed again."""
        kept, size = list[Entry](), 0
        for entry in self._read(None):
            size += len(json_of(entry)) + _ITEM_BYTES
            kept.append(entry) if size <= _KEPT_BYTES else kept.clear()
            yield entry
        self._kept = kept

    def _read(self, shard: Shard | None) -> Iterator[Entry]:
        rows, count, first, differ = self.source.rows(shard), 0, None, False
        if self._command.takes("choices") and not self.source.can_repeat:
            self._head = list(islice(rows, self._command.batch_rows))
        for row in chain(self._head, rows):
            if isinstance(entry := self._entry(row), Item):
                count, first = count + 1, first or _asked(entry)
                differ = differ or _asked(entry) != first
            elif not self._skips:
                raise entry.error()
            yield entry
        if count:
            self._filler.notice_unused()
        if count > 1 and not differ:
            self._notice(
                f"Warning: all {count} rows make the same request. To put a column into it, pass "
                f"--template '{self._command.text_field}=... {{{{ column }}}} ...'"
            )

    def batches(self, entries: Iterator[Entry]) -> Iterator[list[Entry]]:
        """What is only copied takes memory and no work, so it has a limit of its own."""
        batch, size, copied, command = [], 0, 0, self._command
        for entry in entries:
            batch.append(entry)
            size += len(json_of(entry))
            if isinstance(entry, Item) and entry.question.extra:
                copied += len(msgspec.json.encode(entry.question.extra))
            is_full = size - copied > command.batch_bytes or copied > _COPIED_BYTES
            if is_full or len(batch) == command.batch_rows:
                yield batch
                batch, size, copied = [], 0, 0
        if batch:
            yield batch

    def _entry(self, row: Row | Bad) -> Entry:
        try:
            return row if isinstance(row, Bad) else self._item(row)
        except FlagError as error:
            raise FlagError(f"{row.place}: {error}") from None
        except InvalidRequestError as error:
            return Bad(row.place, str(error), cast(Row, row).columns)

    def _item(self, row: Row) -> Item:
        fields, columns, data = self._filler.fill(row)
        question = self._asker.ask(row, fields)
        question.extra.update(data)
        is_judged = self._command.takes_gold and not question.is_preference
        marks = getattr(row.fields.get("choices"), "labels", ())
        gold = self._gold.read(fields, question.labels, marks) if is_judged else Gold()
        # Without the newer flags, this is what the first release made of the row.
        known: object = [fields, gold.value] if gold.renumbered else fields
        json = msgspec.json.encode([known, self._shaping] if self._shaping else known)
        used = self._used if gold.value is None else self._used | {"gold"}
        unused = [name for name in question.extra if plain_name(name) not in used]
        group = self._groups.of(row)
        return Item(row.place, fields, columns, json, question, gold.value, group, unused, row)

    def _golds_ahead(self) -> Iterable[object]:
        """Of as many rows as can be read without using them up. Of a corpus, its first shard's."""
        first = next(iter(self.source.shards), None)
        rows = self.source.rows(first) if self.source.can_repeat else self._head
        applied = self._templates.applied if self._templates.get("gold") else lambda x: x.fields
        return (applied(row).get("gold") for row in rows if isinstance(row, Row))


def _asked(item: Item) -> list[object]:
    return [msgspec.structs.asdict(x) | {"key": None} for x in item.question.requests]
