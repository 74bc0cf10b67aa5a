"""Reads the fields of one request, which may be Python values or JSON that is still raw."""

import reprlib
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from logitree.core.errors import InvalidRequestError

_INT64 = range(-(1 << 63), 1 << 63)

_object_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Fields:
    """For an option, null is the same as leaving it out."""

    def __init__(self, request: object) -> None:
        self.raw = _mapping(request)

    def value(self, name: str, default: Any = None) -> Any:
        value: Any = self.raw.get(name)
        if isinstance(value, msgspec.Raw):
            try:
                value = msgspec.json.decode(value)
            except msgspec.DecodeError as error:
                raise InvalidRequestError(f"{name} cannot be read: {error}") from None
        elif hasattr(value, "tolist"):  # numpy's and torch's arrays and scalars.
            value = value.tolist()
        return default if value is None else value

    def ids(self, name: str) -> NDArray[np.int64]:
        ids = self.value(name)
        if not isinstance(ids, list | tuple):
            raise InvalidRequestError(f"{name} must be a list of integers, not {_show(ids)}")
        if set(map(type, ids)) != {int} or min(ids) not in _INT64 or max(ids) not in _INT64:
            for at, token in enumerate(ids):
                if not _is_integer(token):
                    raise InvalidRequestError(
                        f"{name} must be a list of integers of at most 64 bits, "
                        f"but {name}[{at}] is {_show(token)}"
                    )
            ids = [int(token) for token in ids]
        return np.array(ids, np.int64)

    def integer(self, name: str, default: int) -> int:
        if not _is_integer(value := self.value(name, default)):
            raise InvalidRequestError(f"{name} must be an integer of 64 bits, not {_show(value)}")
        return int(value)

    def number(self, name: str, default: float) -> float:
        if type(value := self.value(name, default)) is not float and not _is_integer(value):
            raise InvalidRequestError(f"{name} must be a number, not {_show(value)}")
        return float(value)

    def text(self, name: str, default: str | None = None) -> bytes:
        return _encoded(name, self.value(name, default))

    def texts(self, name: str) -> list[bytes]:
        if not isinstance(texts := self.value(name), list | tuple):
            raise InvalidRequestError(f"{name} must be a list of strings, not {_show(texts)}")
        return [_encoded(f"{name}[{at}]", text) for at, text in enumerate(texts)]

    def json(self, name: str) -> bytes:
        """A value that the nodes will judge."""
        if isinstance(value := self.raw.get(name), msgspec.Raw):
            return bytes(value)
        try:
            return msgspec.json.encode(value, enc_hook=lambda array: array.tolist())
        except (AttributeError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InvalidRequestError(f"{name} cannot be written as JSON: {error}") from None

    def flag(self, name: str) -> bool | None:
        flag = self.value(name)
        if flag is None or isinstance(flag, bool):
            return flag
        raise InvalidRequestError(f"{name} must be true or false, not {_show(flag)}")


def _mapping(request: object) -> Mapping[str, Any]:
    if isinstance(request, Mapping):
        return request
    try:
        if isinstance(request, msgspec.Raw):
            return _object_decoder.decode(request)  # Values stay raw, so `key` is echoed exactly.
    except msgspec.ValidationError:
        pass
    raise InvalidRequestError("not an object")


def _encoded(name: str, text: object) -> bytes:
    if not isinstance(text, str):
        raise InvalidRequestError(f"{name} must be a string, not {_show(text)}")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"{name} has a lone surrogate at {error.start}") from None


def _is_integer(value: object) -> bool:
    """Rule 8: 5.0 is, and 5.5, true and 1e30 are not."""
    if isinstance(value, float):
        return value.is_integer() and int(value) in _INT64
    return isinstance(value, int | np.integer) and type(value) is not bool and int(value) in _INT64


def _show(value: object) -> str:
    return (
        msgspec.json.encode(value).decode()
        if isinstance(value, bool | None)
        else reprlib.repr(value)
    )
