"""Arrow gives every object of a column all the keys that any of them has, with nulls."""

from typing import Any


class Padded(dict[str, Any]):
    """A struct. Its nulls may stand for keys that it never had."""


class Pairs(list[tuple[Any, Any]]):
    """A map."""


def unpadded(value: Any) -> Any:
    """As it was in JSON, so that a model reads the same text."""
    if isinstance(value, Padded):
        return {name: unpadded(x) for name, x in value.items() if x is not None}
    if isinstance(value, Pairs):
        return {key: unpadded(x) for key, x in value}
    if type(value) is list and value and not isinstance(value[0], int | float | str):
        return list(map(unpadded, value))
    return value
