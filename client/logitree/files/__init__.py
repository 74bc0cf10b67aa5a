"""Reads requests from files as people save them, a row at a time."""

import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import BinaryIO

from logitree.core.errors import InvalidRequestError
from logitree.core.fields import plain
from logitree.files import choices, text
from logitree.files.delimited import header_delimiter, read_delimited
from logitree.files.json_rows import read_json
from logitree.files.rows import Reading, Row
from logitree.files.table import HEADER_WITHIN

FORMATS = "jsonl", "json", "csv", "tsv", "xlsx", "parquet", "text", "lines"

_BY_SUFFIX = {f".{name}": name for name in FORMATS} | {".ndjson": "jsonl", ".tab": "tsv"}
_PROSE = ".txt", ".md", ".rst"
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
    pieces = text.pieces(file, reading)
    if kind in ("text", "lines"):
        return _plain(pieces, kind, reading)
    guessing = not (kind or reading.renamed) and reading.is_met_by([reading.text_field])
    head = list(_up_to_text(pieces))
    first = "".join(head).lstrip()
    if kind in ("json", "jsonl") or _is_json(first, strictly=guessing):
        reading.notice_unused("the file is JSON", "--column", "--encoding", "--format")
        return _named(read_json(chain(head, pieces)), reading)
    if guessing and not _is_header(first, suffix, reading, first=True):
        head += islice(pieces, HEADER_WITHIN - 1)
        if not any(_is_header(line, suffix, reading, first=False) for line in head):
            if first and not suffix:
                reading.notice(f"No header names {reading.needs}, so this is read as one text")
            return _plain(chain(head, pieces), "text", reading)
    return read_delimited(text.lines(chain(head, pieces)), reading)


def _up_to_text(pieces: Iterator[str]) -> Iterator[str]:
    for piece in pieces:
        yield piece
        if piece.strip():
            return


def _is_json(first: str, *, strictly: bool) -> bool:
    """Strictly, a whole line must also end as a line of JSON does."""
    if strictly and first.endswith("\n") and not first.rstrip().endswith(tuple("{}[],")):
        return False
    return bool(re.match(r'\[?\s*\{\s*("|$)|\[\s*\]?\s*$', first))


def _is_header(line: str, suffix: str, reading: Reading, *, first: bool) -> bool:
    """Where plain text would do for a row, a header must not look like prose."""
    any_field = replace(reading, required=[tuple(reading.known)])
    delimiter = header_delimiter(line, any_field if reading.filled else reading)
    if delimiter in (None, "\t") or suffix.lower() in _PROSE:
        return delimiter == "\t"
    return first or (str(delimiter) in line and f"{delimiter} " not in line)


def _plain(pieces: Iterator[str], kind: str, reading: Reading) -> Iterator[Row]:
    reading.notice_unused("the file is plain text", "--encoding", "--format")
    lines = ((f"line {n}", x.removesuffix("\n")) for n, x in enumerate(text.lines(pieces), 1))
    for place, own in [("the text", "".join(pieces))] if kind == "text" else lines:
        if own.strip():
            yield Row(place, fields := {reading.text_field: own}, fields)


def _named(rows: Iterator[Row], reading: Reading) -> Iterator[Row]:
    """JSON's rows, with the fields that a table's columns would give."""
    met, place = set[str](), None
    for place, fields, columns in rows:
        met |= fields.keys() & reading.renamed
        named = {reading.renamed.get(name, name): value for name, value in fields.items()}
        if len(named) < len(fields):
            raise InvalidRequestError(f"{place}: --column gives it two fields of one name")
        if "choices" in reading.known and "choices" not in named:
            ones = {name: plain(name, x) for name, x in named.items() if choices.place_of(name)}
            named = choices.gathered(named | ones)
        yield Row(place, named, columns)
    if place:
        reading.check_renamed(met)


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
            raise InvalidRequestError(
                f"cannot read the file as {kind}: it is cut short, damaged or of another format. "
                f"Copy or save it again ({str(error).strip()[:200]})"
            ) from None
