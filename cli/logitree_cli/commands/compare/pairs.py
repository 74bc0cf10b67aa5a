"""Which row of one file is which of the other."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple
from unicodedata import normalize

from logitree import InvalidRequestError
from logitree_cli.commands.compare.results import Result
from logitree_cli.jobs.readers.numbers import read_number
from logitree_cli.jobs.requests.groups import as_text

_SAME_ROWS = "compare two runs of the same rows"


class Pair(NamedTuple):
    a: Result
    b: Result

    def values(self) -> dict[str, tuple[float, float]]:
        """Those that both have. Two that a workbook's digits cannot tell apart are the same."""
        both = (
            (x, own, self.b.values[x]) for x, own in self.a.values.items() if x in self.b.values
        )
        return {name: (a, a if math.isclose(a, b, rel_tol=1e-14) else b) for name, a, b in both}


def paired(a: Sequence[Result], b: Sequence[Result], notice: Callable[[str], None]) -> list[Pair]:
    """By key if every row has its own, and else by `i`, so a sorted sheet still pairs."""
    if a[0].command != b[0].command:
        raise InvalidRequestError(f"A is of `{a[0].command}`, and B of `{b[0].command}`")
    if len(a) != len(b):
        raise InvalidRequestError(f"A has {len(a)} rows, and B {len(b)}: {_SAME_ROWS}")
    has_keys = all(len({as_text(x.key) for x in own} - {""}) == len(a) for own in (a, b))
    name = "key" if has_keys else "i"
    first, second = (_by(name, own, letter) for own, letter in ((a, "A"), (b, "B")))
    if lacking := next((x for x in first if x not in second), None):
        raise InvalidRequestError(f"B has no row whose {name} is {lacking[:100]}: {_SAME_ROWS}")
    pairs = sorted((Pair(x, second[own]) for own, x in first.items()), key=lambda pair: pair.a.i)
    if difference := next(filter(None, map(_difference, pairs)), None):
        if not has_keys:
            raise InvalidRequestError(f"{difference}: {_SAME_ROWS}, or give each row a key")
        notice(f"Rows are paired by their keys, though {difference}")
    if not has_keys and a[0].copied.keys().isdisjoint(b[0].copied):
        notice("Rows are paired by their order, unchecked: the files share no key or input column")
    return pairs


def _by(name: str, results: Sequence[Result], letter: str) -> dict[str, Result]:
    found: dict[str, Result] = {}
    for result in results:
        if (own := as_text(getattr(result, name))) in found:
            raise InvalidRequestError(f"{letter} has two rows whose {name} is {own}: give one run")
        found[own] = result
    return found


def _difference(pair: Pair) -> str | None:
    """In what both have copied of their input."""
    a, b = (x.copied | ({} if x.key is None else {"key": x.key}) for x in pair)
    for name in filter(b.__contains__, a):
        if not _alike(first := as_text(a[name]), second := as_text(b[name])):
            return (
                f"the row with i = {pair.a.i} has the {name} {first[:60]!r} in A, "
                f"and {second[:60]!r} in B"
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
