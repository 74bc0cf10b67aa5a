"""What an output's name asks for. Rows are encoded as they come, and some converted at the end."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import BinaryIO, NamedTuple, Self

from logitree_cli.jobs.readers.compression import suffixes
from logitree_cli.jobs.writers import tables
from logitree_cli.jobs.writers.drafts import replacing

_ARROW = ".arrow", ".feather"
WRITTEN = ".jsonl", ".json", ".ndjson", *tables.WRITERS, *_ARROW


class Format(NamedTuple):
    """By default, JSON Lines."""

    suffix: str = ""
    codec: str | None = None
    is_typed: bool = False  # Its rows wait as Arrow, and not as JSON Lines.
    is_array: bool = False  # Of JSON.
    guarded: frozenset[str] | None = None  # The only columns to keep a spreadsheet from running.

    @classmethod
    def of(cls, name: str | PurePath, *, keep_types: bool = False) -> Self:
        suffix, codec = suffixes(name)
        return cls(suffix, codec, suffix in _ARROW or (keep_types and suffix == ".parquet"))

    @property
    def is_table(self) -> bool:
        """Of cells, in which a list is JSON text."""
        return self.suffix in tables.WRITERS and not self.is_typed

    @property
    def is_lines(self) -> bool:
        return not (self.is_table or self.is_typed or self.is_array)

    @contextmanager
    def packing(self, file: BinaryIO) -> Iterator[BinaryIO]:
        if not self.codec:
            yield file
            return
        from pyarrow import CompressedOutputStream

        with CompressedOutputStream(file, self.codec) as packed:
            yield packed

    def convert(self, waiting: Path, file: BinaryIO) -> None:
        with self.packing(file) as target:
            if self.is_typed:
                from logitree_cli.jobs.writers import typed_files

                typed_files.convert(waiting, target, as_parquet=self.suffix == ".parquet")
            elif self.is_table:
                tables.convert(waiting, target, self.suffix, self.guarded)
            else:
                with waiting.open("rb") as lines:
                    (_as_array if self.is_array else shutil.copyfileobj)(lines, target)

    def convert_into(self, waiting: Path, target: Path) -> None:
        with replacing(target) as file:
            self.convert(waiting, file)


def _as_array(lines: BinaryIO, target: BinaryIO) -> None:
    target.write(b"[")
    for at, line in enumerate(lines):
        target.write(b"," * bool(at) + b"\n" + line.removesuffix(b"\n"))
    target.write(b"\n]\n")
