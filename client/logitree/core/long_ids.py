"""Reads a long JSON list of ids in pieces, since one call would keep other threads out."""

import re
from array import array

import msgspec

from logitree.core.fields import IDS
from logitree.core.offload import while_awaited

_PIECE = re.compile(rb"(?s).{1,65536}+[^,]*+,?")
_LONG_BYTES = 1 << 20
_decoder = msgspec.json.Decoder(IDS.type)


def long_ids(value: object) -> "array[int] | None":
    """None unless it is raw JSON, long, and a list of plain integers."""
    if not isinstance(value, msgspec.Raw) or len(value) < _LONG_BYTES:
        return None
    view, ids = memoryview(value), array("q")
    if view[0] != ord("["):
        return None
    try:
        for piece in while_awaited(_PIECE.finditer(view[1:-1])):
            ids.fromlist(_decoder.decode(b"[%b]" % bytes(piece[0]).removesuffix(b",")))
    except msgspec.DecodeError:
        return None
    return ids
