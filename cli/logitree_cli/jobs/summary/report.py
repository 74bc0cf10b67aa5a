"""A run's summary, as text and as JSON."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from logitree_cli.jobs.summary.measures import SHARES, Measure, measures
from logitree_cli.jobs.summary.tally import MOST_UNUSED, Figures, Tally
from logitree_cli.terminal import shown

_UNITS = {
    "perplexity": "{:.3f} per token",
    "perplexity_per_row": "{:.5g} per row",
    "bits_per_byte": "{:.4f} bits per byte",
}
_FEWEST_FOR_QUANTILES = 20


def as_text(tally: Tally, command: str, column: str | None) -> str:
    lines = [*_work(tally, command), *_findings(tally.whole)]
    if tally.rows >= _FEWEST_FOR_QUANTILES and (quantiles := tally.spread.quantiles()):
        values = (f"{percent}% {_rounded(x):g}" for percent, x in quantiles.items())
        lines.append(f"Quantiles of the rows' perplexity: {', '.join(values)}")
    if tally.unused:
        names = [*map(repr, sorted(tally.unused)), *["..."] * (len(tally.unused) >= MOST_UNUSED)]
        lines.append(f"Fields copied but not used: {', '.join(names)}")
    return "\n".join([*lines, *_groups(tally, column)] if column else lines)


def as_json(tally: Tally, column: str | None) -> dict[str, Any]:
    groups = {name: _figures(tally.groups[name]) for name in sorted(tally.groups)}
    grouped = {"group_by": column, "groups": groups} if column else {}
    counts = {"kept": tally.rows - tally.dropped, "rejected": tally.rejected}
    quantiles = {
        f"{percent / 100:g}": _rounded(x) for percent, x in tally.spread.quantiles().items()
    }
    spread = {"quantiles": quantiles} if quantiles else {}
    return _figures(tally.whole) | counts | spread | grouped | {"stats": tally.stats}


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [[shown(" ".join(cell.split()))[:60] for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])


def _rounded(quantile: float) -> float:
    return float(f"{quantile:.4g}")


def _figures(figures: Figures) -> dict[str, Any]:
    own = {name: measure._asdict() for name, measure in measures(figures).items()}
    ties = {"ties": figures.ties} if "win_rate" in own else {}
    return {"rows": figures.rows, "over_ctx": figures.over_ctx, **ties, "measures": own}


def _work(tally: Tally, command: str) -> Iterator[str]:
    stats, over_ctx = tally.stats, tally.whole.over_ctx
    verb = "generated" if command == "generate" else "scored"
    yield f"Rows {verb}: {tally.rows - over_ctx}, in {stats.seconds:.1f} s"
    if stats.model_fingerprint:
        yield f"Model fingerprint: {stats.model_fingerprint}"
    if over_ctx:
        yield f"Rows too long for the model, marked over_ctx: {over_ctx}"
    if requested := stats.tokens_requested:
        yield (
            f"Tokens computed: {stats.tokens_computed} of {requested} requested, which saved "
            f"{1 - stats.tokens_computed / requested:.0%} of the work"
        )
        count, kind = (tally.generated, verb) if command == "generate" else (requested, "requested")
        yield f"Tokens {kind} a second: {count / stats.seconds:.0f}"


def _findings(figures: Figures) -> Iterator[str]:
    found = measures(figures)
    for name in filter(found.__contains__, SHARES):
        count = f"{figures.sums[name].x:.0f} of {found[name].rows}"
        yield f"{SHARES[name]}: {found[name].value:.4f} ({count}){_errors(found[name])}"
    if margin := found.get("margin"):
        yield f"Mean margin of chosen over rejected: {margin.value:.4f}{_errors(margin)}"
    if figures.ties:
        yield f"Ties, which are not wins: {figures.ties}"
    if own := {name: found[name] for name in _UNITS if name in found}:
        values = ", ".join(_UNITS[name].format(x.value) for name, x in own.items())
        yield f"Perplexity: {values}{_errors(*own.values())}"


def _errors(*own: Measure) -> str:
    known = [_number(x.stderr) for x in own if math.isfinite(x.stderr)]
    return f", standard error{'s' * (len(known) > 1)} {' and '.join(known)}" if known else ""


def _groups(tally: Tally, column: str) -> Iterator[str]:
    sums = [figures.sums for figures in tally.groups.values()]
    pairs = ("accuracy", "accuracy_sum"), ("win_rate", "win_rate_sum")
    twice = [b for a, b in pairs if all(own.get(a) == own.get(b) for own in sums)]
    names = [x for x in measures(tally.whole) if x not in (*twice, "perplexity_per_row")]
    rows = [[column, "rows", *names]]
    for group, figures in sorted(tally.groups.items()):
        cells = map(_cell, map(measures(figures).get, names))
        rows.append([group or "(empty)", str(figures.rows), *cells])
    return aligned(rows)


def _cell(measure: Measure | None) -> str:
    if not measure:
        return "-"
    error = f" ± {_number(measure.stderr)}" if math.isfinite(measure.stderr) else ""
    return _number(measure.value) + error


def _number(value: float) -> str:
    return f"{value:.4f}" if abs(value) < 10 else f"{value:.5g}"
