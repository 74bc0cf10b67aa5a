"""A command's rows, from a file, standard input or its arguments, as requests."""

import io
import os
import re
import stat
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec

from logitree import InvalidRequestError
from logitree.core.fields import plain
from logitree.files import choices, read_rows
from logitree.files.rows import Reading, Row
from logitree_cli.rows.commands import Command
from logitree_cli.rows.gold import Gold, GoldReader

_PLAIN = "text", "lines"


class Item(NamedTuple):
    place: str
    fields: dict[str, Any]
    json: bytes
    request: Any
    gold: int | str | None


class Source:
    """A flag that names a field sets it in every row that has none of its own."""

    def __init__(self, command: Command, arguments: Namespace) -> None:
        self._command, self._noticed = command, set[str]()
        flags = vars(arguments).items()
        self._given = {name: x for name, x in flags if name in command.known and x is not None}
        file = arguments.file
        if arguments.command == "generate" and file and _is_no_file(file):
            if "prompt" in self._given:
                self._notice("--prompt is ignored, since a prompt is given in place of FILE")
            file, self._given["prompt"] = None, file
        self._unused = set(self._given)
        self._flags_alone = file is None and command.text_field in self._given
        self.path = None if file in (None, "-") else Path(file)
        if self.path and not self.path.exists():
            raise FileNotFoundError(f"{self.path} does not exist")
        if self.path and self.path.is_dir():
            raise IsADirectoryError(f"{self.path} is a folder: give one of its files")
        if not (self.path or self._flags_alone or sys.stdin):
            raise InvalidRequestError("standard input is closed: give a FILE")
        if file is None:
            self._check_without_file()
        self.can_repeat = self._flags_alone or bool(self.path and self.path.is_file())
        renamed = self._checked_columns(arguments)
        left = [either for either in command.required if not self._given.keys() & either]
        text_field = command.text_field
        if arguments.command == "score" and "continuation" in self._given:
            text_field = "prompt"
        if arguments.command == "score" and (self._flags_alone or arguments.format in _PLAIN):
            self._given.setdefault("prompt", "")
        self._reading = Reading(
            required=left or [(text_field,)],
            known=command.known,
            text_field=text_field,
            filled=not left,
            renamed=renamed,
            format=arguments.format,
            encoding=arguments.encoding,
            sheet=arguments.sheet,
            quoting=not arguments.no_quoting,
            notice=self._notice,
        )
        self._head: list[Row] = []
        self._gold = GoldReader(getattr(arguments, "gold_from", None), self._ahead, self._notice)

    def _checked_columns(self, arguments: Namespace) -> dict[str, str]:
        renamed = dict[str, str](arguments.column)
        for column, own in arguments.column:
            if own != renamed[column]:
                self._notice(f"--column {own}={column} is ignored: a column gives one field")
            elif own not in self._command.known and not choices.place_of(own):
                raise InvalidRequestError(
                    f"--column: {own!r} is not a field of {arguments.command}"
                )
        return renamed

    def _check_without_file(self) -> None:
        field = self._command.text_field
        if os.path.isfile(last := self._given.get("choices", [""])[-1]):  # noqa: PTH113
            raise InvalidRequestError(f"--choices has taken {last}: put FILE before it")
        if not self._flags_alone and sys.stdin.isatty():
            raise InvalidRequestError(f"give a FILE, or --{field}, or pipe rows in")
        if self._flags_alone and _is_piped():  # It may never end, as under a script's own pipe.
            self._notice(f"With --{field}, standard input is read only if FILE is -")

    def items(self) -> Iterator[Item]:
        rows, place = self._rows(), None
        if "choices" in self._command.known and not self.can_repeat:
            self._head = list(islice(rows, self._command.batch_rows))
        for place, own in chain(self._head, rows):
            try:
                request = self._command.parse(fields := self._filled(own))
                gold = self._gold.read(fields, request) if self._command.takes_gold else Gold()
            except InvalidRequestError as error:
                raise InvalidRequestError(f"{place}: {error}") from None
            # A resumed run compares this, and must not go on under another meaning of gold.
            json = msgspec.json.encode([fields, gold.value] if gold.renumbered else fields)
            yield Item(place, fields, json, request, gold.value)
        for name in sorted(self._unused) if place else ():
            self._notice(f"--{name.replace('_', '-')} is ignored, since every row has its own")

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

    def _filled(self, own: dict[str, Any]) -> dict[str, Any]:
        lacking = {name: x for name, x in self._given.items() if _lacks(own, name)}
        if "prompt" in lacking and not _lacks(own, "messages"):
            del lacking["prompt"]
        self._unused -= lacking.keys()
        return own | lacking

    def _ahead(self) -> Iterable[Row]:
        """As many of the rows as can be read without using them up."""
        return self._rows() if self.can_repeat else self._head

    def _rows(self) -> Iterator[Row]:
        if self._flags_alone:
            self._reading.notice_unused("no FILE is given")
            yield Row("the arguments", {})
            return
        with (
            self.path.open("rb") if self.path else cast(io.BufferedReader, sys.stdin.buffer) as file
        ):
            yield from read_rows(file, self.path.suffix if self.path else "", self._reading)

    def _notice(self, message: str) -> None:
        if message not in self._noticed:
            self._noticed.add(message)
            print(message, file=sys.stderr)


def _lacks(fields: dict[str, Any], name: str) -> bool:
    """An empty cell is no value, but JSON's empty string is one."""
    is_empty = isinstance(value := fields.get(name), str | choices.Columns) and not value
    return is_empty or plain(name, value) is None


def _is_piped() -> bool:
    with suppress(OSError, AttributeError):  # It may be closed.
        mode = os.fstat(sys.stdin.fileno()).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
    return False


def _is_no_file(word: str) -> bool:
    """A file's name has a suffix or a folder, so that a misspelt one is not taken for a prompt."""
    exists = os.path.exists(word)  # noqa: PTH110  Path's raises on a long text.
    return not (
        word == "-" or exists or re.fullmatch(r"\S+\.[A-Za-z]{2,7}|[\w.~-]*(/[\w.-]+)+", word)
    )
