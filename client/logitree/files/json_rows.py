"""Rows from JSON Lines, or from JSON of any size and layout."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import ijson
import msgspec

from logitree.core.errors import InvalidRequestError
from logitree.core.json_errors import explain
from logitree.files.rows import Row
from logitree.files.text import lines

_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])
_encoder = msgspec.json.Encoder(decimal_format="number")
_BODY = re.compile(r'\s*\{\s*"requests"\s*:\s*\[')


def read_json(pieces: Iterator[str]) -> Iterator[Row]:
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


def _row(place: str, text: bytes) -> Row:
    return Row(place, fields := _decoder.decode(text), fields)


def _lines(pieces: Iterator[str]) -> Iterator[Row]:
    for number, line in enumerate(lines(pieces), 1):
        if not (text := line.strip(" \t\n\x1a").encode()):
            continue
        try:
            yield _row(f"line {number}", text)
        except (msgspec.DecodeError, RecursionError) as error:
            cause = (
                "it is nested too deeply"
                if isinstance(error, RecursionError)
                else explain(text, error)
            )
            raise InvalidRequestError(
                f"line {number}: each line must be one whole JSON object ({cause})"
            ) from None


def _items(pieces: Iterator[str], path: str) -> Iterator[Row]:
    source, number = _Source(pieces), 0
    try:
        events = ijson.parse(source, multiple_values=True)
        for number, item in enumerate(ijson.items(_checked(events, path), path), 1):
            if not isinstance(item, dict):
                raise InvalidRequestError(f"item {number}: not an object")
            yield _row(f"item {number}", _encoder.encode(item))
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
