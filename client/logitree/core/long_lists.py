"""Reads a long JSON list of numbers in pieces, since one call would keep other threads out."""

import re
from array import array
from collections.abc import Iterator

import msgspec

from logitree.core.fields import IDS
from logitree.core.offload import while_awaited

LONG_BYTES = 1 << 20

_PIECE = re.compile(rb"(?s).{1,65536}+[^,]*+,?")
_decoder = msgspec.json.Decoder(IDS.type)


def pieces(text: memoryview) -> Iterator[bytes]:
    """Each but the last ends with a comma."""
    return (bytes(piece[0]) for piece in while_awaited(_PIECE.finditer(text)))


def long_ids(value: object) -> "array[int] | None":
    """None unless it is raw JSON, long, and a list of plain integers."""
    if not isinstance(value, msgspec.Raw) or len(value) < LONG_BYTES:
        return None
    view, ids = memoryview(value), array("q")
    if view[0] != ord("["):
        return None
    try:
        for piece in pieces(view[1:-1]):
            ids.fromlist(_decoder.decode(b"[%b]" % piece.removesuffix(b",")))
    except msgspec.DecodeError:
        return None
    return ids
