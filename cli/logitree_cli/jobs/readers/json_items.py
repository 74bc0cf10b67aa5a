"""Cuts JSON into the texts of its rows, so that each is read, or refused, as a line would be.

A streaming parser would give up on all the rows at the first bad one, and hold one of any size.
"""

import re
from collections.abc import Iterator

from logitree.core.errors import InvalidRequestError
from logitree_cli.jobs.readers.text import Held

# Up to the next of some marks outside the strings, or to a string that the piece ends in.
_STRING = r'"(?:[^"\\\n]++|\\.)*+'
_NEXT = '(?:[^"{0}]++|{1}["\n])*+(?:([{0}])|{1}(\\\\?)\\Z)'
_BRACKET, _BRACKET_OR_COMMA = (re.compile(_NEXT.format(x, _STRING)) for x in (r"\][{}", r"\][{},"))
_FRAMES = {0: "", 1: "[]", 2: '{"requests":[]}'}


def items(pieces: Iterator[str], depth: int) -> Iterator[str]:
    """Those inside so many brackets: none, an array's, or those of a route's body."""
    frame, count, before = "", 0, ""  # What has been met around the rows, without white space.
    for text, mark, is_row, line in _stretches(pieces, depth):
        if not is_row:
            frame += "".join(text.split())[:200] + mark
        elif text.strip() or "," in (before, mark):
            yield text
            count += 1
        if is_row and depth and mark != ",":
            frame += mark
        frame, before = frame.removeprefix(_FRAMES[depth]), mark
        if frame == _FRAMES[2][:-1] + "," and mark:
            continue  # So that the field that follows can be named.
        if key := re.match(r'\{"requests":\[\],"(.*?)":', frame):
            raise InvalidRequestError(f"the file has {key[1][:100]!r} beside its list of rows")
        if frame and not (mark and _FRAMES[depth].startswith(frame)):
            raise InvalidRequestError(
                f"line {line}: not JSON, after item {count} (it is cut short, or a bracket or a "
                "quote is missing or spare)"
            )


def _stretches(pieces: Iterator[str], level: int) -> Iterator[tuple[str, str, bool, int]]:
    """The text before each bracket or comma of the frame, that mark, whether the text is in a
    row's place, and the line. With no frame, a row ends in its own bracket. The last has no mark.
    """
    held, depth, line, string, ended = Held(), 0, 1, "", False
    for piece in pieces:
        text, start, at, string = string + piece, len(string), 0, ""
        line, ended = line + ended, piece.endswith("\n")
        while found := (_BRACKET if depth > level else _BRACKET_OR_COMMA).match(text, at):
            if not (mark := found[1]):
                string = '"' + found[2]  # It goes on in the next piece.
                break
            at, before = found.end(), depth
            depth += (mark in "[{") - (mark in "]}")
            if level and min(before, depth) < level + (mark == ","):
                held.add(text[start : at - 1])
                yield held.take(), mark, before == level, line
                start = at
            elif not level and depth <= 0:
                held.add(text[start:at])
                yield held.take(), mark, before > 0, line
                start = at
        held.add(text[start:])
    yield held.take(), "", False, line
