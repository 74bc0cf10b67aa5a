"""Rows from an Excel workbook."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import date, datetime, time
from itertools import islice
from typing import Any, BinaryIO

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from logitree.core.errors import InvalidRequestError
from logitree_cli.jobs.readers.margins import without_margins
from logitree_cli.jobs.readers.rows import Bad, Reading, Row
from logitree_cli.jobs.readers.table import (
    HEADER_WITHIN,
    is_alone,
    is_header,
    loose_header,
    names_a_field,
    no_header,
    read_table,
    under_header,
)


def read_xlsx(file: BinaryIO, reading: Reading) -> Iterator[Row | Bad]:
    reading.notice_unused("the file is a workbook", "--column", "--columns", "--format", "--sheet")
    warnings.filterwarnings("ignore", module="openpyxl")  # About styles, which are not read.
    # A workbook gives either a formula's value or the formula, and a missing value needs both.
    with (
        closing(load_workbook(file, read_only=True, data_only=True)) as values,
        closing(load_workbook(file, read_only=True)) as formulas,
    ):
        name, top = _table(values, reading)
        if top > 1:
            reading.notice(f"The header is in row {top}, and the rows above it are skipped")
        rows = enumerate(zip(_cells(values[name]), _cells(formulas[name]), strict=True), 1)
        texts = ((f"row {n}", list(map(_checked_text, *row))) for n, row in rows if n >= top)
        records = under_header(texts, reading) if reading.header else texts
        yield from read_table(without_margins(records), reading)


def _table(book: Any, reading: Reading) -> tuple[str, int]:
    """The sheet that has the columns, and the row of its header."""
    names = [sheet.title for sheet in book.worksheets]
    if reading.sheet not in (None, *names):
        raise InvalidRequestError(f"there is no sheet {reading.sheet!r}, only {names}")
    found, tops = {}, dict[str, list[list[str]]]()
    for name in [reading.sheet] if reading.sheet else names:
        for number, row in enumerate(islice(_cells(book[name]), HEADER_WITHIN), 1):
            tops.setdefault(name, []).append(cells := list(map(_text, row)))
            if is_header(cells, reading) and not (name in found and is_alone(cells)):
                found[name] = number
            if name in found and any(cells) and not (found[name] == number and is_alone(cells)):
                break
    if reading.header:
        found = {name: 1 for name, rows in tops.items() if any(map(any, rows))}
    elif reading.filled and not found:
        loose = {name: loose_header(rows, reading) for name, rows in tops.items()}
        found = {name: top + 1 for name, top in loose.items() if top is not None}
        named = {x: top for x, top in found.items() if names_a_field(tops[x][top - 1], reading)}
        found = named or found
    if len(found) > 1:
        raise InvalidRequestError(f"the sheets {list(found)} all have rows: pick one with --sheet")
    if not found:
        first = next((cells for rows in tops.values() for cells in rows if any(cells)), [])
        raise no_header(reading, ", ".join(filter(None, first)))
    return found.popitem()


def _cells(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # Some programs store a wrong size, and rows past it would be lost.
    yield from sheet.iter_rows()


def _checked_text(cell: Any, written: Any) -> str:
    if written.data_type == "f" and (
        cell.data_type == "e" or (cell.value, cell.data_type) == (None, "n")
    ):
        raise InvalidRequestError(
            f"row {written.row}: the formula in {written.coordinate} has no value "
            f"({cell.value or 'open the workbook, and save it'})"
        )
    return _text(cell)


def _text(cell: Any) -> str:
    """As the sheet shows it, where that is plain to see."""
    match value := cell.value:
        case None:
            return ""
        case str():
            return re.sub(r"\r\n?", "\n", unescape(value))
        case bool():
            return str(value).upper()
        case int() if re.fullmatch("0+", cell.number_format or ""):
            return str(value).zfill(len(cell.number_format))
        case float():
            return f"{value:.15g}"
        case datetime() if value.time() == time():
            return date.isoformat(value)
    return str(value)
