"""Results in a file, whose run can be resumed.

Beside an unfinished file lies its `.resume` record, which is replaced after each batch is on disk.
So a run may be killed at any moment: the next one cuts the file back to the record, and goes on.
"""

import fcntl
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, cast

import msgspec

from logitree import InvalidRequestError
from logitree_cli.jobs.identity import AFRESH, Identity
from logitree_cli.jobs.requests.items import Entry, json_of
from logitree_cli.jobs.writers.drafts import ELSEWHERE, WriteError, keep_mode
from logitree_cli.jobs.writers.formats import Format
from logitree_cli.jobs.writers.layout import Layout
from logitree_cli.jobs.writers.record import OF_AN_EARLIER_RELEASE, Record, read_record
from logitree_cli.jobs.writers.stream import Chunk, Output, discard
from logitree_cli.terminal import say
from logitree_nodes.runtime.disk import writing
from logitree_nodes.runtime.locks import lock


class File(Output):
    """A table, a packed file, or one that replaces another is written last, from rows that are
    kept beside it until then."""

    def __init__(self, path: Path, layout: Layout, *, overwrite: bool) -> None:
        super().__init__(layout)
        self._command = ""
        self._path, self._record_path = path, path.with_name(f"{path.name}.resume")
        is_begun = not overwrite and self._record_path.exists()
        waits, begun = path.with_name(f"{path.name}.partial"), Record()
        if is_begun and (path.exists() or waits.exists()):
            begun = read_record(self._record_path)
        if begun.knows_few_suffixes and not waits.exists():
            is_table = layout.format.is_table and not layout.format.codec
            self._layout = layout if is_table else replace(layout, format=Format())
        self._record = Record(may_replace=overwrite, replaces=overwrite and path.exists())
        is_converted = bool(self._layout.format.codec) or not self._layout.format.is_lines
        self._waits = is_converted or self._record.replaces or (begun.replaces and waits.exists())
        self._lines_path = waits if self._waits else path
        self.is_resumed = (
            is_begun and self._lines_path.exists() and (self._waits or not begun.replaces)
        )
        if self.is_resumed:
            self._resume()
        own_file = self.is_resumed and (self._record.may_replace or not self._waits)
        for taken, is_own in (path, own_file), (self._lines_path, self.is_resumed):
            if taken.exists() and not (overwrite or is_own):
                raise FileExistsError(f"{taken} exists: pass --overwrite to replace it")
        if overwrite and self._record_path.exists():
            say(f"Starting {path} again. Without --overwrite it would resume")

    @property
    def may_replace(self) -> bool:
        return self._record.may_replace

    def begin(self, command: str, model: Identity) -> None:
        self._command, self.model = command, model
        if not self.is_resumed:
            return
        first_command, _, words = self._record.run.partition(" ")
        first = Identity(words, self._record.context, self._record.fingerprint, self._record.source)
        if first_command != command:
            raise FileExistsError(
                f"{self._path} was begun by `{first_command}`, not `{command}`: {AFRESH}"
            )
        if not (words or model.words):  # Only its replies can tell.
            self.model = first
        elif refusal := first.refusal(model):
            raise FileExistsError(f"{self._path} {refusal}")
        say(f"Resuming {self._path} after {self.tally.read} rows")
        if self._record.is_older:
            say(OF_AN_EARLIER_RELEASE)
        if model.fingerprint and not first.fingerprint:
            say("They have no fingerprint, so only the model's name was checked")

    def skip_done(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        if _crc(map(json_of, islice(entries, self.tally.read))) != self._record.input_crc:
            raise InvalidRequestError(f"{self._path} was begun with other rows or flags: {AFRESH}")
        return entries

    def finish(self, copied: Any = None) -> None:
        # An empty input gives a file too.
        self._add(Chunk([], self._ending(copied), b"", self._lines, self.tally))
        with self._writing():
            if self._waits:
                self._layout.format.convert_into(self._lines_path, self._path)
                self._record_path.unlink()
            (self._lines_path if self._waits else self._record_path).unlink()

    def close(self) -> None:
        if self._file:
            discard(self._file)  # What the record counts is on disk already.

    def advice(self) -> str:
        again = ". To go on, run the same command, without --overwrite"
        return super().advice() + again * bool(self.tally.rows)

    def _resume(self) -> None:
        file = self._open("rb+")
        self._record = read_record(self._record_path)
        size = self._record.size
        kept = iter(lambda: file.read(min(size - file.tell(), 1 << 20)), b"")
        if _crc(kept) != self._record.output_crc:
            raise InvalidRequestError(
                f"{self._lines_path} has changed since it was begun: {AFRESH}"
            )
        self.tally, self._lines = self._record.tally, self._record.lines
        self._rejects_size = self._record.rejects_size
        self._layout = replace(self._layout, is_first=self._record.has_first_layout)

    def _store(self, chunk: Chunk) -> None:
        with self._writing():
            self._append(chunk)

    def _writing(self) -> AbstractContextManager[None]:
        kept = f". {self.tally.rows} rows are kept: the same command goes on, without --overwrite"
        return writing(self._path, ELSEWHERE + kept * bool(self.tally.rows), WriteError)

    def _append(self, chunk: Chunk) -> None:
        record = msgspec.structs.replace(
            self._record,
            run=f"{self._command} {self.model.words}",
            context=self.model.context,
            fingerprint=self.model.fingerprint,
            source=self.model.source,
        )
        # Opened only now, so that a run that cannot start destroys nothing.
        if not (file := self._file):
            if not (record.may_replace or self._waits) and self._path.exists():
                raise FileExistsError(f"{self._path} has appeared since this run began")
            record.save(self._record_path)
            file = self._open("ab")
            keep_mode(self._path, self._lines_path)
        file.truncate(record.size)
        file.write(data := chunk.data)
        file.flush()
        os.fsync(file.fileno())
        self._record = msgspec.structs.replace(
            record,
            size=record.size + len(data),
            lines=chunk.lines,
            rejects_size=record.rejects_size + len(chunk.rejects),
            input_crc=_crc(map(json_of, chunk.entries), record.input_crc),
            output_crc=_crc([data], record.output_crc),
            tally=chunk.tally,
        )
        self._record.save(self._record_path)
        self.tally = chunk.tally

    def _open(self, mode: str) -> BinaryIO:
        self._file = file = cast(BinaryIO, self._lines_path.open(mode))
        try:
            lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(
                f"another run is writing {self._path}: wait for it, or {ELSEWHERE}"
            ) from None
        return file


def _crc(pieces: Iterable[bytes], start: int = 0) -> int:
    return reduce(lambda crc, piece: zlib.crc32(piece, crc), pieces, start)
