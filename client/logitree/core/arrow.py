"""Results as an Arrow table. Types are the declared ones, so tables of two calls can be joined."""

from typing import Any

import msgspec
from msgspec import UNSET, Struct, inspect

_SCALARS: dict[type, str] = {
    inspect.BoolType: "bool",
    inspect.IntType: "int64",
    inspect.FloatType: "float64",
    inspect.StrType: "string",
    inspect.LiteralType: "string",
}


def table(reply: Any, fingerprint: str) -> Any:
    import pyarrow as pa  # It takes longer to import than all of the client.

    [listed] = (x.type for x in _fields(inspect.type_info(type(reply))) if x.name == "results")
    columns = {}
    for field in _fields(_bare(listed).item_type):
        values = [getattr(result, field.name) for result in reply.results]
        if field.required or any(x is not None and x is not UNSET for x in values):
            columns[field.name] = _column(pa, values, _type(pa, field.type))
    return pa.table(columns, metadata={"model_fingerprint": fingerprint})


def types(result: type[Struct]) -> dict[str, Any]:
    """Of each of its fields."""
    import pyarrow as pa

    return {x.name: _type(pa, x.type) for x in _fields(inspect.type_info(result))}


def columns(result: type[Struct], results: Any) -> dict[str, Any]:
    """Every field but `i` and `key`, in use or not, so that all batches have the same columns."""
    import pyarrow as pa

    kinds = {name: kind for name, kind in types(result).items() if name not in ("i", "key")}
    return {n: _column(pa, [getattr(x, n) for x in results], kind) for n, kind in kinds.items()}


def _column(pa: Any, values: list[Any], kind: Any) -> Any:
    if kind is not None:
        return pa.array(list(map(_plain, values)), kind)
    values = [None if x is UNSET else x for x in values]
    if len({type(x) for x in values if x is not None}) < 2:  # Or Arrow would make 1.0 of 1.
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError):
            pass
    return pa.array(
        [x if x is None else msgspec.json.encode(x, enc_hook=str).decode() for x in values]
    )


def _plain(value: Any) -> Any:
    return msgspec.to_builtins(value) if isinstance(value, Struct | list) else value


def _type(pa: Any, info: Any) -> Any:
    """None for what may be anything, as a key."""
    if isinstance(info := _bare(info), inspect.StructType):
        members = [(x.encode_name, _type(pa, x.type)) for x in info.fields]
        return None if any(kind is None for _, kind in members) else pa.struct(members)
    if isinstance(info, inspect.CollectionType):
        return None if (item := _type(pa, info.item_type)) is None else pa.list_(item)
    return pa.type_for_alias(_SCALARS[type(info)]) if type(info) in _SCALARS else None


def _fields(info: Any) -> tuple[inspect.Field, ...]:
    return tuple(_bare(info).fields)


def _bare(info: Any) -> Any:
    """Without its description, and without None as an alternative."""
    if isinstance(info, inspect.Metadata):
        return _bare(info.type)
    if isinstance(info, inspect.UnionType) and info.includes_none and len(info.types) == 2:
        return _bare(next(x for x in info.types if not isinstance(x, inspect.NoneType)))
    return info
