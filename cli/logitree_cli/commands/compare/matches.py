"""Which row of one run is which of the others."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from unicodedata import normalize

from logitree import InvalidRequestError
from logitree_cli.commands.compare.results import Result, Value
from logitree_cli.jobs.readers.numbers import read_number
from logitree_cli.jobs.requests.groups import as_text

_SAME_ROWS = "compare runs of the same rows"

Match = tuple[Result, ...]
"""One row, as each run has it."""


def letter(run: int) -> str:
    """As a sheet names its columns."""
    return (letter(run // 26 - 1) if run >= 26 else "") + chr(ord("A") + run % 26)


def shared_values(match: Match) -> dict[str, list[Value]]:
    """Those that all have. One that a workbook's digits cannot tell from A's is the same."""
    found = {}
    for name, a in match[0].values.items():
        if all(name in x.values for x in match):
            own = (x.values[name] for x in match)
            found[name] = [a if math.isclose(a.x, b.x, rel_tol=1e-14) else b for b in own]
    return found


def inputs_of(match: Match) -> dict[str, Any]:
    shard = {"shard": match[0].shard} if match[0].shard else {}
    return shard | {name: x for own in reversed(match) for name, x in own.copied.items()}


def matched(runs: Sequence[Sequence[Result]], notice: Callable[[str], None]) -> list[Match]:
    """By key if every row has its own, and else by shard and `i`, so a sorted sheet still pairs."""
    a = sorted(runs[0], key=lambda x: (x.shard, x.i))
    has_keys = all(len({as_text(x.key) for x in own} - {""}) == len(own) for own in runs)
    first = _by_name(a, "A", has_keys=has_keys)
    others = [_beside(first, b, letter(at), notice, has_keys) for at, b in enumerate(runs[1:], 1)]
    return list(zip(a, *others, strict=True))


def _beside(
    a: dict[str, Result],
    b: Sequence[Result],
    name: str,
    notice: Callable[[str], None],
    has_keys: bool,
) -> list[Result]:
    """In the order of `a`."""
    if (first := next(iter(a.values()))).command != b[0].command:
        raise InvalidRequestError(f"A is of `{first.command}`, and {name} of `{b[0].command}`")
    if not has_keys and (odd := {x.shard for x in a.values()} ^ {x.shard for x in b}):
        raise InvalidRequestError(f"only one of A and {name} has rows of {max(odd)}: {_SAME_ROWS}")
    if len(a) != len(b):
        raise InvalidRequestError(f"A has {len(a)} rows, and {name} {len(b)}: {_SAME_ROWS}")
    own = _by_name(b, name, has_keys=has_keys)
    if lacking := next((x for x in a if x not in own), None):
        raise InvalidRequestError(f"{name} has no row whose {lacking[:200]}: {_SAME_ROWS}")
    if difference := next(filter(None, (_difference(a[x], own[x], name) for x in a)), None):
        if not has_keys:
            raise InvalidRequestError(f"{difference}: {_SAME_ROWS}, or give each row a key")
        notice(f"Rows are paired by their keys, though {difference}")
    if not has_keys and first.copied.keys().isdisjoint(b[0].copied):
        notice("Rows are paired by their order, unchecked: the files share no key or input column")
    return [own[x] for x in a]


def _by_name(results: Sequence[Result], run: str, *, has_keys: bool) -> dict[str, Result]:
    found: dict[str, Result] = {}
    for x in results:
        if (own := f"key is {as_text(x.key)}" if has_keys else f"i is {x.place}") in found:
            raise InvalidRequestError(f"{run} has two rows whose {own}: give one run")
        found[own] = x
    return found


def _difference(one: Result, other: Result, run: str) -> str | None:
    """In what both have copied of their input."""
    a, b = (x.copied | ({} if x.key is None else {"key": x.key}) for x in (one, other))
    for name in filter(b.__contains__, a):
        if not _alike(first := as_text(a[name]), second := as_text(b[name])):
            return (
                f"the row with i = {one.place} has the {name} {first[:60]!r} in A, "
                f"and {second[:60]!r} in {run}"
            )
    return None


def _alike(first: str, second: str) -> bool:
    """But for what a table does to a cell: a guarding quote, TRUE, line ends, or 15 digits."""
    a, b = (normalize("NFC", text).removeprefix("'").casefold().split() for text in (first, second))
    if a == b:
        return True
    with suppress(InvalidRequestError, OverflowError):
        x, y = read_number("", first), read_number("", second)
        return x is not None and y is not None and f"{x:.14g}" == f"{y:.14g}"
    return False
