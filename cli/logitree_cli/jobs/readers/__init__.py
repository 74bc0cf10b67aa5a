"""Reads requests from files as people save them, a row at a time."""

import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile, islice, tee
from typing import BinaryIO

from logitree.core.errors import InvalidRequestError
from logitree_cli.jobs.readers import text
from logitree_cli.jobs.readers.compression import unpacked
from logitree_cli.jobs.readers.delimited import header_delimiter, read_delimited
from logitree_cli.jobs.readers.json_rows import read_json, with_fields
from logitree_cli.jobs.readers.rows import TOO_LONG, Bad, Reading, Row
from logitree_cli.jobs.readers.table import HEADER_WITHIN

_Rows = Iterator[Row | Bad]

FORMATS = "jsonl", "json", "csv", "tsv", "xlsx", "parquet", "arrow", "text", "lines"

_ALIASES = {".ndjson": "jsonl", ".tab": "tsv", ".feather": "arrow"}
BY_SUFFIX = {f".{name}": name for name in FORMATS} | _ALIASES
_PROSE = ".txt", ".md", ".rst"
_BY_START = {b"PK\x03\x04": "xlsx", b"PAR1": "parquet", b"\xff\xff\xff\xff": "arrow"}
_BY_START[b"ARROW1\0\0"] = "arrow"
_BINARY = {"xlsx": "an .xlsx workbook", "parquet": "Parquet", "arrow": "Arrow"}
_REFUSED = {
    b"\xfd7zXZ": "this is xz: unpack it, or pack it with gzip or zstd",
    b"BZh91AY&": "this is bzip2: unpack it, or pack it with gzip or zstd",
    b"\xd0\xcf\x11\xe0": "this is an .xls file, or a workbook with a password: save it as .xlsx",
    b"%PDF-": "this is a PDF: save its text as a .txt file",
}


def read_rows(file: io.BufferedReader, suffix: str, reading: Reading) -> Iterator[Row]:
    for row in read_good_and_bad(file, suffix, reading):
        if isinstance(row, Bad):
            raise row.error()
        yield row


def read_good_and_bad(file: io.BufferedReader, suffix: str, reading: Reading) -> _Rows:
    """`suffix` is the format's, without a codec's. It raises only where it cannot read on."""
    with unpacked(file) as content:
        rows = _by_format(content, suffix, reading, can_seek=content is file and file.seekable())
        yield from map(_with_right_bytes, rows) if reading.skipping else rows


def _with_right_bytes(row: Row | Bad) -> Row | Bad:
    if isinstance(row, Bad):
        return row
    is_right = all(text.is_valid(x) for x in row.columns.values() if isinstance(x, str))
    return row if is_right else Bad(row.place, text.WRONG_BYTES, row.columns)


def _by_format(file: io.BufferedReader, suffix: str, reading: Reading, *, can_seek: bool) -> _Rows:
    """The format is the user's, or else what the first bytes, the suffix or the first line say."""
    start = file.peek(8)
    if cause := next((cause for mark, cause in _REFUSED.items() if start.startswith(mark)), None):
        raise InvalidRequestError(cause)
    marked = next((kind for mark, kind in _BY_START.items() if start.startswith(mark)), None)
    kind = reading.format or marked or BY_SUFFIX.get(suffix.lower())
    if kind in _BINARY and (reading.format or marked or not start.strip()):
        return _binary(file, kind, reading, can_seek=can_seek)
    if reading.skipping and kind in ("json", "jsonl"):  # One wrong byte must not decide for all.
        pieces = text.pieces(file, reading, unmarked="utf-8")
    else:
        pieces = text.pieces(file, reading)
    if kind in ("text", "lines"):
        return _plain(pieces, kind, reading)
    guessing = not (kind or reading.renamed or reading.header) and reading.is_met_by(
        [reading.text_field]
    )
    first, pieces = text.first_text(pieces)
    if kind in ("json", "jsonl") or _is_json(first, strictly=guessing):
        reading.notice_unused("the file is JSON", "--column", "--encoding", "--format")
        return with_fields(read_json(pieces, reading, is_lines=kind == "jsonl"), reading)
    if guessing and not _is_header(first, suffix, reading, first=True):
        pieces, ahead = tee(pieces)
        head = list(islice(dropwhile(str.isspace, ahead), HEADER_WITHIN))
        del ahead  # Or it would hold on to the whole file.
        if not any(_is_header(line, suffix, reading, first=False) for line in head):
            if first and not suffix:
                reading.notice(f"No header names {reading.needs}, so this is read as one text")
            return _plain(pieces, "text", reading)
    return read_delimited(text.lines(pieces), reading)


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


def _plain(pieces: Iterator[str], kind: str, reading: Reading) -> _Rows:
    reading.notice_unused("the file is plain text", "--encoding", "--format")
    lines = ((f"line {n}", line) for n, line in enumerate(text.lines(pieces), 1))
    for place, own in [("the text", text.whole(pieces))] if kind == "text" else lines:
        if isinstance(own, text.Long):
            yield Bad(place, TOO_LONG, str(own))
        elif own.strip():
            fields = {reading.text_field: own if kind == "text" else own.removesuffix("\n")}
            yield Row(place, fields, fields)


def _binary(file: BinaryIO, kind: str, reading: Reading, *, can_seek: bool) -> _Rows:
    if kind == "xlsx":  # Each takes a while to import.
        from logitree_cli.jobs.readers.xlsx import read_xlsx as read
    elif kind == "arrow":
        from logitree_cli.jobs.readers.columnar import read_arrow as read
    else:
        from logitree_cli.jobs.readers.columnar import read_parquet as read
    with tempfile.TemporaryFile() as copy:
        if not can_seek:
            shutil.copyfileobj(file, copy)
        try:
            yield from read(file if can_seek else copy, reading)
        except InvalidRequestError:
            raise
        except Exception as error:  # Neither library's errors have a common base.
            raise InvalidRequestError(
                f"cannot read the file as {_BINARY[kind]}: it is cut short, damaged or of another "
                f"format. Copy or save it again ({str(error).strip()[:200]})"
            ) from None
