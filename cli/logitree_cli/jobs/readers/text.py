"""From bytes to text, a piece at a time. Every line ending becomes a newline."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Self

from logitree.core.errors import InvalidRequestError
from logitree_cli.jobs.readers.rows import MAX_ROW, Reading

_PIECE = 1 << 16

WRONG_BYTES = "it is not in the encoding of the rest: save the file as UTF-8, or pass --encoding"
FENCE = re.compile(r"\s{0,9}(```|~~~)[\w-]{0,20}\s{0,9}")
"""The line before or after what is copied from a chat or a README."""


class Long(str):
    """The start of a text that is past the limit for a row, in its place."""

    quotes: int  # In all of it.

    def __new__(cls, start: str, quotes: int = 0) -> Self:
        (text := super().__new__(cls, start)).quotes = quotes
        return text


class Held:
    """A row's pieces, of which no more are kept than a row may have."""

    def __init__(self) -> None:
        self._pieces, self._size, self._quotes = list[str](), 0, 0

    def add(self, piece: str) -> None:
        self._size, self._quotes = self._size + len(piece), self._quotes + piece.count('"')
        if self._size <= MAX_ROW:
            self._pieces.append(piece)

    def take(self) -> str:
        if self._size > MAX_ROW:
            text: str = Long("".join(self._pieces[:100])[:1000], self._quotes)
        else:
            text = "".join(self._pieces)
        self._pieces, self._size, self._quotes = [], 0, 0
        return text


def pieces(file: io.BufferedReader, reading: Reading, unmarked: str | None = None) -> Iterator[str]:
    """Lines, or parts of a long one. With no mark, the first line that is not ASCII decides."""
    encoding = reading.encoding or _marked(file.peek(4)[:4]) or unmarked
    decided, number, at_start = encoding, 1, True
    # Escaping lets a bad byte through to its own line, where it can be named.
    text = io.TextIOWrapper(file, encoding or "utf-8", errors="surrogateescape")
    try:
        for piece in iter(partial(text.readline, _PIECE), ""):
            if "\0" in piece and number == 1:
                raise InvalidRequestError("line 1 has zero bytes: if it is text, pass --encoding")
            if not piece.isascii():
                valid = is_valid(piece)
                if not (decided or valid):
                    reading.notice("The file is not UTF-8, so it is read as Windows-1252")
                decided = decided or ("utf-8" if valid else "cp1252")
                if decided == "cp1252" and not encoding:
                    piece = _windows_1252(piece, number, is_utf8=valid)
                elif not (valid or reading.skipping):
                    raise InvalidRequestError(
                        f"line {number}: not {decided.upper()}, as the rest is: "
                        "save the file as UTF-8, or pass --encoding"
                    )
            yield piece.lstrip("\ufeff") if at_start else piece  # Joined files have several marks.
            number += (at_start := piece.endswith("\n"))
    except UnicodeError:
        raise InvalidRequestError(f"from line {number}: not valid {encoding}") from None
    finally:
        text.close()


def lines(pieces: Iterable[str]) -> Iterator[str]:
    held, is_open = Held(), False
    for piece in pieces:
        if is_open or not piece.endswith("\n"):
            held.add(piece)
            if is_open := not piece.endswith("\n"):
                continue
            piece = held.take()
        yield piece
    if is_open:
        yield held.take()


def whole(pieces: Iterable[str]) -> str:
    held = Held()
    for piece in pieces:
        held.add(piece)
    return held.take()


def first_text(pieces: Iterator[str], least: int = 1) -> tuple[str, Iterator[str]]:
    """The start, without blank lines, and all the pieces again.

    It has `least` characters if the first object is that long, but waits for no more on a pipe.
    """
    head, start = io.StringIO(), ""
    for piece in pieces:
        if head.write(piece) and head.tell() > MAX_ROW:
            raise InvalidRequestError(f"the file starts with over {MAX_ROW:,} blank characters")
        if piece.strip():
            start = (start + piece).lstrip()
            if len(start.rstrip()) >= least or start.rstrip().endswith("}"):
                break
    head.seek(0)
    return start, chain(iter(partial(head.readline, _PIECE), ""), pieces)


def _marked(start: bytes) -> str | None:
    """With no mark the library expects ASCII first, so one zero byte alone proves nothing."""
    found = json.detect_encoding(start)
    is_sure = found in ("utf-8-sig", "utf-16", "utf-32") or b"\0\0" in (start[::2], start[1::2])
    return found.removesuffix("-sig") if is_sure else None


def is_valid(piece: str) -> bool:
    try:
        return piece.isascii() or bool(piece.encode())
    except UnicodeEncodeError:
        return False


def _windows_1252(piece: str, number: int, *, is_utf8: bool) -> str:
    with suppress(UnicodeDecodeError):
        if not is_utf8:
            return piece.encode(errors="surrogateescape").decode("cp1252")
    raise InvalidRequestError(
        f"line {number}: the file is neither all UTF-8 nor all Windows-1252: pass --encoding"
    )
