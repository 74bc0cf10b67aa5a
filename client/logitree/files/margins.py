"""The rows that people add to a sheet, and that are no data: its units, and its totals."""

import re
from collections.abc import Sequence

from logitree.files.rows import Bad
from logitree.files.table import Records, header_of, is_blank

_NUMBER = re.compile(r"[-+($€£¥ ]*+\d[\d.,' ]*+(e[-+]?\d+)?[ %)$€£¥]*+", re.IGNORECASE)
_TOTAL = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totaa?le?|summe|gesamt|合计|合計) ?:?", re.IGNORECASE
)
_MEAN = re.compile(r"(sum|average|avg|mean) ?:?", re.IGNORECASE)  # Which are often data too.
_WRAPPED = re.compile(r"\([^()]{1,20}\)|\[[^][]{1,20}\]|units?|text|string", re.IGNORECASE)
_UNIT = re.compile(
    r"[-\u2013\u2014%#$€£¥]|°[CF]?|[kmcµn]?(m|g|s|l|Hz|W|V|B)(/\w{1,3})?|min|h|sec|days|years|lbs?"
    r"|[MGT]B|USD|EUR|GBP|count|tokens|words|chars|bytes|bits|nats|points|pts|stars",
)
_DASHES = set("-\u2013\u2014")


def without_margins(records: Records) -> Records:
    """Those are bad rows. Only a row that may be one waits for the next."""
    yield header_of(records)
    held, is_first = None, True
    for record in records:
        if not isinstance(record, Bad) and is_blank(record[1]):
            continue
        if held:
            is_units = is_first and not isinstance(record, Bad) and _are_units(held[1], record[1])
            yield _bad(held, "units", "down") if is_units else held
            held, is_first = None, False
        if not isinstance(record, Bad) and _is_doubtful(record[1], is_first=is_first):
            held = record
        else:
            is_first = False
            yield record
    if held:
        yield _bad(held, "totals", "up") if not is_first else held


def _is_doubtful(cells: Sequence[str], *, is_first: bool) -> bool:
    return _are_units(cells, ["1"] * len(cells)) if is_first else _are_totals(cells)


def _are_totals(cells: Sequence[str]) -> bool:
    filled = (text for cell in cells if (text := cell.strip()))
    if not (_TOTAL.fullmatch(word := next(filled)) or _MEAN.fullmatch(word)):
        return False
    if not all(map(_NUMBER.fullmatch, numbers := [text for text in filled if text != "-"])):
        return False
    if _MEAN.fullmatch(word):
        return word.istitle() and bool(numbers)
    return bool(numbers) or (len(cells) > 1 and word.istitle())


def _are_units(cells: Sequence[str], below: Sequence[str]) -> bool:
    """Some stand above numbers, and any others are in brackets."""
    pairs = [(x.strip(), y.strip()) for x, y in zip(cells, below, strict=False) if x.strip()]
    kinds = [(_WRAPPED.fullmatch(x), _UNIT.fullmatch(x), _NUMBER.fullmatch(y)) for x, y in pairs]
    fits = all(wrapped or (unit and number) for wrapped, unit, number in kinds)
    above_numbers = {x for (x, _), (*_, number) in zip(pairs, kinds, strict=True) if number}
    # A dash alone is also a missing number, beside a text such as [removed].
    is_sure = above_numbers - _DASHES or all(x in _DASHES for x, _ in pairs)
    return len(cells) > 1 and fits and bool(above_numbers and is_sure)


def _bad(record: tuple[str, Sequence[str]], what: str, where: str) -> Bad:
    cause = f"it looks like a row of {what}: remove it, or if it is data, move it {where} a row"
    return Bad(record[0], cause, list(record[1]))
