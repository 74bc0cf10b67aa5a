"""A folder of results, with a shard for each shard of the input.

A shard's record is stored just before the shard appears, so a shard without one is not ours.
"""

import os
import re
from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import msgspec

from logitree import InvalidRequestError
from logitree.files.compression import suffixes
from logitree_cli.rows.commands import COMMANDS
from logitree_cli.rows.identity import Identity
from logitree_cli.rows.inputs.items import SHAPING
from logitree_cli.rows.inputs.shards import Shard
from logitree_cli.rows.locations import Location
from logitree_cli.rows.outputs import rejects
from logitree_cli.rows.outputs.drafts import WriteError
from logitree_cli.rows.outputs.formats import WRITTEN, Format
from logitree_cli.rows.outputs.layout import Layout
from logitree_cli.rows.outputs.record import AFRESH
from logitree_cli.rows.outputs.whole import ELSEWHERE, Draft, Whole, drafts_of
from logitree_cli.rows.summary.tally import Tally
from logitree_nodes.runtime.disk import writing

FORMAT_VERSION = 1

_RECORDS = ".logitree"  # Hidden, so `datasets`, Spark and pyarrow pass it by.
_READING = "column", "columns", "format", "encoding", "sheet", "no_quoting", "gold_from"
_READERS = 16  # Of records. On an object store, each is a request.


class Record(msgspec.Struct, frozen=True):
    format_version: int
    settings: dict[str, Any]  # The command, and the flags that its results depend on.
    model: Identity
    source: tuple[int, int]  # The input's size, and when it was changed.
    size: int
    tally: Tally
    origin: str  # The input's path.


class _Versioned(msgspec.Struct):
    format_version: int


class Plan(NamedTuple):
    missing: list[Shard]
    changed: int  # Of those, how many have an output, but another input by now.
    tally: Tally  # Of the others.
    models: set[Identity]
    strays: list[str]  # Outputs of files that are not among the inputs.


class Folder:
    def __init__(self, arguments: Namespace) -> None:
        self.location, self._arguments = Location.of(arguments.output), arguments
        self._records = self.location / _RECORDS
        self.rejects = Location.of(arguments.rejects) if arguments.rejects else self._records
        names = "command", *sorted(COMMANDS[arguments.command].known), *SHAPING, *_READING
        given = ((name, getattr(arguments, name, None)) for name in names)
        settings = {name: x for name, x in given if x is not None and x is not False and x != []}
        self._settings = msgspec.json.decode(msgspec.json.encode(settings))

    def plan(self, own: Sequence[Shard], others: Sequence[Shard]) -> Plan:
        """Raises if going on would mix two runs, or destroy a file. `others` are other tasks'."""
        self._check_names([*own, *others])
        found = set(self.location.files())
        ours = {name for name in found if f"{_RECORDS}/{name}.done" in found}
        strays = sorted(ours.difference(map(_name, [*own, *others])))
        if self._arguments.overwrite:
            return Plan(list(own), 0, Tally(), set(), strays)
        sample = [shard for shard in others if _name(shard) in found][:1]
        models = {self._record(shard).model for shard in sample}
        present, done, tally = [x for x in own if _name(x) in found], set(), Tally()
        with ThreadPoolExecutor(_READERS) as readers:
            for shard, record, is_current in readers.map(self._state, present):
                models.add(record.model)
                if is_current:
                    done.add(shard.name)
                    tally += record.tally
        missing = [shard for shard in own if shard.name not in done]
        return Plan(missing, len(present) - len(done), tally, models, strays)

    def begin(self, plan: Plan, model: Identity) -> None:
        """Removes what is about to be replaced, so that a run that is killed leaves no mixture."""
        if first := next((x for x in plan.models if not x.admits(model)), None):
            raise FileExistsError(
                f"{self.location} was begun by {first}, and this run has {model}: use the first, "
                f"or {AFRESH}"
            )
        found = set(self.location.files())
        with writing(str(self.location), ELSEWHERE, WriteError):
            for name in filter(found.__contains__, map(_name, plan.missing)):
                (self.location / name).remove()

    def open(self, shard: Shard, source: tuple[int, int]) -> Whole:
        def store(output: Whole, size: int) -> None:
            run = FORMAT_VERSION, self._settings, output.model
            record = Record(*run, source, size, output.tally, os.path.normpath(shard.location.path))
            with closing(draft := Draft(self._record_at(shard))):
                draft.file.write(msgspec.json.encode(record))
                draft.seal()
                draft.publish()

        layout = Layout.of(self._arguments, Format.of(_name(shard), keep_types=True))
        return Whole(layout, self.location / _name(shard), self._rejects_at(shard), store)

    def sweep(self, shards: Sequence[Shard]) -> None:
        """Removes their drafts, which only a killed process leaves."""
        targets = [self.location / _name(shard) for shard in shards]
        targets += [*map(self._record_at, shards), *map(self._rejects_at, shards)]
        found = (top / name for top in (self.location, self.rejects) for name in top.files())
        for draft in drafts_of(targets, found):
            draft.remove()

    def _check_names(self, shards: Sequence[Shard]) -> None:
        if self.location.exists() and not self.location.is_folder():
            raise NotADirectoryError(f"{self.location} is a file, and -o must name a folder")
        taken: dict[str, Shard] = {}
        inputs = {shard.location.real() for shard in shards}
        for shard in shards:
            if (target := self.location / _name(shard)).real() in inputs:
                raise FileExistsError(f"{target} is an input file: {ELSEWHERE}")
            if (first := taken.setdefault(target.path, shard)) is not shard:
                raise FileExistsError(
                    f"{first.location} and {shard.location} would both give {target}: rename one"
                )

    def _state(self, shard: Shard) -> tuple[Shard, Record, bool]:
        """An input that is out of reach, such as behind a broken link, has not changed."""
        record, target = self._record(shard), self.location / _name(shard)
        is_same = stamp(shard) == record.source or not shard.location.exists()
        if not is_same and record.origin != os.path.normpath(shard.location.path):
            raise FileExistsError(
                f"{target} was made from {record.origin}, not {shard.location}: {ELSEWHERE}, "
                f"or {AFRESH}"
            )
        return shard, record, is_same and record.size == target.info().size

    def _record(self, shard: Shard) -> Record:
        """Of a shard that has an output."""
        at, target = self._record_at(shard), self.location / _name(shard)
        if not at.exists():
            raise FileExistsError(f"{target} exists: pass --overwrite to replace it")
        with at.open() as file:
            data = file.read()
        try:
            if (
                version := msgspec.json.decode(data, type=_Versioned).format_version
            ) != FORMAT_VERSION:
                raise InvalidRequestError(
                    f"{at} has format {version}: use the logitree that began it, or {AFRESH}"
                )
            record = msgspec.json.decode(data, type=Record)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise InvalidRequestError(f"{at} is damaged: remove {target}, or {AFRESH}") from None
        for name in record.settings | self._settings:
            if (was := record.settings.get(name)) != self._settings.get(name):
                raise FileExistsError(
                    f"{target} was made {_with(name, was)}: do the same, or {AFRESH}"
                )
        return record

    def _record_at(self, shard: Shard) -> Location:
        return self._records / f"{_name(shard)}.done"

    def _rejects_at(self, shard: Shard) -> Location:
        return self.rejects / f"{shard.name}{rejects.SUFFIX}"


def stamp(shard: Shard) -> tuple[int, int]:
    info = shard.location.info()
    return info.size or 0, info.mtime_ns or 0


def _with(setting: str, value: object) -> str:
    if setting == "command":
        return f"by `{value}`"
    flag = f"--{setting.replace('_', '-')}"
    if isinstance(value, list):
        return f"with another {flag}"
    return (
        f"without {flag}" if value is None else f"with {flag}" + f" {value}" * (value is not True)
    )


def _name(shard: Shard) -> str:
    """Its own, or with `.jsonl` where that format could hold no results."""
    suffix, codec = suffixes(shard.name)
    if suffix in WRITTEN:
        return shard.name
    return re.sub(r"(?=\.\w+$)", ".jsonl", shard.name) if codec else f"{shard.name}.jsonl"
