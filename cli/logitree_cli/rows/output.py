"""Where results go, as JSON Lines.

Beside an unfinished file lies its `.resume` record, which is replaced after each batch is on disk.
So a run may be killed at any moment: the next one cuts the file back to the record, and goes on.
"""

import fcntl
import os
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from copy import deepcopy
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, cast

import msgspec

from logitree import Choice, InvalidRequestError, Stats
from logitree_cli.rows import tables
from logitree_cli.rows.identity import Identity
from logitree_cli.rows.source import Item
from logitree_cli.rows.tally import Tally
from logitree_nodes.runtime.disk import try_writing, writing

FORMAT_VERSION = 1
"""Of the rows that are written, and of the record."""

_AFRESH = "pass --overwrite to start again"
_ELSEWHERE = "pick another file with -o"


class WriteError(OSError):
    pass


class Output:
    """To a stream, which cannot be resumed."""

    def __init__(self, file: BinaryIO | None = None) -> None:
        self._file, self.tally, self.model = file, Tally(), Identity()
        self._with_inputs = False

    def checked(self, items: Iterator[Item]) -> Iterator[Item]:
        return items

    def begin(self, command: str, model: Identity) -> None:
        """Takes what tells this run from another on the same rows."""
        self.model = model

    def skip_done(self, items: Iterator[Item]) -> Iterator[Item]:
        return items

    def write(self, batch: Sequence[Item], results: Sequence[Any], stats: Stats) -> None:
        lines, tally = [], deepcopy(self.tally)
        for item, result in zip(batch, results, strict=True):
            given = (
                result.index if isinstance(result, Choice) else getattr(result, "text", "").strip()
            )
            correct = None if item.gold is None else given == item.gold
            lines.append(self._flat(item, result, tally.rows, correct))
            tally.add(item.request, result, correct)
        tally.stats += stats
        self._store(batch, b"".join(lines), tally)

    def finish(self) -> None:
        pass

    def close(self) -> None:
        pass

    def advice(self) -> str:
        return f"Rows written before it stopped: {self.tally.rows}"

    def _store(self, batch: Sequence[Item], lines: bytes, tally: Tally) -> None:
        file = self._file or sys.stdout.buffer
        try:
            with writing(file.name if self._file else "standard output", _ELSEWHERE, WriteError):
                file.write(lines)
                self.tally = tally
                file.flush()
        except WriteError:
            _discard(file)
            raise

    def _flat(self, item: Item, result: Any, index: int, correct: bool | None) -> bytes:
        """The result, and the row's other fields. One with a result's name becomes `input_name`."""
        own = msgspec.structs.asdict(result) | {
            "i": index,
            "isolated": getattr(result, "isolated", None) or None,
        }
        own |= {} if item.gold is None else {"correct": correct}
        row = {name: x for name, x in own.items() if x is not None and x is not msgspec.UNSET}
        row |= {"key": None} if own["key"] is None else {}
        for name, value in (item.fields if self._with_inputs else item.request.extra).items():
            if name != "key":
                while name in (*result.__struct_fields__, *row, "format_version"):
                    name = f"input_{name}"
                row[name] = value
        return msgspec.json.encode(row | {"format_version": FORMAT_VERSION}) + b"\n"


class _Record(msgspec.Struct):
    format_version: int
    run: str = ""  # The command, and the model's words.
    context: int = 0
    fingerprint: str = ""
    source: str = ""
    may_replace: bool = False
    size: int = 0
    input_crc: int = 0
    output_crc: int = 0
    tally: Tally = msgspec.field(default_factory=Tally)


class _File(Output):
    """A table is written last, from lines that are kept beside it until then."""

    def __init__(self, path: Path, *, overwrite: bool) -> None:
        super().__init__()
        self._command, self._with_inputs = "", path.suffix.lower() in tables.WRITERS
        self._path, self._record_path = path, path.with_name(f"{path.name}.resume")
        self._lines_path = path.with_name(f"{path.name}.partial") if self._with_inputs else path
        self._record = _Record(FORMAT_VERSION, may_replace=overwrite)
        self._resumed = not overwrite and self._record_path.exists() and self._lines_path.exists()
        if self._resumed:
            self._resume()
        own_file = self._resumed and (self._record.may_replace or not self._with_inputs)
        for taken, is_own in (path, own_file), (self._lines_path, self._resumed):
            if taken.exists() and not (overwrite or is_own):
                raise FileExistsError(f"{taken} exists: pass --overwrite to replace it")
        if overwrite and self._record_path.exists():
            print(f"Starting {path} again. Without --overwrite it would resume", file=sys.stderr)

    def checked(self, items: Iterator[Item]) -> Iterator[Item]:
        for index, item in enumerate(items):
            tables.check_fit(self._path, item.place, index, msgspec.json.encode(item.fields))
            yield item

    def begin(self, command: str, model: Identity) -> None:
        self._command, self.model = command, model
        if not self._resumed:
            return
        first_command, _, words = self._record.run.partition(" ")
        first = Identity(words, self._record.context, self._record.fingerprint, self._record.source)
        if first_command != command:
            raise FileExistsError(
                f"{self._path} was begun by `{first_command}`, not `{command}`: {_AFRESH}"
            )
        if not (words or model.words):  # Only its replies can tell.
            self.model = first
        elif not first.admits(model):
            raise FileExistsError(
                f"{self._path} was begun by {first}, and this run has {model}: use the first, "
                f"or {_AFRESH}"
            )
        print(f"Resuming {self._path} after {self.tally.rows} rows", file=sys.stderr)
        if model.fingerprint and not first.fingerprint:
            print("They have no fingerprint, so only the model's name was checked", file=sys.stderr)

    def skip_done(self, items: Iterator[Item]) -> Iterator[Item]:
        if _crc(item.json for item in islice(items, self.tally.rows)) != self._record.input_crc:
            raise InvalidRequestError(f"{self._path} was begun with other rows or flags: {_AFRESH}")
        return items

    def finish(self) -> None:
        self._store([], b"", self.tally)  # An empty input gives a file too.
        with self._writing():
            if self._with_inputs:
                tables.convert(self._lines_path, self._path)
                self._record_path.unlink()
            (self._lines_path if self._with_inputs else self._record_path).unlink()

    def close(self) -> None:
        if self._file:
            _discard(self._file)  # What the record counts is on disk already.

    def advice(self) -> str:
        again = ". To go on, run the same command, without --overwrite"
        return super().advice() + again * bool(self.tally.rows)

    def _resume(self) -> None:
        file = self._open("rb+")
        try:
            self._record = msgspec.json.decode(self._record_path.read_bytes(), type=_Record)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise InvalidRequestError(f"{self._record_path} is damaged: {_AFRESH}") from None
        size = self._record.size
        kept = iter(lambda: file.read(min(size - file.tell(), 1 << 20)), b"")
        if self._record.format_version != FORMAT_VERSION or _crc(kept) != self._record.output_crc:
            raise InvalidRequestError(
                f"{self._lines_path} has changed since it was begun: {_AFRESH}"
            )
        self.tally = self._record.tally

    def _flat(self, item: Item, result: Any, index: int, correct: bool | None) -> bytes:
        line = super()._flat(item, result, index, correct)
        tables.check_fit(self._path, item.place, index, line)
        return line

    def _store(self, batch: Sequence[Item], lines: bytes, tally: Tally) -> None:
        with self._writing():
            self._append(batch, lines, tally)

    def _writing(self) -> AbstractContextManager[None]:
        kept = f". {self.tally.rows} rows are kept: the same command goes on, without --overwrite"
        return writing(self._path, _ELSEWHERE + kept * bool(self.tally.rows), WriteError)

    def _append(self, batch: Sequence[Item], lines: bytes, tally: Tally) -> None:
        record = msgspec.structs.replace(
            self._record,
            run=f"{self._command} {self.model.words}",
            context=self.model.context,
            fingerprint=self.model.fingerprint,
            source=self.model.source,
        )
        # Opened only now, so that a run that cannot start destroys nothing.
        if not (file := self._file):
            if not (record.may_replace or self._with_inputs) and self._path.exists():
                raise FileExistsError(f"{self._path} has appeared since this run began")
            self._save(record)
            file = self._open("ab")
        file.truncate(record.size)
        file.write(lines)
        file.flush()
        os.fsync(file.fileno())
        self._record = msgspec.structs.replace(
            record,
            size=record.size + len(lines),
            input_crc=_crc((item.json for item in batch), record.input_crc),
            output_crc=_crc([lines], record.output_crc),
            tally=tally,
        )
        self._save(self._record)
        self.tally = tally

    def _open(self, mode: str) -> BinaryIO:
        self._file = file = cast(BinaryIO, self._lines_path.open(mode))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(
                f"another run is writing {self._path}: wait for it, or {_ELSEWHERE}"
            ) from None
        return file

    def _save(self, record: _Record) -> None:
        with tables.replacing(self._record_path) as draft:
            draft.write_bytes(msgspec.json.encode(record))


def open_output(path: Path | None, source: Path | None, *, overwrite: bool) -> Output:
    if path is None:
        if not sys.stdout:
            raise WriteError("standard output is closed: name a file with -o")
        return Output()
    with writing(path, _ELSEWHERE, WriteError):
        if path.is_dir() or not path.parent.is_dir():
            raise NotADirectoryError(f"{path} must name a file in a folder that exists")
        if path.exists() and (not path.is_file() or path.parent == Path("/dev")):
            return Output(path.open("ab"))
        if source and path.exists() and path.samefile(source):
            raise FileExistsError(f"{path} is the input file: {_ELSEWHERE}")
        try_writing(path)
        return _File(path, overwrite=overwrite)


def _discard(file: BinaryIO) -> None:
    """Bytes that could not be written stay in its buffer, and would fail again as Python exits."""
    with suppress(OSError):
        file.close()


def _crc(pieces: Iterable[bytes], start: int = 0) -> int:
    return reduce(lambda crc, piece: zlib.crc32(piece, crc), pieces, start)
