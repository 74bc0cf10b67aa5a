"""The figures that a summary gives, by the names that its JSON has for them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from logitree_cli.jobs.summary.sums import Estimate, Sums
from logitree_cli.jobs.summary.tally import BINS, Figures

SHARES = {
    "accuracy": "Accuracy",
    "accuracy_sum": "Accuracy by sum",
    "accuracy_per_char": "Accuracy by per_char",
    "win_rate": "Win rate",
    "win_rate_sum": "Win rate by sum",
    "win_rate_per_char": "Win rate by per_char",
    "greedy_accuracy": "Greedy accuracy",
}
_PERPLEXITIES = {
    "perplexity": "per_token",
    "against_perplexity": "against_per_token",
    "perplexity_ratio": "lost_per_token",
}


class Measure(NamedTuple):
    value: float
    stderr: float
    rows: int


def measures(figures: Figures) -> dict[str, Measure]:
    return {name: Measure(*x, sums.rows) for name, x, sums in _estimates(figures.sums)}


def _estimates(sums: dict[str, Sums]) -> Iterator[tuple[str, Estimate, Sums]]:
    for name in (*SHARES, "margin", "sum", "mean_kl", "mean_kl_in_context", "same_top"):
        if own := sums.get(name):
            yield name, own.estimate(), own
    # Each bin's rows count towards the side on which that bin errs.
    bins = [replace(own, x=abs(own.x), xy=abs(own.xy)) for own in map(sums.get, BINS) if own]
    binned = sum(bins, Sums())
    if "accuracy" in sums and binned.rows == sums["accuracy"].rows:  # An older record has no bins.
        yield "calibration_error", binned.estimate(), binned
    for name, source in _PERPLEXITIES.items():
        if (own := sums.get(source)) and own.y:
            yield name, _perplexity(own.estimate()), own
    if "greedy_accuracy" in sums and (own := sums.get("sum")):  # It means nothing for whole chats.
        yield "perplexity_per_row", _perplexity(own.estimate()), own
    if (own := sums.get("per_byte")) and own.y:
        value, stderr = own.estimate()
        yield "bits_per_byte", Estimate(-value / math.log(2), stderr / math.log(2)), own


def _perplexity(logprob: Estimate) -> Estimate:
    value = math.inf if logprob.value < -700 else math.exp(-logprob.value)
    return Estimate(value, value * logprob.stderr)
