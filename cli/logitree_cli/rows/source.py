"""A command's rows, from a file, standard input or its arguments, as requests."""

import io
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec

from logitree import InvalidRequestError
from logitree.fields import Fields
from logitree.files import read_rows
from logitree.files.rows import Reading, Row
from logitree_cli.rows.commands import Command
from logitree_cli.rows.gold import read_gold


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
        if arguments.command == "score" and self._flags_alone:
            self._given.setdefault("prompt", "")
        self.path = None if file in (None, "-") else Path(file)
        if self.path and not self.path.exists():
            raise FileNotFoundError(f"{self.path} does not exist")
        if file is None and not self._flags_alone and sys.stdin.isatty():
            raise InvalidRequestError(f"give a FILE, or --{command.text_field}, or pipe rows in")
        self.can_repeat = self._flags_alone or bool(self.path and self.path.is_file())
        if unknown := [
            own
            for own in dict(arguments.column).values()
            if own not in command.known and not own.startswith("choice_")
        ]:
            raise InvalidRequestError(
                f"--column: {unknown[0]!r} is not a field of {arguments.command}"
            )
        left = [either for either in command.required if not self._given.keys() & either]
        if arguments.command == "score" and arguments.format in ("text", "lines"):
            self._given.setdefault("prompt", "")
        self._reading = Reading(
            required=left or [(command.text_field,)],
            known=command.known,
            text_field=command.text_field,
            renamed=dict(arguments.column),
            format=arguments.format,
            encoding=arguments.encoding,
            sheet=arguments.sheet,
            notice=self._notice,
        )

    def items(self) -> Iterator[Item]:
        for place, own in self._rows():
            fields, read = dict(own), Fields(own)
            try:
                for name, value in self._given.items():
                    if read.value(name) is None and not (name == "prompt" and "messages" in own):
                        fields[name] = value
                request = self._command.parse(fields)
                gold = read_gold(fields, request) if "gold" in self._command.known else None
            except InvalidRequestError as error:
                raise InvalidRequestError(f"{place}: {error}") from None
            yield Item(place, fields, msgspec.json.encode(fields), request, gold)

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


def _is_no_file(word: str) -> bool:
    """A file's name has a suffix, so that a misspelt one is not taken for a prompt."""
    return not (word == "-" or os.path.exists(word) or re.fullmatch(r"\S+\.[A-Za-z]{2,7}", word))  # noqa: PTH110  Path's raises on a long text.
