"""From the cells of any table to rows. A cell stays text, unless its column is for a setting."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import msgspec

from logitree.core.dialects import is_chat
from logitree.core.errors import InvalidRequestError
from logitree.core.fields import FLAG, INTEGER, NUMBER, declared
from logitree.core.generation import GenerationRequest
from logitree.core.requests import Request
from logitree.core.routes import ROUTES
from logitree_cli.jobs.readers import choices, nested
from logitree_cli.jobs.readers.numbers import read_number
from logitree_cli.jobs.readers.rows import Bad, Reading, Row, plain_name

Records = Iterator[tuple[str, Sequence[Any]] | Bad]

HEADER_WITHIN = 100
"""Rows from the top."""

_KINDS: list[type[Request]] = [GenerationRequest, *(route.request for route in ROUTES)]
_STRINGS = {name for kind in _KINDS for name, x in declared(kind).items() if x.takes_text}
_REQUIRED = {name for kind in _KINDS for name, *_ in kind.required()}
_TEXTS = {"key", "chosen", "rejected", "completion"} | _STRINGS & _REQUIRED
_WORDS = {"gold"} | _STRINGS - _TEXTS  # As text, but absent where empty.
_KIND_OF = {name: x.kind for kind in _KINDS for name, x in declared(kind).items()}
_OFTEN_DATA = "entropy", "ranks", "words"  # Such a cell is a switch only if it reads as one.
CHAT_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from)['"]\s*:""")
_NO_COMMA = re.compile(r"""['"]\s+['"]""")  # As numpy prints a list. Python would join the two.


def is_header(cells: Sequence[Any], reading: Reading) -> bool:
    names = list(map(str, cells))
    wanted = set(map(plain_name, names)).intersection(reading.wanted)
    inside = nested.among(names, reading)
    return reading.is_met_by([*wanted, *inside, *(_field(name, reading) for name in names)])


def is_alone(cells: Sequence[Any]) -> bool:
    """Above a wider header, such a cell is a title, though it may be a column's name."""
    return sum(bool(str(cell).strip()) for cell in cells) < 2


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


def no_header(reading: Reading, first: object, *, can_be_named: bool = True) -> InvalidRequestError:
    can_be_named = can_be_named and bool(reading.known)
    return InvalidRequestError(
        f"no header names the columns {reading.needs}, and the file starts {str(first)[:200]!r}: "
        + reading.advice
        + ". If it has no header, name all its columns with --columns NAME,NAME,..." * can_be_named
    )


def under_header(records: Records, reading: Reading) -> Records:
    """With the header that `--columns` gives."""
    if not (is_header(reading.header, reading) or reading.filled):
        raise InvalidRequestError(f"--columns must name {reading.needs}")
    yield "--columns", reading.header
    for record in records:
        if isinstance(record, Bad):
            yield record
            continue
        if is_blank(cells := record[1]):
            continue
        place = record[0]
        if (width := max(n for n, x in enumerate(cells, 1) if x.strip())) > len(reading.header):
            raise InvalidRequestError(
                f"--columns names {len(reading.header)} columns, and {place} has {width}"
            )
        if list(map(plain_name, cells[:width])) == list(map(plain_name, reading.header)):
            reading.notice(f"{place} has the names of --columns, so it is read as the header")
        else:
            yield place, cells
        yield from records


def header_of(records: Records) -> tuple[str, Sequence[Any]]:
    if isinstance(header := next(records), Bad):
        raise header.error()
    return header


def read_table(
    records: Records, reading: Reading, *, semicolons: bool = False, keeps_blank: bool = False
) -> Iterator[Row | Bad]:
    """The records come with their places, and the header is the first."""
    place, header = header_of(records)
    columns = [(str(name), _field(str(name), reading)) for name in header]
    plain = _plain_columns({own for _, own in columns})
    columns = [(name, None if own in plain else own) for name, own in columns]
    names = [own or name for name, own in columns if own != "choices" and name.strip()]
    names += {_renamed(name, reading) for name, own in columns if own == "choices"}
    if len(set(names)) < sum(bool(name.strip()) for name, _ in columns):
        raise InvalidRequestError(f"{place}: the header names a column twice")
    inside = nested.among(list(map(str, header)), reading)
    reading.check_renamed([*map(str, header), *(x.path for x in inside.values())], plain_name)
    if reading.filled and not (inside or any(own for _, own in columns)):
        reading.notice(f"No column names a field, so each row below {place} is the same request")
    if any(own in _TEXTS and name.startswith(" ") for name, own in columns):
        reading.notice("The header has spaces before names. In a row, such a space is scored")
    for record in records:
        if isinstance(record, Bad):
            yield record
            continue
        place, cells = record
        if not keeps_blank and is_blank(cells):
            continue
        try:
            if list(cells) == list(header) and len(header) > 1:
                raise InvalidRequestError("it repeats the header")
            row = _row(place, columns, cells, reading, semicolons)
            fields = row.fields | nested.fields(inside, row.columns, reading)
            fields = choices.gathered(fields) if "choices" in reading.known else fields
            yield row._replace(fields=fields)
        except InvalidRequestError as error:
            yield Bad(place, str(error), list(cells))


def read_cell(field: str, cell: Any, *, semicolons: bool = False) -> Any:
    """The value that a cell gives a field. An empty one gives none, unless it is for a text."""
    if field in ("prompt", "completion") and isinstance(cell, str) and CHAT_IN_A_CELL.match(cell):
        with suppress(InvalidRequestError):
            return chat if is_chat(chat := _setting("messages", cell, semicolons)) else cell
    if field in _TEXTS or choices.place_of(field):
        return cell
    if isinstance(cell, str) and field not in _WORDS:
        return _setting(field, cell, semicolons) if cell.strip() else None
    return None if cell == "" else cell


def is_blank(cells: Sequence[Any]) -> bool:
    return all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells)


def _plain_columns(fields: set[str | None]) -> set[str]:
    """Those that are like any other column, beside these."""
    plain = {"completion"} if fields & {"continuation", "messages", "continuation_ids"} else set()
    if fields & {"prompt", "messages", "prompt_ids"}:
        plain.add("conversations")
    return plain if (fields - plain) & {"messages", "conversations"} else plain | {"tools"}


def _field(name: str, reading: Reading) -> str | None:
    """The request's field that a column is for."""
    name = _renamed(name, reading)
    name = "choices" if choices.place_of(name) else name
    return name if name in reading.known else None


def _renamed(name: str, reading: Reading) -> str:
    renamed = {plain_name(column): own for column, own in reading.renamed.items()}
    return renamed.get(plain_name(name), plain_name(name))


def _row(
    place: str,
    header: list[tuple[str, str | None]],
    cells: Sequence[Any],
    reading: Reading,
    semicolons: bool,
) -> Row:
    fields, columns = dict[str, Any](), dict[str, Any]()
    padded: Iterable[Any] = zip_longest(header, cells, fillvalue="")
    for at, (column, cell) in enumerate(padded, 1):
        name, own = column or ("", None)
        if not name.strip():
            if cell in ("", None):
                continue
            if not column:
                raise InvalidRequestError(
                    f"it has {len(cells)} cells, and the header {len(header)}: "
                    "put quotes around a text that has the delimiter in it"
                )
            name = f"column_{at}"
        own = _renamed(name, reading) if own == "choices" else own
        if own in _OFTEN_DATA and str(cell).strip().lower() not in ("true", "false"):
            own = None
        try:
            columns[name] = read_cell(own, cell, semicolons=semicolons) if own else cell
        except InvalidRequestError:
            if own not in reading.doubtful:
                raise
            columns[name] = cell
        if own is None or columns[name] is not None or own in _TEXTS or choices.place_of(own):
            fields[own or name] = columns[name]
        elif isinstance(cell, str) and cell.strip():  # It says null.
            fields[own] = None
    if fields.get("prompt") == "" and fields.keys() & {"messages", "prompt_ids"}:
        del fields["prompt"]
    if fields.get("continuation") == "" and "messages" in fields:
        del fields["continuation"]
    return Row(place, fields, columns)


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
