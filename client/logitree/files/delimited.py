"""Rows from CSV or TSV. The delimiter is the one that makes a header."""

import csv
from collections.abc import Iterator, Sequence
from itertools import chain, count, islice
from typing import Any

from logitree.core.errors import InvalidRequestError
from logitree.files.rows import Bad, Reading, Row
from logitree.files.table import (
    HEADER_WITHIN,
    Records,
    is_alone,
    is_header,
    loose_header,
    no_header,
    read_table,
    under_header,
)

DELIMITERS = ",;\t|"
_NONE = "\x1f"  # A lone column has no delimiter.
_LONGEST_CELL = 1 << 30


def read_delimited(lines: Iterator[str], reading: Reading) -> Iterator[Row | Bad]:
    used = "--column", "--columns", "--encoding", "--format", "--no-quoting"
    reading.notice_unused("the file is CSV or TSV", *used)
    if reading.header:
        start = list(islice(lines, HEADER_WITHIN))
        return _table([], chain(start, lines), _giving_width(start, reading), reading)
    above: list[str] = []
    for line in islice(lines, HEADER_WITHIN):
        if delimiter := header_delimiter(line, reading):
            own = [line]
            if is_alone(_splits(line)[delimiter]):
                own += _through_a_row(lines)
                if (mark := header_delimiter(own[-1], reading)) and not is_alone(
                    _splits(own[-1])[mark]
                ):
                    above, own, delimiter = above + own[:-1], own[-1:], mark
            return _table(above, chain(own, lines), delimiter, reading)
        above.append(line)
    if reading.filled:
        widest = [max(_splits(line).items(), key=lambda split: len(split[1])) for line in above]
        if (top := loose_header([cells for _, cells in widest], reading)) is not None:
            return _table(above[:top], chain(above[top:], lines), widest[top][0], reading)
    if first := next((line for line in above if line.strip()), None):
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


def _table(
    above: list[str], lines: Iterator[str], mark: str, reading: Reading
) -> Iterator[Row | Bad]:
    if titles := sum(bool(line.strip(f"{DELIMITERS} \n")) for line in above):
        reading.notice(f"Lines skipped above the header: {titles}")
    records: Records = _records(lines, mark, len(above), reading)
    records = under_header(records, reading) if reading.header else records
    return read_table(_noting_doubts(records, mark, reading), reading, semicolons=mark == ";")


def _records(lines: Iterator[str], delimiter: str, above: int, reading: Reading) -> Records:
    quoting: Any = csv.QUOTE_MINIMAL if reading.quoting else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)
    for number in count(above + 1):
        line = above + reader.line_num + 1
        place = f"row {number}" if line == number else f"row {number} (line {line})"
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error:
            raise InvalidRequestError(
                f"{place}: a cell starts with a quote, and does not end with one: "
                "put quotes around the whole cell, and double those inside it, or pass --no-quoting"
            ) from None
        if delimiter != _NONE or "".join(cells).strip(DELIMITERS):
            yield place, cells


def _noting_doubts(records: Records, delimiter: str, reading: Reading) -> Records:
    """A notice for the first row of each kind that is valid, but may not be what was meant."""
    yield (header := next(records))
    width, noted = sum(bool(name.strip()) for name in header[1]), set[str]()
    for place, cells in records:
        doubt = None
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
