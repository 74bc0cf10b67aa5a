"""Turns finished JSON Lines into a table. A list or an object becomes JSON text in its cell."""

import codecs
import csv
import re
import shutil
import traceback
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZipFile

import msgspec

from logitree import InvalidRequestError, TooLargeError
from logitree_cli.jobs.writers.probabilities import LABELS, Probabilities

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
# A text that a sheet reads as a number, and shows again as it was. Not +44 or -007.
_SAFE_NUMBER = re.compile(r"(?=.{2,12}$)-(?!0$|0\.0000)(0|[1-9][0-9]*)(\.[0-9]*[1-9])?")
_XLSX_ROWS, _XLSX_COLUMNS, _XLSX_CHARACTERS = 1 << 20, 1 << 14, 32767


class _Rows:
    """Read from the file each time, so that no more than a row is held."""

    def __init__(self, path: Path, guarded: Container[str] | None) -> None:
        self.path = path
        labels = (_value(raw) for x in self._lines() if (raw := _fields(x).get(LABELS)))
        self._probabilities = Probabilities(labels)
        self.kinds: dict[str, set[type]] = {}  # Of the values in each column.
        for row in self._read():
            for name, value in row.items():
                self.kinds.setdefault(name, set()).update(() if value is None else [type(value)])
        self.guards = [guarded is None or name in guarded for name in self.kinds]

    def __iter__(self) -> Iterator[list[Any]]:
        return ([row.get(name) for name in self.kinds] for row in self._read())

    def _read(self) -> Iterator[dict[str, Any]]:
        return (self._probabilities.spread(_row(line)) for line in self._lines())

    def _lines(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            yield from file


class _Wide(int):
    """An integer that a spreadsheet would round."""


_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def _row(line: bytes) -> dict[str, Any]:
    return {name: _value(raw) for name, raw in _fields(line).items()}


def _value(raw: msgspec.Raw) -> Any:
    """A number that no table can hold stays text."""
    with suppress(msgspec.DecodeError):
        if type(value := msgspec.json.decode(raw)) is not int or abs(value) < 10**15:
            return value
        if abs(value) < 1 << 63:
            return _Wide(value)
    return bytes(raw).decode()


def check_fit(suffix: str, place: str, index: int, line: bytes) -> None:
    """So that a row is refused as soon as it, or its result, is known."""
    if suffix != ".xlsx":
        return
    row, other = _row(line), "write another kind of file, such as .parquet"
    row.pop(LABELS, None)
    if index + 1 >= _XLSX_ROWS or len(row) > _XLSX_COLUMNS:
        raise InvalidRequestError(
            f"{place}: a sheet has {_XLSX_ROWS - 1} rows under its header, and {_XLSX_COLUMNS} "
            f"columns: {other}"
        )
    for name, value in row.items():
        # Excel counts an emoji as two.
        length = max(len(text.encode("utf-16-le")) for text in (name, _text(value))) // 2
        if length > _XLSX_CHARACTERS:
            raise InvalidRequestError(
                f"{place}: {name[:100]} is past the {_XLSX_CHARACTERS} characters of a sheet's "
                f"cell, with {length}: shorten that row, or {other}"
            )


def convert(lines: Path, file: BinaryIO, suffix: str, guarded: Container[str] | None) -> None:
    WRITERS[suffix](_Rows(lines, guarded), file)


def _text(value: Any) -> str:
    return str(value) if isinstance(value, str | _Wide) else msgspec.json.encode(value).decode()


def _delimited(delimiter: str, rows: _Rows, file: BinaryIO) -> None:
    def cell(value: Any, is_guarded: bool) -> str:
        text = "" if value is None else _text(value)
        changes = is_guarded and _FORMULA.match(text) and not _SAFE_NUMBER.fullmatch(text)
        return f"'{text}" if changes and isinstance(value, str) else text

    text = codecs.getwriter("utf-8-sig")(file)  # Excel needs the mark.
    # With every cell quoted, a reader that expects another delimiter cannot split one.
    writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL)
    writer.writerows(map(cell, row, rows.guards) for row in chain([list(rows.kinds)], rows))


def _xlsx(rows: _Rows, file: BinaryIO) -> None:
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    # Its parts wait beside the rows, so that there is one disk to fill, and nothing is left on it.
    (parts := rows.path.with_name(f".{rows.path.name}.parts")).mkdir(exist_ok=True)
    try:
        book = Workbook(file, {"constant_memory": True, "tmpdir": parts, "use_zip64": True})
        book.set_properties({"created": datetime(2000, 1, 1)})  # The same rows, the same bytes.
        _fill(book.add_worksheet("results"), rows)
        book.close()
    except FileCreateError as error:
        _abandon(cause := error.args[0])
        raise cause from None
    finally:
        shutil.rmtree(parts, ignore_errors=True)


def _fill(sheet: Any, rows: _Rows) -> None:
    names = list(rows.kinds)
    native = {bool: sheet.write_boolean, int: sheet.write_number, float: sheet.write_number}
    for at, row in enumerate(chain([names], rows)):
        for column, value in ((n, x) for n, x in enumerate(row) if x is not None):
            own = native.get(type(value))
            if own(at, column, value) if own else sheet.write_string(at, column, _text(value)):
                raise TooLargeError(
                    f"{names[column][:100]} of result {at} does not fit a sheet, which takes "
                    f"{_XLSX_COLUMNS} columns and {_XLSX_CHARACTERS} characters in a cell. All "
                    "the results are kept, as JSON Lines, in the .partial file"
                )


def _abandon(failure: OSError) -> None:
    """The library leaves its archive open, which would fail again, aloud, when it is collected."""
    for frame, _ in traceback.walk_tb(failure.__traceback__):
        for value in frame.f_locals.values():
            if isinstance(value, ZipFile):
                with suppress(OSError, ValueError):
                    value.close()


def _parquet(rows: _Rows, file: BinaryIO) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    native = [
        ({bool}, pa.bool_()),
        *((kinds, pa.int64()) for kinds in ({int}, {_Wide}, {int, _Wide})),
        ({float}, pa.float64()),
        ({int, float}, pa.float64()),
    ]
    types = [next((t for own, t in native if own == kinds), None) for kinds in rows.kinds.values()]
    schema = pa.schema(zip(rows.kinds, [own or pa.string() for own in types], strict=True))
    with ParquetWriter(file, schema) as writer:
        unwritten = iter(rows)
        while batch := list(islice(unwritten, 4096)):
            columns = [
                [x if own or x is None else _text(x) for x in column]
                for own, column in zip(types, zip(*batch, strict=True), strict=True)
            ]
            writer.write_table(pa.table(columns, schema=schema))


WRITERS: dict[str, Callable[[_Rows, BinaryIO], None]] = {
    ".csv": partial(_delimited, ","),
    ".tsv": partial(_delimited, "\t"),
    ".xlsx": _xlsx,
    ".parquet": _parquet,
}
