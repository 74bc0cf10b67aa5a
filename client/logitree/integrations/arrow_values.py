"""An Arrow column as Python's values. A time that Python cannot hold is read as text."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
import pyarrow as pa

from logitree.integrations.padding import Padded, Pairs

_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType


class NotUtf8(str):
    """In place of a cell that has such a text in it."""

    __slots__ = ()


def values(column: Any) -> list[Any]:
    column = retyped(column, _without_nanoseconds)
    try:
        cells = list(column.to_pylist())
    except (OverflowError, ValueError):
        cells = list(map(_cell, column))
    return list(map(read, cells)) if (read := _reader(column.type)) else cells


@lru_cache
def _reader(kind: Any) -> Callable[[Any], Any] | None:
    """What decodes the JSON in a value, and marks its objects. None if it has neither."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _decoded
    if isinstance(kind, pa.StructType):
        own = {x.name: read for x in kind if (read := _reader(x.type))}
        return lambda x: Padded(x, **{n: f(x[n]) for n, f in own.items()}) if type(x) is dict else x
    if isinstance(kind, pa.MapType):
        item = _reader(kind.item_type) or (lambda x: x)
        return lambda x: Pairs((key, item(y)) for key, y in x) if type(x) is list else x
    if isinstance(kind, _LISTS) and (each := _reader(kind.value_type)):
        return lambda x: list(map(each, x)) if type(x) is list else x
    return None


def _decoded(text: Any) -> Any:
    if type(text) is str:
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(text)
    return text


def _cell(scalar: Any) -> Any:
    try:
        return _value(scalar)
    except UnicodeDecodeError as error:
        return NotUtf8(error.object.decode(errors="backslashreplace"))


def _value(scalar: Any) -> Any:
    try:
        return scalar.as_py()
    except OverflowError:  # Such as the year 0, or a database's `infinity`.
        if isinstance(scalar, pa.StructScalar):
            return {name: _value(x) for name, x in scalar.items()}
        if isinstance(scalar, pa.ListScalar):
            return list(map(_value, scalar.values))
        return scalar.cast(pa.string()).as_py()


def _without_nanoseconds(kind: Any) -> Any:
    """Python has none, and pandas stores its times in them."""
    return pa.string() if getattr(kind, "unit", None) == "ns" else kind


def retyped(column: Any, change: Callable[[Any], Any]) -> Any:
    """With other types, at any depth."""

    def changed(kind: Any) -> Any:
        if isinstance(kind, pa.StructType):
            return pa.struct([x.with_type(changed(x.type)) for x in kind])
        if isinstance(kind, pa.MapType):
            return pa.map_(changed(kind.key_type), changed(kind.item_type), kind.keys_sorted)
        if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            item = changed(kind.value_type)
            return kind if item == kind.value_type else pa.large_list(item)
        return change(kind)

    return column if (kind := changed(column.type)) == column.type else column.cast(kind)
