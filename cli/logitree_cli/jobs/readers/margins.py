"""The rows that people add to a sheet, and that are no data: its units, and its totals."""

import re
from collections.abc import Sequence

from logitree_cli.jobs.readers.rows import Bad
from logitree_cli.jobs.readers.table import Records, header_of, is_blank

_NUMBER = re.compile(r"[-+($€£¥ ]*+\d[\d.,' ]*+(e[-+]?\d+)?[ %)$€£¥]*+(rows|items)?|-")
_TOTAL = re.compile(
    r"(?i:((grand|sub)[ -]?)?(totals?|totaa?le?|summe|gesamt|合计|合計)( \(.{1,20}\))? ?:?)|Sum|SUM"
)
_NOTE = re.compile(
    r"(average|avg|mean|median|count|min|max)\b|(source|note)s? ?:|\*", re.IGNORECASE
)
_WRAPPED = re.compile(r"\([^()]{1,20}\)|\[[^][]{1,20}\]|units?|text|string", re.IGNORECASE)
_UNIT = re.compile(
    r"[%#$€£¥]|°[CF]?|[kmcµn]?(m|g|s|l|Hz|W|V|B)(/\w{1,3})?|min|h|sec|days|years|lbs?|[MGT]B"
    r"|USD|EUR|GBP|count|tokens|words|chars|bytes|bits|nats|points|pts|stars|number|int|float"
)
_RULE = re.compile(r":?-{3,}:?")  # Under the header of a Markdown table.
_MOST_BELOW = 10  # Rows of totals and notes.

_Record = tuple[str, Sequence[str]]


def without_margins(records: Records) -> Records:
    """Those are bad rows. Only a row that may be one waits for the next."""
    yield header_of(records)
    filled = (x for x in records if isinstance(x, Bad) or not is_blank(x[1]))
    yield from _without_totals(_without_units(filled))


def _without_units(records: Records) -> Records:
    for first in records:
        if isinstance(first, Bad):
            yield first
        elif len(first[1]) > 1 and all(map(_RULE.fullmatch, _texts(first[1]))):
            continue
        elif _are_units(first[1], ["1"] * len(first[1])) and (second := next(records, None)):
            is_units = not isinstance(second, Bad) and _are_units(first[1], second[1])
            yield _bad(first, "a row of units", "down") if is_units else first
            yield second
        else:
            yield first
        break
    yield from records


def _without_totals(records: Records) -> Records:
    """They end the table, but for a few notes."""
    held = list[_Record]()
    for at, record in enumerate(records):
        if at and not isinstance(record, Bad) and len(held) < _MOST_BELOW:
            texts = _texts(record[1])
            if _are_totals(texts, len(record[1])) or (held and _NOTE.match(texts[0])):
                held.append(record)
                continue
        if held:
            yield from held
            held = []
        yield record
    yield from (_bad(record, "a row of totals, or their note", "up") for record in held)


def _are_totals(texts: Sequence[str], width: int) -> bool:
    if not _TOTAL.fullmatch(texts[0]):
        return False
    return all(map(_NUMBER.fullmatch, texts[1:])) if texts[1:] else width > 1 and texts[0].istitle()


def _are_units(cells: Sequence[str], below: Sequence[str]) -> bool:
    """Units stand above numbers, and any other cells are dashes or in brackets."""
    pairs = [(x.strip(), y.strip()) for x, y in zip(cells, below, strict=False) if x.strip()]
    above_numbers = [x for x, y in pairs if _NUMBER.fullmatch(y)]
    units = {x for x in above_numbers if _UNIT.fullmatch(x.strip("()[]"))}
    fits = all(x in units or x == "-" or (units and _WRAPPED.fullmatch(x)) for x, _ in pairs)
    return len(cells) > 1 and bool(above_numbers) and fits


def _texts(cells: Sequence[str]) -> list[str]:
    return [text for cell in cells if (text := cell.strip())]


def _bad(record: _Record, what: str, where: str) -> Bad:
    cause = f"it looks like {what}: remove it, or if it is data, move it {where} past another row"
    return Bad(record[0], cause, list(record[1]))
