"""Rows from JSON Lines, or from JSON of any size and layout."""

import re
from collections.abc import Iterator
from itertools import chain, islice, tee
from typing import Any

import msgspec

from logitree.core.errors import InvalidRequestError
from logitree.core.fields import plain
from logitree.core.json_errors import explain
from logitree_cli.jobs.readers import choices, nested
from logitree_cli.jobs.readers.json_items import items
from logitree_cli.jobs.readers.rows import TOO_LONG, Bad, Reading, Row
from logitree_cli.jobs.readers.text import FENCE, WRONG_BYTES, Long, first_text, lines

_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])
_AROUND = " \t\n\x1a"
# By how it starts, the brackets around a row. A log's `[INFO]` starts no array.
_DEPTHS = {
    r'\[\s*([][{"]|(null|true|false|[-\d.]+)\s*[],]|$)': 1,
    r'\{\s*"requests"\s*:\s*\[': 2,
    r"\{\s*\n": 0,
}


def read_json(pieces: Iterator[str], reading: Reading, *, is_lines: bool) -> Iterator[Row | Bad]:
    """Takes a line for each object, an array, a route's body, or objects over several lines.

    With `is_lines`, a first line such as `[1, 2]` is a bad row, unless the file is one array.
    """
    start, pieces = first_text(("\n" if FENCE.fullmatch(x) else x for x in pieces), least=17)
    depth = next((depth for mark, depth in _DEPTHS.items() if re.match(mark, start)), None)
    if is_lines and depth == 1:
        pieces, ahead = tee(pieces)
        first, second = islice(chain(filter(str.strip, ahead), ["", ""]), 2)
        del ahead  # Or it would hold on to the whole file.
        is_a_line = first.endswith("\n") and first.rstrip()[-1] not in "[,{}" and second[:1] == "{"
        depth = None if is_a_line or not re.match(r"\[\s*([]{]|$)", start) else depth
    if depth is None:
        return _lines(pieces)
    reading.on_array()
    numbered = enumerate(items(pieces, depth), 1)
    return (_row(f"item {n}", text, "not a JSON object") for n, text in numbered)


def with_fields(rows: Iterator[Row | Bad], reading: Reading) -> Iterator[Row | Bad]:
    """With those that a table's columns would give."""
    met, has_rows = set[str](), False
    for row in rows:
        if isinstance(row, Row):
            inside, has_rows = nested.among(row.columns, reading), True
            met.update(row.columns.keys() & reading.renamed, (x.path for x in inside.values()))
            try:
                row = row._replace(fields=_fields(row.columns, inside, reading))
            except InvalidRequestError as error:
                row = Bad(row.place, str(error), row.columns)
        yield row
    if has_rows:
        reading.check_renamed(met)


def _fields(
    columns: dict[str, Any], inside: dict[str, nested.Nested], reading: Reading
) -> dict[str, Any]:
    fields = {reading.renamed.get(name, name): value for name, value in columns.items()}
    if len(fields) < len(columns):
        raise InvalidRequestError("--column gives it two fields of one name")
    fields |= nested.fields(inside, columns, reading)
    if "choices" not in reading.known:
        return fields
    if "choices" in fields:  # Then a field such as `choice_1` is the data set's own.
        return fields | {"choices": choices.as_published(fields["choices"])}
    ones = {name: plain(name, x) for name, x in fields.items() if choices.place_of(name)}
    return choices.gathered(fields | ones)


def _lines(pieces: Iterator[str]) -> Iterator[Row | Bad]:
    for number, line in enumerate(lines(pieces), 1):
        if line.strip(_AROUND) or isinstance(line, Long):
            yield _row(f"line {number}", line, "each line must be one whole JSON object")


def _row(place: str, text: str, rule: str) -> Row | Bad:
    if isinstance(text, Long):
        return Bad(place, TOO_LONG, str(text))
    if not text.strip(_AROUND):
        return Bad(place, "it is missing, since there is a comma too many", "")
    try:
        return Row(place, fields := _decoder.decode(data := text.strip(_AROUND).encode()), fields)
    except UnicodeEncodeError:
        return Bad(place, WRONG_BYTES, text.strip(_AROUND))
    except RecursionError:
        return Bad(place, f"{rule} (it is nested too deeply)", text.strip(_AROUND))
    except msgspec.DecodeError as error:
        return Bad(place, f"{rule} ({explain(data, error)})", text.strip(_AROUND))
