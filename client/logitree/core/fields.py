"""A message's declared fields: how a value is read for each, and which tensor type carries it.

Only a value's type is checked here. The bounds that a field declares are the nodes' to enforce,
since they must do so for KServe's callers anyway, and in the order of rule 7.
"""

import re
import reprlib
from functools import cache
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, inspect

from logitree.core.errors import InvalidRequestError
from logitree.core.json_errors import explain

_Int64 = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]


def about(description: str, *, flag: bool = False) -> Meta:
    """What OpenAPI, the docs and `--help` say of a field. With `flag`, the command takes it."""
    return Meta(description=description, extra={"flag": flag})


class Kind(NamedTuple):
    type: Any
    words: str
    dtype: Any = object

    def read(self, name: str, value: object) -> Any:
        """From a Python value, or from JSON that is still raw."""
        is_json, value = isinstance(value, msgspec.Raw), plain(name, value)
        if self is TEXT and type(value) is str and (is_json or value.isascii()):
            return value  # The decoder refuses a lone surrogate.
        try:
            found = self._converted(value)
            if self is TEXT:
                found.encode()
        except msgspec.ValidationError as error:
            shown = f"not {_show(value)}"
            if item := re.search(r"\$\[(\d+)\]`$", str(error)):
                shown = f"but {name}[{item[1]}] is {_show(value[int(item[1])])}"
            raise InvalidRequestError(f"{name} must be {self.words}, {shown}") from None
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"{name} has a lone surrogate at {error.start}") from None
        if self is TEXTS and not all(type(text) is str and text.isascii() for text in found):
            return [TEXT.read(f"{name}[{at}]", text) for at, text in enumerate(found)]
        return found

    def _converted(self, value: Any) -> Any:
        if isinstance(value, set | frozenset) and self is not ANY:
            raise msgspec.ValidationError("a set has no order")
        try:
            return msgspec.convert(value, self.type)
        except msgspec.ValidationError:
            whole = list(map(_whole, value)) if isinstance(value, list | tuple) else _whole(value)
            return msgspec.convert(whole, self.type)


FLAG = Kind(bool, "true or false", bool)
INTEGER = Kind(_Int64, "an integer of 64 bits", np.int64)
NUMBER = Kind(float, "a number", np.float64)
TEXT = Kind(str, "a string")
IDS = Kind(list[_Int64], "a list of integers of at most 64 bits", np.int64)
TEXTS = Kind(list[Any], "a list of strings")
ANY = Kind(Any, "JSON")

_SCALARS: dict[Any, Kind] = {
    inspect.BoolType: FLAG,
    inspect.IntType: INTEGER,
    inspect.FloatType: NUMBER,
    inspect.StrType: TEXT,
    inspect.LiteralType: TEXT,
}


class Field(NamedTuple):
    name: str
    about: str
    flag: bool
    default: Any
    types: list[Any]  # As `msgspec.inspect` describes each that it may have, but None.
    kind: Kind

    @property
    def takes_text(self) -> bool:
        return _SCALARS.get(type(self.types[0])) is TEXT


@cache
def declared(message: type[msgspec.Struct]) -> dict[str, Field]:
    fields, info = {}, inspect.type_info(message)
    for field in getattr(info, "fields", ()):
        own, description = field.type.type, field.type.extra_json_schema["description"]
        types = [x for x in getattr(own, "types", [own]) if not isinstance(x, inspect.NoneType)]
        kind = _SCALARS.get(type(types[0]), ANY)
        if isinstance(types[0], inspect.CollectionType):
            item = _SCALARS.get(type(types[0].item_type))
            kind = IDS if item is INTEGER else TEXTS if item is TEXT else ANY
        flag, kind = field.type.extra["flag"], kind if len(types) == 1 else ANY
        fields[field.name] = Field(field.name, description, flag, field.default, types, kind)
    return fields


def plain(name: str, value: Any) -> Any:
    """In place of raw JSON, or of one of numpy's or torch's arrays and scalars."""
    if not isinstance(value, msgspec.Raw):
        return value.tolist() if hasattr(value, "tolist") else value
    try:
        return msgspec.json.decode(value)
    except msgspec.DecodeError as error:
        raise InvalidRequestError(
            f"{name} cannot be read: {explain(bytes(value), error)}"
        ) from None


def _whole(value: object) -> object:
    """Rule 8: 5.0 is an integer, and 5.5 and true are not."""
    is_whole = isinstance(value, np.integer) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_whole else value  # type: ignore[call-overload]


def _show(value: object) -> str:
    is_word = isinstance(value, bool | None)
    return msgspec.json.encode(value).decode() if is_word else reprlib.repr(value)
