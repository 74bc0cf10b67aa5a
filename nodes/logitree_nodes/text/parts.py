"""The parts that a prompt is made of, each encoded alone."""

from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from logitree_nodes.runtime.node import InputError

T = TypeVar("T")

MAX_PARTS = 1 << 16


class Part(NamedTuple):
    content: str | list[int]
    isolated: bool = False


class _Written(msgspec.Struct, forbid_unknown_fields=True):
    text: str | None = None
    ids: list[int | float] | None = None
    isolated: bool | None = None
    type: Literal["text"] = "text"  # As OpenAI's parts have it.


def read_json(text: str, name: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}") from None


def typed(value: object, kind: type[T], name: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$")
        raise InputError(f"{name}{path.removesuffix('`')}: {cause[:200]}") from None


def check_count(parts: int) -> None:
    if parts > MAX_PARTS:
        raise InputError(f"the prompt has over {MAX_PARTS} parts, which is the limit")


def read_parts(value: object, name: str) -> list[Part]:
    """From a list of strings and objects."""
    check_count(len(value) if isinstance(value, list) else 0)
    return [
        Part(part) if isinstance(part, str) else _part(part, f"{name}[{at}]")
        for at, part in enumerate(typed(value, list[str | _Written], name))
    ]


def _part(written: _Written, name: str) -> Part:
    if (written.text is None) == (written.ids is None):
        raise InputError(f"{name} must have either text or ids")
    ids = written.ids or []
    for at, token in enumerate(ids):
        if token % 1 or not 0 <= token < 1 << 63:  # Rule 8.
            raise InputError(f"{name}.ids[{at}] is {token}, which is not an id")
    return Part(written.text or [int(token) for token in ids], bool(written.isolated))
