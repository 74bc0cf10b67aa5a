"""A command's rows, from a file, standard input or its arguments, as requests."""

import io
import os
import re
import stat
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec

from logitree import InvalidRequestError
from logitree.core.fields import plain
from logitree.files import choices, read_rows
from logitree.files.rows import Reading, Row
from logitree_cli.rows.commands import Command
from logitree_cli.rows.gold import read_gold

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
            file, self._given["prompt"] = None, file
        self._flags_alone = file is None and command.text_field in self._given
        self.path = None if file in (None, "-") else Path(file)
        if self.path and not self.path.exists():
            raise FileNotFoundError(f"{self.path} does not exist")
        if file is None:
            self._check_without_file()
        self.can_repeat = self._flags_alone or bool(self.path and self.path.is_file())
        for own in dict(arguments.column).values():
            if own not in command.known and not choices.place_of(own):
                raise InvalidRequestError(
                    f"--column: {own!r} is not a field of {arguments.command}"
                )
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
            renamed=dict(arguments.column),
            format=arguments.format,
            encoding=arguments.encoding,
            sheet=arguments.sheet,
            quoting=not arguments.no_quoting,
            notice=self._notice,
        )

    def _check_without_file(self) -> None:
        field = self._command.text_field
        if os.path.isfile(last := self._given.get("choices", [""])[-1]):  # noqa: PTH113
            raise InvalidRequestError(f"--choices has taken {last}: put FILE before it")
        if not self._flags_alone and sys.stdin.isatty():
            raise InvalidRequestError(f"give a FILE, or --{field}, or pipe rows in")
        if self._flags_alone and _is_piped():  # It may never end, as under a script's own pipe.
            self._notice(f"With --{field}, standard input is read only if FILE is -")

    def items(self) -> Iterator[Item]:
        for place, own in self._rows():
            fields = dict(own)
            try:
                for name, value in self._given.items():
                    lacks = plain(name, own.get(name)) is None or own[name] == ""  # An empty cell.
                    if lacks and not (name == "prompt" and "messages" in own):
                        fields[name] = value
                request = self._command.parse(fields)
                gold = read_gold(fields, request) if self._command.takes_gold else None
            except InvalidRequestError as error:
                raise InvalidRequestError(f"{place}: {error}") from None
            yield Item(place, fields, msgspec.json.encode(fields), request, gold)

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

    def _rows(self) -> Iterator[Row]:
        if self._flags_alone:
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
