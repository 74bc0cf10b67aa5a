"""What every output does with a batch. This one is a stream of JSON Lines, and cannot resume."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple, cast

import msgspec

from logitree import InvalidRequestError
from logitree_cli.jobs.answerer import Answered
from logitree_cli.jobs.identity import Identity
from logitree_cli.jobs.outcomes import Outcome
from logitree_cli.jobs.readers.rows import Bad
from logitree_cli.jobs.requests.columns import FlagError
from logitree_cli.jobs.requests.items import Entry, Item
from logitree_cli.jobs.summary.tally import Counted, Tally
from logitree_cli.jobs.writers import rejects, tables
from logitree_cli.jobs.writers.drafts import ELSEWHERE, WriteError
from logitree_cli.jobs.writers.layout import Layout, Line
from logitree_cli.jobs.writers.rejects import Rejects
from logitree_cli.terminal import shown_json
from logitree_nodes.runtime.disk import writing

_SPARSE_COLUMNS = 1000


class Chunk(NamedTuple):
    """What one batch adds. `lines` and `tally` count the earlier batches too."""

    entries: Sequence[Entry]
    data: bytes
    rejects: bytes
    lines: int
    tally: Tally


class _Made(NamedTuple):
    lines: list[Line]
    counted: Counted


class Output:
    is_resumed = False

    def __init__(self, layout: Layout, file: BinaryIO | None = None) -> None:
        self._layout, self._file = layout, file
        self.rejects: Rejects | None = None
        self.tally, self.model = Tally(), Identity()
        self._lines = self._rejects_size = self._widest = 0
        self._columns = set[str]()

    @property
    def may_replace(self) -> bool:
        """Whether the run began with --overwrite, which one that resumes it leaves out."""
        return False

    @property
    def rejects_name(self) -> str:
        return str(self.rejects.path) if self.rejects else "the file of rejects"

    def checked(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        """Refuses what a sheet cannot hold before it is scored."""
        is_checked = self._layout.format.suffix == ".xlsx" and not self._layout.skips
        for index, entry in enumerate(entries):
            if is_checked and isinstance(entry, Item) and not self._layout.bounds:
                copied = msgspec.json.encode(self._layout.copied(entry))
                tables.check_fit(".xlsx", entry.place, index, copied)
            yield entry

    def begin(self, command: str, model: Identity) -> None:
        """Takes what tells this run from another on the same rows."""
        self.model = model

    def skip_done(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        return entries

    def write(self, batch: Answered) -> None:
        lines, refused = list[Line](), list[bytes]()
        count, counted = self._lines, list[Counted]()
        pairs = zip(batch.entries, batch.outcomes, strict=True)
        for index, (item, outcome) in enumerate(pairs, self.tally.read):
            made = self._made(cast(Item, item), outcome, index, count)
            if isinstance(made, Bad):
                refused.append(rejects.encode(made, index))
            else:
                lines += made.lines
                counted.append(made.counted)
                count += len(made.lines) * made.counted.is_kept
        if self._layout.format.is_table or self._layout.format.is_typed:
            self._check_columns(lines)
        tally = self.tally + Tally.of(counted) + Tally(stats=batch.stats, rejected=len(refused))
        self._add(Chunk(batch.entries, self._encoded(lines), b"".join(refused), count, tally))

    def finish(self, copied: Any = None) -> None:
        """`copied` is the schema of the input's own columns, for an output with no row."""

    def close(self) -> None:
        pass

    def advice(self) -> str:
        return f"Rows written before it stopped: {self.tally.rows - self.tally.dropped}"

    def _add(self, chunk: Chunk) -> None:
        if self.rejects:
            self.rejects.append(self._rejects_size, chunk.rejects)
        self._store(chunk)
        self.tally, self._lines = chunk.tally, chunk.lines
        self._rejects_size += len(chunk.rejects)

    def _made(self, item: Item, outcome: Outcome | Bad, index: int, before: int) -> _Made | Bad:
        """`before` counts the lines that the file has so far."""
        if isinstance(outcome, Bad):
            return outcome
        if self._layout.is_first:  # Its earlier rows lack these.
            outcome = outcome._replace(by_method={})
        is_kept, suffix = self._layout.keeps(outcome), self._layout.format.suffix
        try:
            rows = list(self._layout.rows(item, outcome, index))
            for at, row in enumerate(rows, before) if is_kept and suffix == ".xlsx" else ():
                tables.check_fit(suffix, item.place, at, msgspec.json.encode(row))
        except InvalidRequestError as error:
            bad = item.refused(str(error).removeprefix(f"{item.place}: "))
            if self._layout.skips:
                return bad
            raise bad.error() from None
        lines = [Line(row, item.row.stored, is_kept) for row in rows]
        return _Made(lines, Counted(item, outcome, is_kept))

    def _check_columns(self, lines: Sequence[Line]) -> None:
        """If each row has fields of its own, a table grows with the square of their number."""
        for line in lines:
            self._columns.update(line.row)
            self._widest = max(self._widest, len(line.row))
        if (count := len(self._columns)) > 2 * self._widest + _SPARSE_COLUMNS:
            raise FlagError(
                f"the rows have {count} different fields so far, and none has over {self._widest}, "
                "so a table would be mostly empty: write .jsonl"
            )

    def _encoded(self, lines: Sequence[Line]) -> bytes:
        if not self._layout.format.is_typed:
            return b"".join(msgspec.json.encode(x.row) + b"\n" for x in lines if x.is_kept)
        from logitree_cli.jobs.writers import typed  # pyarrow takes a while to import.

        return typed.encode(lines, self._layout)

    def _ending(self, copied: Any) -> bytes:
        """A typed file needs its columns, though it has seen no row."""
        if self.tally.rows or not self._layout.format.is_typed:
            return b""
        from logitree_cli.jobs.writers import typed

        return typed.encode_none(self._layout, copied)

    def _store(self, chunk: Chunk) -> None:
        file = self._file or sys.stdout.buffer
        try:
            with writing(file.name if self._file else "standard output", ELSEWHERE, WriteError):
                file.write(shown_json(chunk.data) if file.isatty() else chunk.data)
                self.tally = chunk.tally  # A reader may already have these, and interrupt.
                file.flush()
        except WriteError:
            discard(file)
            raise


def discard(file: BinaryIO) -> None:
    """Bytes that could not be written stay in its buffer, and would fail again as Python exits."""
    with suppress(OSError):
        file.close()
