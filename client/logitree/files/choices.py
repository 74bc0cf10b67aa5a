"""Choices that have a column each: choice_1, choice_2, or choice_a, choice_b."""

import re
from collections.abc import Mapping
from typing import Any

from logitree.core.errors import InvalidRequestError

_NAME = re.compile(r"choice(?:_?0*(\d{1,99})|_([a-z]))")


class Columns(list[Any]):
    """Choices, with the `numbers` in their columns' names if each has one."""

    numbers: list[int]


def place_of(name: str) -> tuple[int, str] | None:
    """What to sort such a column by, or None for any other."""
    match = _NAME.fullmatch(name)
    return (len(suffix := match[1] or match[2]), suffix) if match else None


def gathered(fields: Mapping[str, Any]) -> dict[str, Any]:
    """With one list in their place, in the order of their names. Empty ones may end it."""
    places = {name: place for name in fields if (place := place_of(name))}
    if places and "choices" in fields:
        raise InvalidRequestError("it has both choices and a column for one choice")
    names = sorted(places, key=places.__getitem__)
    while names and fields[names[-1]] in ("", None):
        names.pop()
    choices, suffixes = Columns(fields[name] for name in names), [places[x][1] for x in names]
    choices.numbers = list(map(int, suffixes)) if all(map(str.isdecimal, suffixes)) else []
    others = {name: value for name, value in fields.items() if name not in places}
    return others | {"choices": choices} if places else others
