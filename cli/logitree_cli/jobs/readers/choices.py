"""Choices that have a column each, as choice_1 or choice_a, and choices that have labels."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from logitree.core.errors import InvalidRequestError
from logitree.core.fields import plain

_NAME = re.compile(r"choice(?:_?0*(\d{1,99})|_([a-z]))")


class Columns(list[Any]):
    """Choices, with the `numbers` in their columns' names if each has one, or their `labels`."""

    numbers: Sequence[int] = ()
    labels: Sequence[str] = ()


def labelled(texts: Any, labels: Any) -> Any:
    if not (isinstance(texts, list) and isinstance(labels, list) and len(texts) == len(labels)):
        return texts
    (choices := Columns(texts)).labels = [str(label).strip() for label in labels]
    return choices


def as_published(value: Any) -> Any:
    """ARC and its like have a `text` and a `label`: a list of each, or both for each choice."""
    found = plain("choices", value)
    if isinstance(found, dict) and "text" in found:
        return labelled(found["text"], found.get("label"))
    if (
        found
        and isinstance(found, list)
        and all(isinstance(x, dict) and "text" in x for x in found)
    ):
        labels = [x["label"] for x in found if "label" in x]
        return labelled([x["text"] for x in found], labels)
    return value


def place_of(name: str) -> tuple[int, str] | None:
    """What to sort such a column by, or None for any other."""
    match = _NAME.fullmatch(name)
    return (len(suffix := match[1] or match[2]), suffix) if match else None


def gathered(fields: Mapping[str, Any]) -> dict[str, Any]:
    """With one list in their place, in the order of their names. Empty ones may end it."""
    places = {name: place for name in fields if (place := place_of(name))}
    if places and "choices" in fields:
        raise InvalidRequestError("it has both choices and a column for one choice")
    if "choices" in fields:
        return {**fields, "choices": as_published(fields["choices"])}
    names = sorted(places, key=places.__getitem__)
    while names and fields[names[-1]] in ("", None):
        names.pop()
    choices, suffixes = Columns(fields[name] for name in names), [places[x][1] for x in names]
    choices.numbers = list(map(int, suffixes)) if all(map(str.isdecimal, suffixes)) else []
    others = {name: value for name, value in fields.items() if name not in places}
    return others | {"choices": choices} if places else others
