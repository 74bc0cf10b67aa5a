"""A row's `gold`: the right choice, or the right text."""

from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from logitree import InvalidRequestError
from logitree.core.fields import INTEGER, plain
from logitree.core.routes.choose import ChoiceRequest


def read_gold(row: Mapping[str, Any], request: object) -> int | str | None:
    if (gold := plain("gold", row.get("gold"))) is None:
        return None
    if not isinstance(request, ChoiceRequest):
        return str(gold).strip()
    choices = [choice.strip() for choice in request.choices]
    if not isinstance(gold, str):
        meanings: set[int] = {INTEGER.read("gold", gold)} & {*range(len(choices))}
    else:
        word = gold.strip()
        meanings = {choices.index(word)} if word in choices else set()
        meanings |= {at for at in range(len(choices)) if word in (f"{at}", f"{at}.0")}
        meanings = meanings or {
            at for at, x in enumerate(ascii_uppercase[: len(choices)]) if x == word
        }
    if len(meanings) > 1:
        raise InvalidRequestError(
            f"gold is {gold!r}, which is the text of one choice and the index of another: "
            "write the choice's letter, with A for the first"
        )
    if not meanings:
        raise InvalidRequestError(
            f"gold is {str(gold)[:100]!r}, and must be a choice's text, its letter, or its index "
            f"from 0 to {len(choices) - 1}"
        )
    return meanings.pop()
