"""Where results go, as JSON Lines.

Beside an unfinished file lies its `.resume` record, which is replaced after each batch is on disk.
So a run may be killed at any moment: the next one cuts the file back to the record, and goes on.
"""

import fcntl
import os
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, cast

import msgspec

from logitree import Choice, InvalidRequestError, Stats
from logitree_cli.rows import tables
from logitree_cli.rows.source import Item
from logitree_cli.rows.tally import Tally

FORMAT_VERSION = 1
"""Of the rows that are written, and of the record."""

_AFRESH = "pass --overwrite to start again"


class Output:
    """To a stream, which cannot be resumed."""

    def __init__(self, file: BinaryIO | None = None) -> None:
        self._file, self.tally = file, Tally()
        self._with_inputs = False

    def checked(self, items: Iterator[Item]) -> Iterator[Item]:
        return items

    def begin(self, run: str) -> None:
        """Takes what tells this run from another on the same rows."""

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
        (file := self._file or sys.stdout.buffer).write(lines)
        self.tally = tally
        file.flush()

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
    run: str = ""
    may_replace: bool = False
    size: int = 0
    input_crc: int = 0
    output_crc: int = 0
    tally: Tally = msgspec.field(default_factory=Tally)


class _File(Output):
    """A table is written last, from lines that are kept beside it until then."""

    def __init__(self, path: Path, *, overwrite: bool) -> None:
        super().__init__()
        self._with_inputs = path.suffix.lower() in tables.WRITERS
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
        for item in items:
            tables.check_fit(self._path, item.place, item.fields)
            yield item

    def begin(self, run: str) -> None:
        if self._resumed and run != self._record.run:
            raise FileExistsError(f"{self._path} was begun by `{self._record.run}`: {_AFRESH}")
        if self._resumed:
            print(f"Resuming {self._path} after {self.tally.rows} rows", file=sys.stderr)
        self._record.run = run

    def skip_done(self, items: Iterator[Item]) -> Iterator[Item]:
        if _crc(item.json for item in islice(items, self.tally.rows)) != self._record.input_crc:
            raise InvalidRequestError(f"{self._path} was begun with other rows or flags: {_AFRESH}")
        return items

    def finish(self) -> None:
        self._store([], b"", self.tally)  # An empty input gives a file too.
        if self._with_inputs:
            tables.convert(self._lines_path, self._path)
            self._record_path.unlink()
        (self._lines_path if self._with_inputs else self._record_path).unlink()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def advice(self) -> str:
        again = ". To go on, run the same command, without --overwrite"
        return super().advice() + again * bool(self.tally.rows)

    def _resume(self) -> None:
        file = self._open("rb+")
        try:
            self._record = msgspec.json.decode(self._record_path.read_bytes(), type=_Record)
        except msgspec.DecodeError:
            raise InvalidRequestError(f"{self._record_path} is damaged: {_AFRESH}") from None
        size = self._record.size
        kept = iter(lambda: file.read(min(size - file.tell(), 1 << 20)), b"")
        if self._record.format_version != FORMAT_VERSION or _crc(kept) != self._record.output_crc:
            raise InvalidRequestError(
                f"{self._lines_path} has changed since it was begun: {_AFRESH}"
            )
        self.tally = self._record.tally

    def _store(self, batch: Sequence[Item], lines: bytes, tally: Tally) -> None:
        record = self._record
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
            raise FileExistsError(f"another run is writing {self._path}") from None
        return file

    def _save(self, record: _Record) -> None:
        with tables.replacing(self._record_path) as draft:
            draft.write_bytes(msgspec.json.encode(record))


def open_output(path: Path | None, source: Path | None, *, overwrite: bool) -> Output:
    if path is None:
        return Output()
    if path.is_dir() or not path.parent.is_dir():
        raise NotADirectoryError(f"{path} must name a file in a folder that exists")
    if path.exists() and (not path.is_file() or path.parent == Path("/dev")):
        return Output(path.open("ab"))
    if source and path.exists() and path.samefile(source):
        raise FileExistsError(f"{path} is the input file")
    return _File(path, overwrite=overwrite)


def _crc(pieces: Iterable[bytes], start: int = 0) -> int:
    return reduce(lambda crc, piece: zlib.crc32(piece, crc), pieces, start)
