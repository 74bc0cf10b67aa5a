"""Rows from CSV or TSV. The delimiter is the one that makes a header."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, count, islice
from typing import Any, Self

from logitree.core.errors import InvalidRequestError
from logitree_cli.jobs.readers.margins import without_margins
from logitree_cli.jobs.readers.rows import MAX_ROW, TOO_LONG, Bad, Reading, Row
from logitree_cli.jobs.readers.table import (
    HEADER_WITHIN,
    Records,
    header_of,
    is_alone,
    is_header,
    loose_header,
    no_header,
    read_table,
    under_header,
)
from logitree_cli.jobs.readers.text import FENCE, Long

DELIMITERS = ",;\t|"
_NONE = "\x1f"  # A lone column has no delimiter.
_LONGEST_CELL = 1 << 30


def read_delimited(lines: Iterator[str], reading: Reading) -> Iterator[Row | Bad]:
    used = "--column", "--columns", "--encoding", "--format", "--no-quoting"
    reading.notice_unused("the file is CSV or TSV", *used)
    blank, first = next((x for x in enumerate(lines) if x[1].strip()), (0, ""))
    lines, above = chain([first], lines), list[str]()

    def table(above: list[str], rest: Iterator[str], mark: str) -> Iterator[Row | Bad]:
        return _table(above, _Lines(rest, blank + len(above)), mark, reading)

    if reading.header:
        start = list(islice(lines, HEADER_WITHIN))
        above = start[:1] if FENCE.fullmatch(first) else []
        return table(above, chain(start[len(above) :], lines), _giving_width(start, reading))
    for line in islice(lines, HEADER_WITHIN):
        if delimiter := header_delimiter(line, reading):
            own = [line]
            if is_alone(_splits(line)[delimiter]):
                own += _through_a_row(lines)
                if (mark := header_delimiter(own[-1], reading)) and not is_alone(
                    _splits(own[-1])[mark]
                ):
                    above, own, delimiter = above + own[:-1], own[-1:], mark
            return table(above, chain(own, lines), delimiter)
        above.append(line)
    if reading.filled:
        widest = [max(_splits(line).items(), key=lambda split: len(split[1])) for line in above]
        if (top := loose_header([cells for _, cells in widest], reading)) is not None:
            return table(above[:top], chain(above[top:], lines), widest[top][0])
    if first:
        raise no_header(reading, first)
    return iter(())


def header_delimiter(line: str, reading: Reading) -> str | None:
    splits = _splits(line)
    found = [mark for mark, cells in splits.items() if is_header(cells, reading)]
    return max(found, key=lambda mark: len(splits[mark]), default=None)


def _giving_width(top: list[str], reading: Reading) -> str:
    """The delimiter that cuts the most rows into as many cells as `--columns` names."""
    if (wanted := len(reading.header)) == 1:
        return _NONE
    quoting: Any = csv.QUOTE_MINIMAL if reading.quoting else csv.QUOTE_NONE
    csv.field_size_limit(_LONGEST_CELL)
    rows = {mark: csv.reader(top, delimiter=mark, quoting=quoting) for mark in "\t;,|"}
    widths = {mark: [len(cells) for cells in own if any(cells)] for mark, own in rows.items()}
    mark = max(widths, key=lambda x: (widths[x].count(wanted), max(widths[x], default=0)))
    if 0 < (most := max(widths[mark], default=0)) < wanted:
        raise InvalidRequestError(f"--columns names {wanted} columns, and the file has {most}")
    return mark


def _through_a_row(lines: Iterator[str]) -> Iterator[str]:
    for line in islice(lines, HEADER_WITHIN):
        yield line
        if line.strip(f"{DELIMITERS} \n"):
            return


def _splits(line: str) -> dict[str, list[str]]:
    csv.field_size_limit(_LONGEST_CELL)
    return {mark: next(csv.reader([line], delimiter=mark)) for mark in _NONE + DELIMITERS}


class _RowTooLongError(Exception):
    pass


class _Lines:
    """For the library's reader, which would hold a row of any size."""

    def __init__(self, lines: Iterator[str], above: int) -> None:
        self._lines, self.number = lines, above
        self.start_row()

    def start_row(self) -> None:
        self.start, self._size, self._quotes = "", 0, 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        line = self._next()
        if self._size > MAX_ROW:
            raise _RowTooLongError
        return line

    def skip_row(self) -> None:
        """To where its quotes close. Nothing can close a line that is too long by itself."""
        with suppress(StopIteration):
            while self._quotes % 2 and not isinstance(self.start, Long):
                self._next()

    def skip_prose(self) -> int:
        """Through the next code fence. Tells how many lines that leaves out."""
        count = 0
        with suppress(StopIteration):
            while not FENCE.fullmatch(line := self._next()):
                count += bool(line.strip())
        return count

    def _next(self) -> str:
        line = next(self._lines)
        self.number, self.start = self.number + 1, self.start or line
        self._size += MAX_ROW + 1 if isinstance(line, Long) else len(line)
        self._quotes += line.quotes if isinstance(line, Long) else line.count('"')
        return line


def _table(above: list[str], lines: _Lines, mark: str, reading: Reading) -> Iterator[Row | Bad]:
    fences = sum(map(bool, map(FENCE.fullmatch, above)))
    if titles := sum(bool(line.strip(f"{DELIMITERS} \n")) for line in above) - fences:
        reading.notice(f"Lines skipped above the header: {titles}")
    records = _records(lines, mark, reading, is_fenced=bool(fences % 2))
    records = under_header(records, reading) if reading.header else records
    records = without_margins(_noting_doubts(records, mark, reading))
    return read_table(records, reading, semicolons=mark == ";")


def _records(lines: _Lines, delimiter: str, reading: Reading, *, is_fenced: bool) -> Records:
    quoting: Any = csv.QUOTE_MINIMAL if reading.quoting else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)
    header, is_reopened = None, False
    for number in count(lines.number + 1):
        lines.start_row()
        line = lines.number + 1
        place = f"row {number}" if line == number else f"row {number} (line {line})"
        try:
            if (cells := next(reader, None)) is None:
                return
        except _RowTooLongError:
            lines.skip_row()
            cause = f"{TOO_LONG}, since a quote in it runs on through line {lines.number}"
            if lines.number > line and reading.skipping:
                reading.notice(f"{place}: {cause}")
            yield Bad(place, cause if lines.number > line else TOO_LONG, lines.start[:1000])
            continue
        except csv.Error:
            raise InvalidRequestError(
                f"{place}: a cell starts with a quote, and does not end with one: "
                "put quotes around the whole cell, and double those inside it, or pass --no-quoting"
            ) from None
        if not FENCE.fullmatch(lines.start):
            is_blank = delimiter == _NONE and not "".join(cells).strip(DELIMITERS)
            if not (is_blank or (is_reopened and cells == header and not reading.header)):
                yield place, cells
            header, is_reopened = header or cells, False
        elif is_fenced:
            is_reopened = True
            if outside := lines.skip_prose():
                reading.notice(f"Lines skipped below a closing code fence: {outside}")
        else:
            reading.notice("A line that is only a code fence is no row, unless it has quotes")


def _noting_doubts(records: Records, delimiter: str, reading: Reading) -> Records:
    """A notice for the first row of each kind that is valid, but may not be what was meant."""
    yield (header := header_of(records))
    width, noted = sum(bool(name.strip()) for name in header[1]), set[str]()
    for record in records:
        if isinstance(record, Bad):
            yield record
            continue
        (place, cells), doubt = record, None
        if _holds_rows(cells, delimiter, len(header[1])):
            doubt = "a quoted cell seems to hold several rows. If it does, pass --no-quoting"
        elif len(cells) < width and "".join(cells).strip():
            doubt = "it has fewer cells than the header, so its last columns are read as empty"
        if doubt and doubt not in noted:
            noted.add(doubt)
            reading.notice(f"{place}: {doubt}")
        yield place, cells


def _holds_rows(cells: Sequence[str], delimiter: str, width: int) -> bool:
    """Texts often have both commas and line breaks, so the lines must also look like rows."""
    if not any(delimiter in cell and "\n" in cell for cell in cells):
        return False
    lines = delimiter.join(cells).split("\n")
    # In prose, a space follows a comma.
    ends = [line.count(delimiter) - line.count(f"{delimiter} ") for line in (lines[0], lines[-1])]
    alike = {line.count(delimiter) + 1 for line in lines} == {width}
    return delimiter == "\t" or alike or min(ends) >= max(width - 1, 1)
