"""A row's `gold`: the right choice, or the right text."""

import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from string import ascii_uppercase
from typing import Any, NamedTuple

from logitree import InvalidRequestError
from logitree.core.fields import INTEGER, plain
from logitree_cli.jobs.readers.numbers import read_number
from logitree_cli.jobs.requests.labels import Labels

_INDEX = re.compile(r"(0|[1-9][0-9]{0,9})(\.0)?")


class Gold(NamedTuple):
    value: int | str | None = None
    renumbered: bool = False  # Counted from 0, it would have meant another choice, or none.


class GoldReader:
    """Choices count from `first`. By default a number names its column, or else counts from 0.

    A 0 anywhere among the `golds` shows that all count from 0, whatever the columns' names.
    """

    def __init__(
        self,
        first: int | None,
        golds: Callable[[], Iterable[object]],
        notice: Callable[[str], object],
    ) -> None:
        self._first, self._golds, self._notice = first, golds, notice

    def read(self, row: Mapping[str, Any], labels: Labels | None, marks: Sequence[str]) -> Gold:
        """`marks` are the labels that the data set gives its choices, such as A to D, or 1 to 4."""
        if (gold := plain("gold", row.get("gold"))) is None:
            return Gold()
        if labels is None:
            return Gold(str(gold).strip())
        if len(marks) == len(labels.names) and self._first is None and str(gold).strip() in marks:
            return Gold(marks.index(str(gold).strip()))
        choices = [choice.strip() for choice in labels.names]
        word = gold.strip() if isinstance(gold, str) else None
        if labels.names is not labels.spellings:  # The user chose these names, for gold to use.
            found = labels.find(str(gold).strip())
            if found is not None and (self._first is None or not _INDEX.fullmatch(str(gold))):
                return Gold(found)
        if word in choices and not _INDEX.fullmatch(word):
            return Gold(choices.index(word))
        if word in list(ascii_uppercase[: len(choices)]):
            return Gold(ascii_uppercase.index(word))
        alike = [at for at, x in enumerate(choices) if x.casefold() == str(gold).strip().casefold()]
        if len(alike) == 1 and choices[alike[0]].lower() != choices[alike[0]].upper():
            return Gold(alike[0])
        number = _number(gold)
        # A spreadsheet may have written the text 1 as 1E+00.
        forms = [] if word is None or number is None else [word, str(number)]
        texts = [choices.index(form) for form in forms if form in choices]
        numbers, doubt = self._numbers(row.get("choices"), len(choices))
        if number is None or number not in numbers:
            if not texts:
                raise _refusal(gold, choices, numbers, is_number=number is not None)
            return Gold(texts[0])
        at = numbers.index(number)
        if texts and texts[0] != at and self._first is None:
            raise InvalidRequestError(
                f"gold is {gold!r}, which is the text of one choice and the index of another: "
                "write the choice's letter, with A for the first, or pass --gold-from for an index"
            )
        if doubt and not texts:
            self._notice(doubt)
        return Gold(at, at != number and at not in texts)

    def _numbers(self, choices: object, count: int) -> tuple[Sequence[int], str | None]:
        """Of each choice, and what to say if the user may have meant others."""
        if self._first is not None:
            return range(self._first, self._first + count), None
        named: list[int] = getattr(choices, "numbers", [])
        if named[:1] == [0]:
            return named, None
        if self._has_zero:
            doubt = "Some gold is 0, so a gold counts from 0, and does not name its column"
            return range(count), doubt if named else None
        if named:
            return named, (
                f"A gold of {named[0]} names the column choice_{named[0]}. "
                "If it counts from 0, pass --gold-from 0"
            )
        return range(count), (
            "No gold is 0, but 1 is read as the second choice. "
            "If it is the first, pass --gold-from 1"
        )

    @cached_property
    def _has_zero(self) -> bool:
        with suppress(InvalidRequestError):  # A bad row is named when its turn comes.
            for gold in self._golds():
                with suppress(InvalidRequestError):  # 1,000 may be a choice's text.
                    if _number(plain("gold", gold)) == 0:
                        return True
        return False


def _number(gold: object) -> int | None:
    if not isinstance(gold, str):
        return int(INTEGER.read("gold", gold))
    number = read_number("gold", gold)
    return int(number) if number is not None and number % 1 == 0 else None


def _refusal(
    gold: object, choices: list[str], numbers: Sequence[int], *, is_number: bool
) -> InvalidRequestError:
    other = int(not numbers[0])
    advice = f"If the first choice is {other}, pass --gold-from {other}"
    return InvalidRequestError(
        f"gold is {str(gold)[:100]!r}, and must be a choice's text, its letter, or its number "
        f"from {numbers[0]} to {numbers[-1]}. "
        + (advice if is_number else f"The choices are {reprlib.repr(choices)}")
    )
