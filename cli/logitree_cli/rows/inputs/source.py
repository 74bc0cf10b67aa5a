"""A command's rows, from a file, standard input or its arguments."""

import io
import os
import re
import stat
import sys
from argparse import Namespace
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import cast

from logitree import InvalidRequestError
from logitree.files import choices, read_rows
from logitree.files.rows import Reading, Row
from logitree_cli.rows.commands import SIDES, Command
from logitree_cli.rows.inputs.templates import Templates
from logitree_cli.rows.notices import Notices

_PLAIN = "text", "lines"


class Source:
    """`given` has the fields that flags name."""

    def __init__(
        self, command: Command, arguments: Namespace, templates: Templates, notice: Notices
    ) -> None:
        self._command, self._notice = command, notice
        flags = vars(arguments).items()
        self.given = {name: x for name, x in flags if name in command.known and x is not None}
        file = arguments.file
        if arguments.command == "generate" and file and _is_no_file(file):
            if "prompt" in self.given:
                notice("--prompt is ignored, since a prompt is given in place of FILE")
            file, self.given["prompt"] = None, file
        has_text = command.text_field in self.given
        self._flags_alone = file is None and has_text and not templates.reads
        self.path = None if file in (None, "-") else Path(file)
        if self.path and not self.path.exists():
            raise FileNotFoundError(f"{self.path} does not exist")
        if self.path and self.path.is_dir():
            raise IsADirectoryError(f"{self.path} is a folder: give one of its files")
        if not (self.path or self._flags_alone or sys.stdin):
            raise InvalidRequestError("standard input is closed: give a FILE")
        if file is None:
            self._check_without_file(arguments)
        self.can_repeat = self._flags_alone or bool(self.path and self.path.is_file())
        self._reading = self._to_read(arguments, templates)
        is_plain = self._flags_alone or arguments.format in _PLAIN
        self.is_unprompted = arguments.command == "score" and is_plain

    def rows(self) -> Iterator[Row]:
        if self._flags_alone:
            self._reading.notice_unused("no FILE is given")
            yield Row("the arguments", {}, {})
            return
        with (
            self.path.open("rb") if self.path else cast(io.BufferedReader, sys.stdin.buffer) as file
        ):
            yield from read_rows(file, self.path.suffix if self.path else "", self._reading)

    def _to_read(self, arguments: Namespace, templates: Templates) -> Reading:
        supplied = {*self.given, *templates.fields, *["choices"] * bool(arguments.label)}
        left, text_field = self._lacking(supplied), self._command.text_field
        if arguments.command == "score" and "continuation" in supplied:
            text_field = "prompt"
        if "text" in templates.needs:
            text_field = "text"
        is_filled = not (left or templates.needs)
        advice = "add a header, or check the names in --template"
        return Reading(
            required=[(text_field,)] if is_filled else left,
            known=self._command.known.union(self._sides(supplied)),
            text_field=text_field,
            filled=is_filled,
            renamed=self._checked_columns(arguments),
            wanted=templates.needs,
            advice=advice if templates.needs else Reading.advice,
            format=arguments.format,
            encoding=arguments.encoding,
            sheet=arguments.sheet,
            quoting=not arguments.no_quoting,
            notice=self._notice,
        )

    def _sides(self, supplied: Collection[str]) -> tuple[str, ...]:
        """A preference's two fields, where they would stand in for all that is required."""
        return SIDES if "choices" in self._command.known and "choices" not in supplied else ()

    def _lacking(self, supplied: set[str]) -> list[tuple[str, ...]]:
        required = [(*either, *self._sides(supplied)) for either in self._command.required]
        return [either for either in required if supplied.isdisjoint(either)]

    def _checked_columns(self, arguments: Namespace) -> dict[str, str]:
        renamed = dict[str, str](arguments.column)
        for column, own in arguments.column:
            if own != renamed[column]:
                self._notice(f"--column {own}={column} is ignored: a column gives one field")
            elif not (self._command.takes(own) or choices.place_of(own)):
                raise InvalidRequestError(
                    f"--column: {own!r} is not a field of {arguments.command}"
                )
        return renamed

    def _check_without_file(self, arguments: Namespace) -> None:
        field = self._command.text_field
        lists = [("choices", self.given.get("choices")), *(("label", x) for x in arguments.label)]
        for flag, words in lists:
            if words and os.path.isfile(words[-1]):  # noqa: PTH113
                raise InvalidRequestError(f"--{flag} has taken {words[-1]}: put FILE before it")
        if not self._flags_alone and sys.stdin.isatty():
            raise InvalidRequestError(f"give a FILE, or --{field}, or pipe rows in")
        if self._flags_alone and _is_piped():  # It may never end, as under a script's own pipe.
            self._notice(f"With --{field}, standard input is read only if FILE is -")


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
