"""From the cells of any table to rows. A cell stays text, unless its column is for a setting."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import msgspec

from logitree.core.errors import InvalidRequestError
from logitree.core.fields import FLAG, INTEGER, NUMBER, declared
from logitree.core.generation import GenerationRequest
from logitree.core.requests import Request
from logitree.core.routes import ROUTES
from logitree.files import choices
from logitree.files.numbers import read_number
from logitree.files.rows import Reading, Row

HEADER_WITHIN = 100
"""Rows from the top."""

_KINDS: list[type[Request]] = [GenerationRequest, *(route.request for route in ROUTES)]
_STRINGS = {name for kind in _KINDS for name, x in declared(kind).items() if x.takes_text}
_TEXTS = {"key"} | _STRINGS & {name for kind in _KINDS for name, *_ in kind.required()}
_WORDS = {"gold"} | _STRINGS - _TEXTS  # As text, but absent where empty.
_KIND_OF = {name: x.kind for kind in _KINDS for name, x in declared(kind).items()}
_NO_COMMA = re.compile(r"""['"]\s+['"]""")  # As numpy prints a list. Python would join the two.


def is_header(cells: Sequence[Any], reading: Reading) -> bool:
    return reading.is_met_by(_field(str(cell), reading) for cell in cells)


def names_a_field(cells: Sequence[str], reading: Reading) -> bool:
    return any(_field(cell, reading) for cell in cells)


def loose_header(rows: Sequence[Sequence[str]], reading: Reading) -> int | None:
    """Where no column is required, the first row that is no title."""
    widths = [max((n for n, x in enumerate(row, 1) if x.strip()), default=0) for row in rows]
    for at, cells in enumerate(rows):
        if widths[at] > max(widths[:at], default=0) and names_a_field(cells, reading):
            return at
    least = 2 if sum(width > 1 for width in widths) > widths.count(1) else 1
    return next((at for at, width in enumerate(widths) if width >= least), None)


def no_header(reading: Reading, first: object) -> InvalidRequestError:
    return InvalidRequestError(
        f"no header names the columns {reading.needs}, and the file starts {str(first)[:200]!r}: "
        "add a header, or name a column as in --column prompt=question"
    )


def read_table(
    records: Iterator[tuple[str, Sequence[Any]]], reading: Reading, *, semicolons: bool = False
) -> Iterator[Row]:
    """The records come with their places, and the header is the first."""
    place, header = next(records)
    columns = [(str(name), _field(str(name), reading)) for name in header]
    if all(own != "messages" for _, own in columns):  # Then `tools` is a column like any other.
        columns = [(name, None if own == "tools" else own) for name, own in columns]
    names = [own or name for name, own in columns if own != "choices" and name.strip()]
    names += {_renamed(name, reading) for name, own in columns if own == "choices"}
    if len(set(names)) < sum(bool(name.strip()) for name, _ in columns):
        raise InvalidRequestError(f"{place}: the header names a column twice")
    reading.check_renamed(map(str, header), _plain)
    if reading.filled and not any(own for _, own in columns):
        reading.notice(f"No column names a field, so each row below {place} is the same request")
    if any(own in _TEXTS and name.startswith(" ") for name, own in columns):
        reading.notice("The header has spaces before names. In a row, such a space is scored")
    for place, cells in records:
        if all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells):
            continue
        try:
            if list(cells) == list(header) and len(header) > 1:
                raise InvalidRequestError("it repeats the header")
            yield Row(place, _fields(columns, cells, reading, semicolons))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{place}: {error}") from None


def _plain(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def _field(name: str, reading: Reading) -> str | None:
    """The request's field that a column is for."""
    name = _renamed(name, reading)
    name = "choices" if choices.place_of(name) else name
    return name if name in reading.known else None


def _renamed(name: str, reading: Reading) -> str:
    renamed = {_plain(column): own for column, own in reading.renamed.items()}
    return renamed.get(_plain(name), _plain(name))


def _fields(
    columns: list[tuple[str, str | None]], cells: Sequence[Any], reading: Reading, semicolons: bool
) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    padded: Iterable[Any] = zip_longest(columns, cells, fillvalue="")
    for at, (column, cell) in enumerate(padded, 1):
        name, own = column or ("", None)
        if not name.strip():
            if cell not in ("", None) and not column:
                raise InvalidRequestError(
                    f"it has {len(cells)} cells, and the header {len(columns)}: "
                    "put quotes around a text that has the delimiter in it"
                )
            if cell not in ("", None):
                fields[f"column_{at}"] = cell
        elif own is None or own in _TEXTS:
            fields[own or name] = cell
        elif own == "choices" and (one := _renamed(name, reading)) != own:
            fields[one] = cell
        elif isinstance(cell, str) and own not in _WORDS:
            fields |= {own: _setting(own, cell, semicolons)} if cell.strip() else {}
        elif cell not in ("", None):
            fields[own] = cell
    if fields.get("prompt") == "" and fields.keys() & {"messages", "prompt_ids"}:
        del fields["prompt"]
    return choices.gathered(fields) if "choices" in reading.known else fields


def _setting(name: str, cell: str, semicolons: bool) -> Any:
    """As JSON, or as a spreadsheet or Python writes it."""
    text, kind = cell.strip(), _KIND_OF.get(name)
    if kind in (INTEGER, NUMBER):
        # Where semicolons part the cells, a thousand is 1.000.
        number = read_number(name, text, ",." if semicolons and kind is INTEGER else ",")
        if number is not None and (kind is NUMBER or number % 1 == 0):
            return number
        if text.lower() != "null":
            wanted = "a whole number, such as 1000" if kind is INTEGER else "a number, such as 0.5"
            raise InvalidRequestError(f"{name} is {cell[:100]!r}, and must be {wanted}, or empty")
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text.lower() if text.isalpha() else text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text.startswith(("[", "{")) and not _NO_COMMA.search(text):
            return ast.literal_eval(text)
    hint = ', such as [" a", " b"], or have columns choice_1, choice_2' * (name == "choices")
    wanted = FLAG.words if kind is FLAG else f"written as JSON{hint}"
    raise InvalidRequestError(f"{name} is {cell[:100]!r}, and must be {wanted}")
