"""Rows from JSON Lines, or from JSON of any size and layout."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import ijson
import msgspec

from logitree.core.errors import InvalidRequestError
from logitree.core.fields import plain
from logitree.core.json_errors import explain
from logitree.files import choices, nested
from logitree.files.rows import Bad, Reading, Row
from logitree.files.text import WRONG_BYTES, lines

_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])
_encoder = msgspec.json.Encoder(decimal_format="number")
_BODY = re.compile(r'\s*\{\s*"requests"\s*:\s*\[')


def read_json(pieces: Iterator[str]) -> Iterator[Row | Bad]:
    """Takes a line for each object, an array, a route's body, or objects over several lines."""
    head = []
    for piece in pieces:
        head.append(piece)
        if len(start := "".join(head).strip()) > 16 or start.endswith("}"):
            break
    else:
        start = "".join(head).strip()
    pieces = chain(head, pieces)
    if start.startswith("["):
        return _items(pieces, "item")
    if _BODY.match(start):
        return _items(pieces, "requests.item")
    return _items(pieces, "") if re.match(r"\{\s*\n", start) else _lines(pieces)


def with_fields(rows: Iterator[Row | Bad], reading: Reading) -> Iterator[Row | Bad]:
    """With those that a table's columns would give."""
    met, has_rows = set[str](), False
    for row in rows:
        if isinstance(row, Row):
            inside, has_rows = nested.among(row.columns, reading), True
            met.update(row.columns.keys() & reading.renamed, (x.path for x in inside.values()))
            try:
                row = row._replace(fields=_fields(row.columns, inside, reading))
            except InvalidRequestError as error:
                row = Bad(row.place, str(error), row.columns)
        yield row
    if has_rows:
        reading.check_renamed(met)


def _fields(
    columns: dict[str, Any], inside: dict[str, nested.Nested], reading: Reading
) -> dict[str, Any]:
    fields = {reading.renamed.get(name, name): value for name, value in columns.items()}
    if len(fields) < len(columns):
        raise InvalidRequestError("--column gives it two fields of one name")
    fields |= nested.fields(inside, columns, reading)
    if "choices" not in reading.known:
        return fields
    if "choices" in fields:  # Then a field such as `choice_1` is the data set's own.
        return fields | {"choices": choices.as_published(fields["choices"])}
    ones = {name: plain(name, x) for name, x in fields.items() if choices.place_of(name)}
    return choices.gathered(fields | ones)


def _row(place: str, text: bytes) -> Row:
    return Row(place, fields := _decoder.decode(text), fields)


def _lines(pieces: Iterator[str]) -> Iterator[Row | Bad]:
    for number, line in enumerate(lines(pieces), 1):
        if not (line := line.strip(" \t\n\x1a")):
            continue
        try:
            yield _row(f"line {number}", text := line.encode())
        except UnicodeEncodeError:
            yield Bad(f"line {number}", WRONG_BYTES, line)
        except (msgspec.DecodeError, RecursionError) as error:
            cause = (
                "it is nested too deeply"
                if isinstance(error, RecursionError)
                else explain(text, error)
            )
            yield Bad(f"line {number}", f"each line must be one whole JSON object ({cause})", line)


def _items(pieces: Iterator[str], path: str) -> Iterator[Row | Bad]:
    source, number = _Source(pieces), 0
    try:
        events = ijson.parse(source, multiple_values=True)
        for number, item in enumerate(ijson.items(_checked(events, path), path), 1):
            place, text = f"item {number}", _encoder.encode(item)
            is_row = isinstance(item, dict)
            yield _row(place, text) if is_row else Bad(place, "not an object", msgspec.Raw(text))
    except (ijson.JSONError, RecursionError, UnicodeError, ArithmeticError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InvalidRequestError(
            f"line {source.line}: not JSON, after item {number} ({cause})"
        ) from None


def _checked(events: Iterator[tuple[str, str, Any]], path: str) -> Iterator[tuple[str, str, Any]]:
    """So that nothing beside the rows is dropped."""
    for event in events:
        if path and event[:2] == ("", "map_key") and f"{event[2]}.item" != path:
            raise InvalidRequestError(f"the file has {event[2][:100]!r} beside its list of rows")
        yield event


class _Source:
    """The text as the file that ijson reads, which knows how far it has got."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._unread, self._ended = filter(None, pieces), b"", 0
        self.line = 1

    def read(self, size: int) -> bytes:
        if size and not self._unread:
            self._unread, self.line = next(self._pieces, "").encode(), self.line + self._ended
            self._ended = self._unread.endswith(b"\n")
        taken, self._unread = self._unread[:size], self._unread[size:]
        return taken
