"""Reads requests from files as people save them, a row at a time."""

import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

from logitree.errors import InvalidRequestError
from logitree.files import text
from logitree.files.delimited import header_delimiter, read_delimited
from logitree.files.json_rows import read_json
from logitree.files.rows import Reading, Row

FORMATS = "jsonl", "json", "csv", "tsv", "xlsx", "parquet", "text", "lines"

_BY_SUFFIX = {f".{name}": name for name in FORMATS} | {".ndjson": "jsonl", ".tab": "tsv"}
_BY_START = {b"PK\x03\x04": "xlsx", b"PAR1": "parquet"}
_REFUSED = {
    b"\x1f\x8b": "the file is compressed: unpack it first",
    b"\x28\xb5\x2f\xfd": "the file is compressed: unpack it first",
    b"\xd0\xcf\x11\xe0": "this is an .xls file, or a workbook with a password: save it as .xlsx",
    b"%PDF-": "this is a PDF: save its text as a .txt file",
}


def read_rows(file: io.BufferedReader, suffix: str, reading: Reading) -> Iterator[Row]:
    """The format is the user's, or else what the first bytes, the suffix or the first line say."""
    start = file.peek(8)
    if cause := next((cause for mark, cause in _REFUSED.items() if start.startswith(mark)), None):
        raise InvalidRequestError(cause)
    kind = reading.format or _BY_START.get(start[:4]) or _BY_SUFFIX.get(suffix.lower())
    if kind in _BY_START.values() and (reading.format or start[:4] in _BY_START):
        return _binary(file, kind == "xlsx", reading)
    pieces, head = text.pieces(file, reading), []
    for piece in pieces:
        head.append(piece)
        if piece.strip():
            break
    pieces, first = chain(head, pieces), "".join(head).lstrip()
    if kind not in ("text", "lines") and (kind in ("json", "jsonl") or _is_json(first)):
        return _renamed(read_json(pieces), reading)
    if kind not in ("text", "lines") and (kind or _is_table(first, suffix, reading)):
        return read_delimited(text.lines(pieces), reading)
    if kind != "lines":
        return iter([Row("the text", {reading.text_field: "".join(pieces)})] if first else [])
    numbered = enumerate((line.removesuffix("\n") for line in text.lines(pieces)), 1)
    return (Row(f"line {n}", {reading.text_field: line}) for n, line in numbered if line.strip())


def _is_json(first: str) -> bool:
    return bool(re.match(r'\[?\s*\{\s*("|$)|\[\s*\]?\s*$', first))


def _is_table(first: str, suffix: str, reading: Reading) -> bool:
    """Where plain text would do for a row, only a header makes a table."""
    if not reading.is_met_by([reading.text_field]):
        return True
    delimiter = header_delimiter(first, reading)
    return delimiter == "\t" or (delimiter is not None and suffix.lower() != ".txt")


def _renamed(rows: Iterator[Row], reading: Reading) -> Iterator[Row]:
    for place, fields in rows:
        renamed = {reading.renamed.get(name, name): value for name, value in fields.items()}
        if len(renamed) < len(fields):
            raise InvalidRequestError(f"{place}: --column gives it two fields of one name")
        yield Row(place, renamed)


def _binary(file: BinaryIO, is_xlsx: bool, reading: Reading) -> Iterator[Row]:
    if is_xlsx:  # Each takes a while to import.
        from logitree.files.xlsx import read_xlsx as read
    else:
        from logitree.files.parquet import read_parquet as read
    with tempfile.TemporaryFile() as copy:
        if not file.seekable():
            shutil.copyfileobj(file, copy)
        try:
            yield from read(file if file.seekable() else copy, reading)
        except InvalidRequestError:
            raise
        except Exception as error:  # Neither library's errors have a common base.
            kind = "an .xlsx workbook" if is_xlsx else "Parquet"
            raise InvalidRequestError(f"cannot read the file as {kind}: {error}") from None
