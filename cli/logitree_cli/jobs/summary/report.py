"""A run's summary, as text and as JSON."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from logitree_cli.jobs.summary.measures import SHARES, Measure, measures
from logitree_cli.jobs.summary.moved import Moved
from logitree_cli.jobs.summary.spread import PERCENTS
from logitree_cli.jobs.summary.tally import MOST_UNUSED, Figures, Tally
from logitree_cli.terminal import shown

_UNITS = {
    "perplexity": "{:.3f} per token",
    "perplexity_per_row": "{:.5g} per row",
    "bits_per_byte": "{:.4f} bits per byte",
}
_OF_TWO = {
    "same_top": "Same best token",
    "perplexity": "Perplexity of --model",
    "against_perplexity": "Perplexity of --against",
    "perplexity_ratio": "The second over the first",
}
_FEWEST_FOR_QUANTILES = 20


def as_text(tally: Tally, command: str, column: str | None) -> str:
    lines = [*_work(tally, command), *_findings(tally.whole)]
    if sum(tally.spread.counts.values()) >= _FEWEST_FOR_QUANTILES and (found := _quantiles(tally)):
        values = ", ".join(f"{percent}% {x:g}" for percent, x in found.items())
        of = "tokens' KL" if command == "divergence" else "rows' perplexity"
        lines.append(f"Quantiles of the {of}: {values}")
    if tally.most_moved:
        lines += ["The tokens that moved most, with their probabilities under each model:"]
        lines += map(_moved, tally.most_moved)
    if tally.unused:
        names = [*map(repr, sorted(tally.unused)), *["..."] * (len(tally.unused) >= MOST_UNUSED)]
        lines.append(f"Fields copied but not used: {', '.join(names)}")
    return "\n".join([*lines, *_groups(tally, column)] if column else lines)


def as_json(tally: Tally, column: str | None) -> dict[str, Any]:
    groups = {name: _figures(tally.groups[name]) for name in sorted(tally.groups)}
    grouped = {"group_by": column, "groups": groups} if column else {}
    counts = {"kept": tally.rows - tally.dropped, "rejected": tally.rejected}
    quantiles = {f"{percent / 100:g}": x for percent, x in _quantiles(tally).items()}
    spread: dict[str, Any] = {"quantiles": quantiles} if quantiles else {}
    spread |= {"most_moved": tally.most_moved} if "mean_kl" in tally.whole.sums else {}
    return _figures(tally.whole) | counts | spread | grouped | {"stats": tally.stats}


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [[shown(" ".join(cell.split()))[:60] for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])


def _quantiles(tally: Tally) -> dict[float, float]:
    percents = (*PERCENTS, 99.9) if "mean_kl" in tally.whole.sums else PERCENTS
    return {percent: float(f"{x:.4g}") for percent, x in tally.spread.quantiles(percents).items()}


def _moved(x: Moved) -> str:
    odds = f"{math.exp(x.logprob):.2g} -> {math.exp(x.against_logprob):.2g}"
    return (
        f"  KL {x.kl:.3g}, {odds}: {x.token!r} after {x.context!r} ({x.place}, token {x.position})"
    )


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
    if error := found.get("calibration_error"):
        yield f"Expected calibration error: {error.value:.4f}{_errors(error)}"
    if margin := found.get("margin"):
        yield f"Mean margin of chosen over rejected: {margin.value:.4f}{_errors(margin)}"
    if figures.ties:
        yield f"Ties, which are not wins: {figures.ties}"
    if kl := found.get("mean_kl"):
        yield f"Tokens compared: {figures.sums['mean_kl'].y:.0f}"
        yield f"Mean KL: {number(kl.value)}{_errors(kl)}"
        if figures.sums["mean_kl"].y > figures.sums["mean_kl_in_context"].y > 0:
            later = found["mean_kl_in_context"]
            yield f"Without each text's first token: {number(later.value)}{_errors(later)}"
        for name in filter(found.__contains__, _OF_TWO):
            yield f"{_OF_TWO[name]}: {number(found[name].value)}{_errors(found[name])}"
    elif own := {name: found[name] for name in _UNITS if name in found}:
        values = ", ".join(_UNITS[name].format(x.value) for name, x in own.items())
        yield f"Perplexity: {values}{_errors(*own.values())}"


def _errors(*own: Measure) -> str:
    known = [number(x.stderr) for x in own if math.isfinite(x.stderr)]
    return f", standard error{'s' * (len(known) > 1)} {' and '.join(known)}" if known else ""


def _groups(tally: Tally, column: str) -> Iterator[str]:
    sums = [figures.sums for figures in tally.groups.values()]
    pairs = ("accuracy", "accuracy_sum"), ("win_rate", "win_rate_sum")
    twice = [b for a, b in pairs if all(own.get(a) == own.get(b) for own in sums)]
    names = [
        x
        for x in measures(tally.whole)
        if x not in (*twice, "perplexity_per_row", "calibration_error")
    ]
    rows = [[column, "rows", *names]]
    for group, figures in sorted(tally.groups.items()):
        cells = map(_cell, map(measures(figures).get, names))
        rows.append([group or "(empty)", str(figures.rows), *cells])
    return aligned(rows)


def _cell(measure: Measure | None) -> str:
    if not measure:
        return "-"
    error = f" ± {number(measure.stderr)}" if math.isfinite(measure.stderr) else ""
    return number(measure.value) + error


def number(value: float) -> str:
    if 0 < abs(value) < 1e-3:
        return f"{value:.2g}"
    return f"{value:.4f}" if abs(value) < 10 else f"{value:.5g}"
