"""Choices that have a column each: choice_1, choice_2, or choice_a, choice_b."""

import re
from collections.abc import Mapping
from typing import Any

from logitree.core.errors import InvalidRequestError

_NAME = re.compile(r"choice(?:_?0*(\d+)|_([a-z]))")


def place_of(name: str) -> tuple[int, str] | None:
    """What to sort such a column by, or None for any other."""
    match = _NAME.fullmatch(name)
    return (len(suffix := match[1] or match[2]), suffix) if match else None


def gathered(fields: Mapping[str, Any]) -> dict[str, Any]:
    """With one list in their place, in the order of their names. Empty ones may end it."""
    places = {name: place for name in fields if (place := place_of(name))}
    if places and "choices" in fields:
        raise InvalidRequestError("it has both choices and a column for one choice")
    choices = [fields[name] for name in sorted(places, key=places.__getitem__)]
    while choices[-1:] in ([""], [None]):
        choices.pop()
    others = {name: value for name, value in fields.items() if name not in places}
    return others | {"choices": choices} if places else others
