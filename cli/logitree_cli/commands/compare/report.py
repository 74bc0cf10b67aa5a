"""The tables that `compare` shows."""

import math
from collections.abc import Iterator, Mapping, Sequence

from logitree_cli.commands.compare.differences import CONFIDENCE, Difference, Interval
from logitree_cli.commands.compare.matches import letter
from logitree_cli.jobs.summary.report import aligned, number

Found = Mapping[str, Sequence[Difference]]

_HEADLINES = "accuracy", "win_rate", "greedy_accuracy", "perplexity"
_OF_DIVERGENCES = "mean_kl", "same_top", "against_perplexity"
_INTERVAL = f"{CONFIDENCE:.0%} interval"


def tables(whole: Found, groups: Mapping[str, Found], column: str | None) -> Iterator[str]:
    """The runs side by side, and then how each differs from A."""
    if not (main := next(iter(whole), None)):
        return
    groups, runs = {name or "(empty)": x for name, x in groups.items()}, len(whole[main]) + 1
    for name in filter(whole.__contains__, _OF_DIVERGENCES if "mean_kl" in whole else _HEADLINES):
        parts = [("(all)", whole), *groups.items()]
        rows = [[part, *_side_by_side(own[name])] for part, own in parts if name in own]
        yield ""
        yield from aligned([[f"{name} ({_INTERVAL})", "rows", *map(letter, range(runs))], *rows])
    for at in range(1, runs):
        yield from _against_a("measure", letter(at), {x: own[at - 1] for x, own in whole.items()})
        if by_group := {name: own[main][at - 1] for name, own in groups.items() if main in own}:
            yield from _against_a(f"{main} by {column}", letter(at), by_group)


def _side_by_side(found: Sequence[Difference]) -> list[str]:
    runs = [(found[0].a, found[0].interval_a), *((x.b, x.interval_b) for x in found)]
    return [str(found[0].rows), *(f"{number(x)} ({_interval(own)})" for x, own in runs)]


def _against_a(title: str, b: str, found: Mapping[str, Difference]) -> list[str]:
    header = title, "rows", "A", b, f"{b} - A", _INTERVAL, "p", f"{b} higher", f"{b} lower"
    return ["", *aligned([header, *([name, *_cells(x)] for name, x in found.items())])]


def _cells(x: Difference) -> list[str]:
    p_value = "-" if math.isnan(x.p_value) else f"{x.p_value:.2g}"
    gap = _signed(x.difference), _interval(x.interval, signed=True), p_value
    return [str(x.rows), number(x.a), number(x.b), *gap, str(x.higher), str(x.lower)]


def _interval(ends: Interval, *, signed: bool = False) -> str:
    return "-" if math.isnan(ends[0]) else " to ".join(map(_signed if signed else number, ends))


def _signed(value: float) -> str:
    return "+" * (value >= 0) + number(value)
