"""`--column FIELD=a.b`: a value inside a column."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from logitree.core.errors import InvalidRequestError
from logitree.core.fields import plain
from logitree_cli.jobs.readers import choices
from logitree_cli.jobs.readers.rows import Reading, plain_name


class Nested(NamedTuple):
    path: str  # As it was typed.
    column: str
    steps: list[str]

    def read(self, columns: Mapping[str, Any]) -> Any:
        """None below a null. Raises LookupError, with what there is, for a step that is not."""
        value = plain(self.column, columns[self.column])
        if isinstance(value, str):  # A cell.
            with suppress(msgspec.DecodeError):
                value = msgspec.json.decode(value or "null")
        for step in self.steps:
            value = _step(value, step)
        return value


def find(path: str, columns: Iterable[str]) -> Nested | None:
    """None if no column starts the path, or if one has all of it as its name."""
    if len(steps := path.split(".")) == 1:
        return None
    named = {plain_name(name): name for name in columns}
    for count in range(len(steps), 0, -1):
        if column := named.get(plain_name(".".join(steps[:count]))):
            return Nested(path, column, steps[count:]) if count < len(steps) else None
    return None


def among(columns: Iterable[str], reading: Reading) -> dict[str, Nested]:
    """By the field that each gives."""
    if not reading.renamed:
        return {}
    found = ((own, find(path, columns)) for path, own in reading.renamed.items())
    return {own: nested for own, nested in found if nested}


def fields(
    wanted: Mapping[str, Nested], columns: Mapping[str, Any], reading: Reading
) -> dict[str, Any]:
    """Without those that the row lacks, and may."""
    found = {}
    for field, nested in wanted.items():
        try:
            found[field] = nested.read(columns)
        except LookupError as error:
            if any(field in either for either in reading.required):
                raise InvalidRequestError(f"--column {field}={nested.path}: {error}") from None
            reading.notice(f"--column {field}={nested.path}: some rows lack it")
    if isinstance(texts := found.get("choices"), list):
        with suppress(LookupError):
            beside = wanted["choices"]._replace(steps=[*wanted["choices"].steps[:-1], "label"])
            found["choices"] = choices.labelled(texts, beside.read(columns))
    return found


def _step(value: Any, step: str) -> Any:
    """In a list, a number picks an item, and a name is taken from each."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        if step in value:
            return value[step]
        raise LookupError(f"there is no {step!r}, only {reprlib.repr(list(value))}")
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise LookupError(f"there is no {step!r} in {reprlib.repr(value)}")
    if not step.removeprefix("-").isdecimal():
        return [_step(item, step) for item in value]
    if -len(value) <= int(step) < len(value):
        return value[int(step)]
    raise LookupError(f"there is no item {step} in a list of {len(value)}")
