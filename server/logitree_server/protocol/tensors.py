"""Tensors to and from the wire. No array is made until its data is known to match its shape."""

import math
import reprlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from logitree.core.errors import InvalidRequestError
from logitree.core.long_lists import LONG_BYTES, pieces
from logitree.core.offload import while_awaited
from logitree_nodes import Tensors
from logitree_nodes.runtime.arrays import Array
from logitree_server.host.datatypes import DTYPES
from logitree_server.settings import Limits

_LENGTH = struct.Struct("<I")  # Stands before each element of a raw BYTES tensor.
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float},
    "O": {str},
}
_RANGES = {
    name: range(np.iinfo(x).min, np.iinfo(x).max + 1)
    for name, x in DTYPES.items()
    if x.kind in "iu"
}
_MAX_RANK = 32
_MAX_ELEMENTS = 1 << 40
_STEP = 1 << 16  # Values in one library call, during which no other thread runs.
_NOT_MARKS = bytes(set(range(256)) - set(b"[],"))
_list_decoder = msgspec.json.Decoder(list[Any])


@contextmanager
def reading_input(
    inputs: Tensors, name: str, datatype: str, shape: Sequence[int], limits: Limits
) -> Iterator[None]:
    """Checks what an input declares, and puts its name on whatever is wrong with its data."""
    try:
        if name in inputs:
            raise InvalidRequestError("it is sent twice")
        if datatype not in DTYPES:
            raise InvalidRequestError(f"unknown datatype {reprlib.repr(datatype)}")
        if len(shape) > _MAX_RANK or min(shape, default=0) < 0:
            raise InvalidRequestError(f"{reprlib.repr(list(shape))} is not a shape")
        limits.check_tensor(name, shape)
        if math.prod(size or 1 for size in shape) > _MAX_ELEMENTS:
            raise InvalidRequestError(f"the shape {reprlib.repr(list(shape))} is too large")
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"input {name[:100]!r}: {error}") from None


def refuse_extensions(parameters: Mapping[str, Any]) -> None:
    """Triton's extensions that would change what a tensor means."""
    for name in ("shared_memory_region", "classification"):
        if name in parameters:
            raise InvalidRequestError(f"this server does not implement {name}")


def from_raw(raw: bytes | memoryview, datatype: str, shape: Sequence[int]) -> Array:
    dtype, count = DTYPES[datatype], math.prod(shape)
    if datatype == "BYTES":
        return from_values(_split_strings(raw, count), datatype, shape)
    if len(raw) != count * dtype.itemsize:
        raise InvalidRequestError(
            f"{datatype} {list(shape)} takes {count * dtype.itemsize} bytes, not {len(raw)}"
        )
    if datatype == "BOOL":
        return np.frombuffer(raw, np.uint8).astype(bool).reshape(shape)
    return np.frombuffer(raw, dtype).reshape(shape)


def to_raw(array: Array) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    strings = (item.encode() if isinstance(item, str) else item for item in array.flat)
    return b"".join(_LENGTH.pack(len(string)) + string for string in strings)


def from_values(values: Sequence[Any], datatype: str, shape: Sequence[int]) -> Array:
    """From a flat list of the right Python type."""
    _check_count(len(values), shape)
    if len(values) <= _STEP:
        return _converted(values[:], datatype).reshape(shape)
    array = np.empty(len(values), DTYPES[datatype])
    for at in while_awaited(range(0, len(values), _STEP)):
        array[at : at + _STEP] = _converted(values[at : at + _STEP], datatype)
    return array.reshape(shape)


def from_json(data: list[Any], datatype: str, shape: Sequence[int]) -> Array:
    """From a list that is flat, or nested exactly as the shape says."""
    values = _flatten(data, shape) if data and isinstance(data[0], list) else data
    return from_values(_typed(values, datatype), datatype, shape)


def from_json_text(text: msgspec.Raw, datatype: str, shape: Sequence[int]) -> Array:
    """The same from valid JSON. Many numbers are read in pieces, so that other threads run."""
    try:
        if len(text) < LONG_BYTES or datatype == "BYTES" or 0 in shape:
            return from_json(_list_decoder.decode(text), datatype, shape)
        arrays, marks, count = [], [], 0
        for piece in pieces(memoryview(text)):
            marks.append(piece.translate(None, _NOT_MARKS))
            flat = _list_decoder.decode(b"[%b]" % piece.translate(None, b"[]").removesuffix(b","))
            arrays.append(_converted(_typed(flat, datatype, count), datatype))
            count += len(flat)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidRequestError(f"data must be a list of {datatype}: {error}") from None
    _check_count(count, shape)
    if b"".join(marks) not in (_marks([count]), _marks(shape)):
        raise InvalidRequestError(f"the nesting of data is not the shape {list(shape)}")
    return np.concatenate(arrays).reshape(shape)


def to_json(array: Array) -> list[Any]:
    values: list[Any] = array.ravel().tolist()
    if array.dtype != object:
        return values
    try:
        return [item if isinstance(item, str) else item.decode() for item in values]
    except UnicodeDecodeError:
        raise InvalidRequestError("an output is not UTF-8: ask for it as binary_data") from None


def to_json_text(array: Array) -> msgspec.Raw:
    if array.size <= _STEP:
        return msgspec.Raw(msgspec.json.encode(to_json(array)))
    flat, starts = array.ravel(), while_awaited(range(0, array.size, _STEP))
    parts = (msgspec.json.encode(to_json(flat[at : at + _STEP]))[1:-1] for at in starts)
    return msgspec.Raw(b"[%b]" % b",".join(parts))


def _check_count(count: int, shape: Sequence[int]) -> None:
    if count != math.prod(shape):
        raise InvalidRequestError(
            f"the shape {list(shape)} takes {math.prod(shape)} elements, not {count}"
        )


def _converted(values: Sequence[Any], datatype: str) -> Array:
    if (dtype := DTYPES[datatype]).kind in "iu" and values:
        for extreme in (min(values), max(values)):
            if extreme not in _RANGES[datatype]:
                raise InvalidRequestError(f"{reprlib.repr(extreme)} is out of {datatype}'s range")
        return np.array(values, dtype)
    try:
        with np.errstate(over="raise"):
            return np.array(values, dtype)
    except (FloatingPointError, OverflowError):
        raise InvalidRequestError(f"a number is out of {datatype}'s range") from None


def _typed(values: list[Any], datatype: str, first: int = 0) -> list[Any]:
    kind, types = DTYPES[datatype].kind, set(map(type, values))
    if kind in "iu" and float in types:
        values = [int(x) if isinstance(x, float) and x.is_integer() else x for x in values]
    elif kind == "f" and type(None) in types:
        values = [math.nan if x is None else x for x in values]  # As we write it.
    allowed = _JSON_TYPES[kind]
    if not set(map(type, values)) <= allowed:
        at = next(at for at, value in enumerate(values) if type(value) not in allowed)
        shown = reprlib.repr(values[at])
        raise InvalidRequestError(f"element {first + at} is {shown}, not {datatype}")
    return [x.encode() for x in values] if kind == "O" else values


def _marks(shape: Sequence[int]) -> bytes:
    """The brackets and commas of a list of this shape."""
    return b"[%b]" % ((_marks(shape[1:]) + b",") * shape[0])[:-1] if shape else b""


def _flatten(data: list[Any], shape: Sequence[int]) -> list[Any]:
    level = [data]
    for size in shape:
        if not all(isinstance(item, list) and len(item) == size for item in level):
            raise InvalidRequestError(f"the nesting of data is not the shape {list(shape)}")
        level = list(chain.from_iterable(level))
    return level


def _split_strings(raw: bytes | memoryview, count: int) -> list[bytes]:
    strings: list[bytes] = []
    at = 0
    while len(strings) < count and at + _LENGTH.size <= len(raw):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(raw, at)[0]
        strings.append(bytes(raw[start:at]))
    if at != len(raw) or len(strings) != count:
        raise InvalidRequestError(f"the data is not {count} strings, each after its 4-byte length")
    return strings
