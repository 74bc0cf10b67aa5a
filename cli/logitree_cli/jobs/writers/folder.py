"""A folder of results, with a shard for each shard of the input, all of one model and flags.

Whenever a process is killed, these hold:

- The folder's record names the run of every result in it.
- A result has a record, which is stored before it appears. So a file without one is not ours.
- A result goes only as a finished one is renamed over it, or under `--overwrite`.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from logitree import InvalidRequestError
from logitree_cli.jobs.commands import COMMANDS
from logitree_cli.jobs.identity import AFRESH, Identity
from logitree_cli.jobs.locations import Location
from logitree_cli.jobs.readers.compression import suffixes
from logitree_cli.jobs.requests.shards import RECORDS, Shard
from logitree_cli.jobs.requests.source import Source
from logitree_cli.jobs.summary.tally import Tally
from logitree_cli.jobs.writers import folder_records as records
from logitree_cli.jobs.writers import rejects
from logitree_cli.jobs.writers.atomic import ELSEWHERE, AtomicOutput
from logitree_cli.jobs.writers.drafts import WriteError, drafts_of
from logitree_cli.jobs.writers.folder_records import UNFINISHED, Run, ShardRecord, Stamp
from logitree_cli.jobs.writers.formats import WRITTEN, Format
from logitree_cli.jobs.writers.layout import Layout
from logitree_cli.jobs.writers.positions import Position
from logitree_cli.jobs.writers.record import OF_AN_EARLIER_RELEASE
from logitree_cli.jobs.writers.stream import Output
from logitree_cli.options import JobOptions
from logitree_cli.terminal import say
from logitree_nodes.runtime import locks
from logitree_nodes.runtime.disk import writing

_READERS = 16  # Of records. On an object store, each is a request.


class Remaining(NamedTuple):
    missing: list[Shard]
    changed: int  # Of those, how many have an output, but another input by now.
    tally: Tally  # Of the others.
    models: set[Identity]  # Of all that have an output.
    strays: list[str]  # Outputs of files that are not among the inputs.


class Folder:
    def __init__(self, options: JobOptions) -> None:
        self.location, self._options = Location.of(options.output or "."), options
        self._records, self._settings = self.location / RECORDS, records.settings_of(options)
        self.rejects = Location.of(options.rejects) if options.rejects else self._records
        self._run_at = self._records / "run.json"
        self._replaced: bytes | None = None  # The record of a run that this one overwrites.

    def plan(self, own: Sequence[Shard], others: Sequence[Shard]) -> Remaining:
        """Raises if going on would mix two runs, or destroy a file. `others` are other tasks'."""
        self._check_names([*own, *others])
        results, found = self._results(), set(self.location.files())
        strays = sorted(results.difference(map(_name, [*own, *others])))
        if self._options.overwrite:
            inputs = {shard.location.real() for shard in (*own, *others)}
            if read := next((x for x in results if (self.location / x).real() in inputs), None):
                raise FileExistsError(f"{self.location / read} is an input file: {ELSEWHERE}")
            return Remaining(list(own), 0, Tally(), set(), strays)
        self._check_runs(self._runs(results), None)
        present = [shard for shard in own if _name(shard) in found]
        models, done, tally, is_older = set(), set(), Tally(), False
        with ThreadPoolExecutor(_READERS) as readers:
            for shard, record, is_current in readers.map(self._state, present):
                models.add(record.model)
                is_older |= record.is_older
                if is_current:
                    done.add(shard.name)
                    tally += record.tally
        missing = [shard for shard in own if shard.name not in done]
        if missing and (is_older or (results and not self._run_at.exists())):
            say(OF_AN_EARLIER_RELEASE)
        return Remaining(missing, len(present) - len(done), tally, models, strays)

    @contextmanager
    def claimed(self, plan: Remaining, own: Sequence[Shard], model: Identity) -> Iterator[None]:
        """While this is held, another model or other flags are refused, even before any result."""
        self._check_runs([Run(settings=self._settings, model=x) for x in plan.models], model)
        if not plan.missing and (self._options.overwrite or not self._drafts(own)):
            if not self._options.overwrite:
                self._check_runs(self._runs(self._results()), model)
            yield  # It writes nothing, so the folder may be read-only.
            return
        with ExitStack() as stack:
            with self._locked() as can_lock:
                has_company: Callable[[], bool] = lambda: False  # noqa: E731
                if can_lock:
                    writers = locks.shared(Path(self._records.path, "writers"))
                    with self._writing():
                        has_company = stack.enter_context(writers)
                self._claim(model, is_busy=has_company(), can_lock=can_lock)
            yield
            with self._locked():
                for draft in () if has_company() else self._drafts(own, is_alone=can_lock):
                    draft.remove()

    def open(self, source: Source, shard: Shard | None) -> Output:
        """A shard is data for the next program, so the input's own cells go out as they came."""
        assert shard
        stamp = Stamp.of(shard.location)._replace(digest=records.digest_of(shard.location))
        result = Position if self._options.per else COMMANDS[self._options.command].result
        own = Format.of(_name(shard), keep_types=True)._replace(is_array=source.is_array(shard))
        own = own._replace(guarded=frozenset(result.__struct_fields__) - {"key"})
        target, publishing = self.location / _name(shard), partial(self._publishing, shard, stamp)
        return AtomicOutput(
            Layout.of(self._options, own), target, self._rejects_at(shard), publishing
        )

    def _claim(self, model: Identity, *, is_busy: bool, can_lock: bool) -> None:
        results = self._results()
        try:
            self._check_runs(self._runs(results, is_busy=is_busy), model)
        except (FileExistsError, InvalidRequestError):
            if not self._options.overwrite:
                raise
            say(f"Results of another model or flags, which --overwrite removes: {len(results)}")
            if can_lock:  # Then they stay until this run has one of its own.
                self._replaced = records.stored(self._run_at)
                return
            self._clear()
        self._save(Run(settings=self._settings, model=model))

    @contextmanager
    def _publishing(self, shard: Shard, stamp: Stamp, output: Output, size: int) -> Iterator[None]:
        """A record says that its shard is unfinished for as long as either may be the old one."""
        at, target = self._record_at(_name(shard)), self.location / _name(shard)
        run = Run(settings=self._settings, model=output.model)
        origin = os.path.normpath(shard.location.path)
        own = {"origin": origin, "size": size, "tally": output.tally, **stamp._asdict()}
        record = ShardRecord(settings=run.settings, model=run.model, **own)
        with ExitStack() as stack:
            with self._writing():
                begun = stack.enter_context(records.sealed(replace(record, size=UNFINISHED), at))
                ended = stack.enter_context(records.sealed(record, at))
            stack.enter_context(self._locked())
            if (held := records.stored(self._run_at)) == self._replaced:
                self._clear()
            elif held:
                self._check_runs([Run.of(held, self._run_at)], run.model)
            self._replaced = None
            self._save(run)
            try:
                if target.exists():
                    self._record_of(shard)
            except (FileExistsError, InvalidRequestError):
                if not self._options.overwrite:
                    raise
                target.remove()  # Or for a moment its record would name another input.
            with self._writing():
                begun.publish()
            yield
            with self._writing():
                ended.publish()

    def _save(self, run: Run) -> None:
        if records.stored(self._run_at) != msgspec.json.encode(run):
            with self._writing(), records.sealed(run, self._run_at) as draft:
                draft.publish()

    def _results(self) -> set[str]:
        found = set(self.location.files())
        return {name for name in found if f"{RECORDS}/{name}.done" in found}

    def _runs(self, results: set[str], *, is_busy: bool = False) -> Sequence[Run]:
        """Those that it belongs to. A run that has ended with no result leaves it free."""
        if (results or is_busy) and (data := records.stored(self._run_at)):
            return [Run.of(data, self._run_at)]
        with ThreadPoolExecutor(_READERS) as readers:
            return list(readers.map(self._record, sorted(results)))

    def _check_runs(self, runs: Sequence[Run], model: Identity | None) -> None:
        if refusal := next(filter(None, (x.refusal(self._settings, model) for x in runs)), None):
            raise FileExistsError(f"{self.location} {refusal}")

    def _clear(self) -> None:
        """With no lock, other tasks may be doing the same."""
        for name in self._results():
            for at in (
                self.location / name,
                self._records / f"{name}{rejects.SUFFIX}",
                self._record_at(name),
            ):
                with self._writing(), suppress(FileNotFoundError):
                    at.remove()

    def _drafts(self, shards: Sequence[Shard], *, is_alone: bool = False) -> list[Location]:
        """Theirs, which a process leaves only if it is killed. The folder's may be in use."""
        targets = [*map(self._rejects_at, shards), *[self._run_at] * is_alone]
        targets += [
            x for name in map(_name, shards) for x in (self.location / name, self._record_at(name))
        ]
        found = (top / name for top in (self.location, self.rejects) for name in top.files())
        return list(drafts_of(targets, found))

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

    def _state(self, shard: Shard) -> tuple[Shard, ShardRecord, bool]:
        self._check_runs([record := self._record_of(shard)], None)
        is_whole = record.size == (self.location / _name(shard)).info().size
        return shard, record, is_whole and record.is_current(shard.location)

    def _record_of(self, shard: Shard) -> ShardRecord:
        """Of a shard that has an output."""
        if not (record := self._record(name := _name(shard))).is_of(shard.location):
            raise FileExistsError(
                f"{self.location / name} was made from {record.origin}, not {shard.location}: "
                f"{ELSEWHERE}, or {AFRESH}"
            )
        return record

    def _record(self, name: str) -> ShardRecord:
        if not (data := records.stored(at := self._record_at(name))):
            raise FileExistsError(f"{self.location / name} exists: pass --overwrite to replace it")
        return ShardRecord.of(data, at)

    def _record_at(self, name: str) -> Location:
        return self._records / f"{name}.done"

    def _rejects_at(self, shard: Shard) -> Location:
        return self.rejects / f"{shard.name}{rejects.SUFFIX}"

    @contextmanager
    def _locked(self) -> Iterator[bool]:
        """Tells whether there are locks. An object store has none."""
        with ExitStack() as stack:
            lock = locks.exclusive(Path(self._records.path, "lock"))
            with self._writing():
                can_lock = not self.location.remote and stack.enter_context(lock)
            yield can_lock

    def _writing(self) -> AbstractContextManager[None]:
        return writing(str(self.location), ELSEWHERE, WriteError)


def _name(shard: Shard) -> str:
    """Its own, or with `.jsonl` where that format could hold no results."""
    suffix, codec = suffixes(shard.name)
    if suffix in WRITTEN:
        return shard.name
    return re.sub(r"(?=\.\w+$)", ".jsonl", shard.name) if codec else f"{shard.name}.jsonl"
