"""A number in a cell, as people and spreadsheets write it."""

import re

from logitree.core.errors import InvalidRequestError

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_LONGEST = 100


def read_number(name: str, cell: str, doubtful: str = ",") -> int | float | None:
    """With a decimal point or comma. The `doubtful` one of those may also group thousands."""
    if len(text := cell.strip()) > _LONGEST or not _NUMBER.fullmatch(text):
        return None
    if text.lstrip("+-").isdecimal():
        return int(text)
    number = float(text.replace(",", "."))
    if _THOUSANDS.fullmatch(text) and text[-4] in doubtful:
        raise InvalidRequestError(
            f"{name} is {text!r}, which may mean {number:g} or {text[:-4]}{text[-3:]}: "
            "write it as one of those"
        )
    return number
