"""A command's rows, from its files, standard input or its flags."""

import io
import os
import stat
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from logitree import InvalidRequestError
from logitree.core.dialects import OTHER_NAMES
from logitree_cli.jobs.commands import SIDES, Command
from logitree_cli.jobs.notices import Notices
from logitree_cli.jobs.readers import choices, read_good_and_bad
from logitree_cli.jobs.readers.compression import suffixes
from logitree_cli.jobs.readers.rows import Bad, Reading, Row
from logitree_cli.jobs.readers.table import names_a_field
from logitree_cli.jobs.requests.shards import Corpus, Shard, typed_prompt
from logitree_cli.jobs.requests.templates import Templates
from logitree_cli.options import JobOptions

_PLAIN = "text", "lines"
_OF_RESULTS = {"i", "format_version"}


class Source:
    """`given` has the fields that flags name, and `unclaimed` the settings that no column gives."""

    def __init__(
        self,
        command: Command,
        options: JobOptions,
        corpus: Corpus,
        templates: Templates,
        notice: Notices,
    ) -> None:
        self._command, self._notice = command, notice
        self.shards, self._names_files = corpus.shards, not corpus.is_one_file
        self.given = dict(options.fields)
        if prompt := typed_prompt(options):
            if "prompt" in self.given:
                notice("--prompt is ignored, since a prompt is given in place of FILE")
            self.given["prompt"] = prompt
        has_no_file = bool(prompt) or not options.files
        is_given = command.text_field in self.given or "continuation" in self.given
        self._flags_alone = has_no_file and is_given and not templates.reads
        if not (self.shards or self._flags_alone or sys.stdin):
            raise InvalidRequestError("standard input is closed: give a FILE")
        if has_no_file:
            self._check_without_file(options)
        are_files = (x.location.remote or Path(x.location.path).is_file() for x in self.shards)
        self.can_repeat = self._flags_alone or (bool(self.shards) and all(are_files))
        claimed = {field for _, field in options.column}
        self.unclaimed = {name: x for name, x in command.settings.items() if name not in claimed}
        self._reading = self._to_read(options, templates)
        is_plain = self._flags_alone or options.format in _PLAIN
        self.is_unprompted = options.command == "score" and is_plain

    def rows(self, shard: Shard | None = None) -> Iterator[Row | Bad]:
        """By default, of all the input."""
        if self._flags_alone:
            self._reading.notice_unused("no FILE is given")
            yield Row("the arguments", {}, {})
        elif not self.shards:
            stdin = sys.stdin  # While this is held, Python's exit does not wait for its reader.
            yield from read_good_and_bad(cast(io.BufferedReader, stdin.buffer), "", self._reading)
        for own in [shard] if shard else self.shards:
            yield from self._named(own) if self._names_files else self._of(own, self._reading)

    def columns_of(self, shard: Shard, *, unused: bool) -> Any:
        """The schema of a file that has one: all of it, or what no field takes."""
        self._peek(shard, on_schema=(schemas := list[Any]()).append)
        for schema in schemas:
            for name in schema.names if unused else ():
                if name != "key" and names_a_field([name], self._reading):
                    schema = schema.remove(schema.get_field_index(name))
            return schema
        return None

    def is_array(self, shard: Shard) -> bool:
        """Whether it is a .json file, and not one with a row on each line."""
        found = list[bool]()
        if suffixes(shard.name).format == ".json" and self.can_repeat:
            self._peek(shard, on_array=lambda: found.append(True))
        return any(found)

    def _peek(self, shard: Shard, **listeners: Any) -> None:
        with suppress(InvalidRequestError, OSError):  # Reading it in earnest names the fault.
            next(self._of(shard, replace(self._reading, **listeners)), None)

    def _of(self, shard: Shard, reading: Reading) -> Iterator[Row | Bad]:
        suffix, codec = suffixes(shard.name)
        with shard.location.open() as file:
            if codec and not file.peek(1):
                raise InvalidRequestError(f"the file is empty, as no {codec} is: copy it again")
            yield from read_good_and_bad(file, suffix, reading)

    def _named(self, shard: Shard) -> Iterator[Row | Bad]:
        def notice(message: str) -> None:
            self._notice(message, about=str(shard.location))

        try:
            for at, row in enumerate(self._of(shard, replace(self._reading, notice=notice))):
                if not at and isinstance(row, Row) and row.columns.keys() >= _OF_RESULTS:
                    notice("it has an earlier run's results, and is read as input too")
                yield row._replace(place=f"{shard.location}: {row.place}")
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{shard.location}: {error}") from None

    def _to_read(self, options: JobOptions, templates: Templates) -> Reading:
        supplied = {*self.given, *templates.fields, *["choices"] * bool(options.label)}
        left, text_field = self._lacking(supplied), self._command.text_field
        if "continuation" in supplied:
            text_field = "prompt"
        if "text" in templates.needs:
            text_field = "text"
        is_filled = not (left or templates.needs)
        data = self.unclaimed.keys() & self.given
        advice = "add a header, or check the names in --template"
        return Reading(
            required=[(text_field,)] if is_filled else left,
            known=self._command.known.union(self._sides(supplied), *left) - data,
            doubtful=frozenset(self.unclaimed),
            text_field=text_field,
            filled=is_filled,
            renamed=self._checked_columns(options),
            wanted=templates.needs,
            advice=advice if templates.needs else Reading.advice,
            format=options.format,
            encoding=options.encoding,
            sheet=options.sheet,
            header=options.columns,
            skipping=options.skips,
            keeps_blank=self._names_files or options.skips,
            quoting=not options.no_quoting,
            notice=self._notice,
        )

    def _sides(self, supplied: Collection[str]) -> tuple[str, ...]:
        """A preference's two fields, where they would stand in for all that is required."""
        return SIDES if "choices" in self._command.known and "choices" not in supplied else ()

    def _lacking(self, supplied: set[str]) -> list[tuple[str, ...]]:
        required = [(*either, *self._sides(supplied)) for either in self._command.required]
        left = (either for either in required if supplied.isdisjoint(either))
        return [(*x, *(other for other, own in OTHER_NAMES.items() if own in x)) for x in left]

    def _checked_columns(self, options: JobOptions) -> dict[str, str]:
        renamed = dict[str, str](options.column)
        for column, own in options.column:
            if own != renamed[column]:
                self._notice(f"--column {own}={column} is ignored: a column gives one field")
            elif not (self._command.takes(own) or choices.place_of(own)):
                raise InvalidRequestError(f"--column: {own!r} is not a field of {options.command}")
        return renamed

    def _check_without_file(self, options: JobOptions) -> None:
        field = self._command.text_field
        lists = [("choices", self.given.get("choices")), *(("label", x) for x in options.label)]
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
