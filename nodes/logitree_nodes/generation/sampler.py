"""From logits to the next id.

`from_row` defines the choice. `from_summary` makes the same one from a row's best logits and its
sum of exponentials, or none: it answers only if no row with that summary could give another id.
"""

from collections.abc import Collection

import numpy as np

from logitree_nodes.generation.candidates import Bias, Candidates, read_candidates, weigh
from logitree_nodes.generation.options import SamplingOptions
from logitree_nodes.generation.penalties import Penalties
from logitree_nodes.runtime.arrays import Doubles, Floats, Ints
from logitree_nodes.scoring.rules import MAX_TOP_K, RowOptions
from logitree_nodes.scoring.summary import Summary, best_ids

_CANDIDATES = 256  # Where top-k does not say how many.
_LARGE_BIAS = 10  # An id that is raised by more is likely to overtake them all.
_MISSES, _REST = 3, 16  # After so many summaries in a row fall short, so many tokens go without.


class Sampler:
    """Bias and bans, then penalties, temperature, top-k and top-p. Each token takes one draw."""

    def __init__(
        self,
        options: SamplingOptions,
        banned_ids: Collection[int],
        vocabulary: int,
        penalties: Penalties | None = None,
    ) -> None:
        self._temperature, self._top_p = options.temperature, options.top_p
        self._top_k = min(options.top_k, vocabulary) if options.temperature else 1
        self._amounts = options.logit_bias | dict.fromkeys(banned_ids, -np.inf)
        self._penalties = penalties
        self._repeats = (penalties.seen, penalties.factor) if penalties else (None, 1.0)
        self._usual_bias = self._bias = Bias(self._amounts, *self._repeats)
        raised = self._bias.amounts.max(initial=0)
        # Each biased id may drop out of the best, and one that is raised may come from anywhere.
        top = (self._top_k or _CANDIDATES) + len(self._bias.ids)
        top = max(top, _CANDIDATES) if raised or penalties else top
        self._summarised = top <= min(MAX_TOP_K, vocabulary) and raised <= _LARGE_BIAS
        self._summarised &= self._repeats[1] >= 1
        self.question = RowOptions(1.0 if self._top_k else self._temperature, top)
        self._misses = self._rest = 0
        seed = None if options.seed == -1 else options.seed  # As llama.cpp and vLLM mean it.
        # A seed's text depends on the order in which ids share out the draw. With neither top-k nor
        # top-p that is by id. Without a seed the best go first, which more summaries can decide.
        self._by_id = seed is not None
        self._random = np.random.default_rng(seed and seed % (1 << 64))
        self._draw = self._random.random()
        self._renew_bias()

    def push(self, token: int) -> None:
        """Takes the token that was chosen."""
        if self._penalties:
            self._penalties.push(token)
            self._renew_bias()

    def _renew_bias(self) -> None:
        amounts = self._penalties.added_to(self._amounts) if self._penalties else None
        self._bias = Bias(amounts, *self._repeats) if amounts else self._usual_bias

    @property
    def wants_row(self) -> bool:
        """The summary that `question` asks for would not suffice, or is not likely to."""
        return not self._summarised or self._rest > 0

    def from_row(self, logits: Floats) -> int:
        self._rest = max(self._rest - 1, 0)
        with np.errstate(over="ignore", invalid="ignore"):
            scores = self._bias.on_row(logits)
            best = int(scores.argmax())
            if scores[best] == -np.inf:
                raise ArithmeticError("the model gives no allowed token a probability")
            if self._top_k == 1 or scores[best] == np.inf:
                return best
            token = self._among_all(scores, scores[best])
        self._draw = self._random.random()
        return token

    def from_summary(self, summary: Summary) -> tuple[int, float] | None:
        """The id and its logit. After None, `from_row` takes the same draw."""
        with np.errstate(over="ignore", invalid="ignore"):
            known = read_candidates(summary, self.question, self._bias)
            place = None if known is None else self._among_candidates(known)
        if known is None or place is None:
            self._misses += 1
            self._rest = _REST + 1 if self._misses >= _MISSES else 0  # With this token's row.
            return None
        self._misses, self._draw = 0, self._random.random()
        return int(known.ids[place]), float(known.logits[place])

    def _among_all(self, scores: Doubles, best: float) -> int:
        if self._top_k:
            ids = best_ids(scores, self._top_k)
            return int(ids[self._in_top_k(scores[ids])])
        weights = weigh(scores, best, self._temperature)
        if self._top_p == 1 and self._by_id:
            return self._drawn(totals := weights.cumsum(), totals[-1])
        ids, aim = best_ids(scores, _CANDIDATES), self._top_p * weights.sum()
        if self._top_p == 1:
            ids = np.concatenate([ids, np.delete(np.arange(len(scores)), ids)])
        while len(ids) < len(scores) and weights[ids].sum() < aim:
            ids = best_ids(scores, 16 * len(ids))  # A full sort takes longer than all the rest.
        return int(ids[self._in_nucleus(weights[ids].cumsum(), aim)])

    def _among_candidates(self, known: Candidates) -> int | None:
        if self._top_k:
            enough = len(known.ids) >= self._top_k
            return self._in_top_k(known.scores[: self._top_k]) if enough else None
        least, most = known.bounds()
        if not np.isfinite([least, most]).all():
            return None
        weights = weigh(known.scores, known.scores[0], self._temperature)
        if self._top_p < 1:
            return self._certain_in_nucleus(weights, least, most)
        if self._by_id:
            return self._certain_by_id(known.ids, weights, most)
        return self._certain(weights[:_CANDIDATES].cumsum(), least, most)

    def _certain_in_nucleus(self, weights: Doubles, least: float, most: float) -> int | None:
        """A nucleus that goes past the candidates overshoots by their last weight at most."""
        totals, low, high = weights.cumsum(), self._top_p * least, self._top_p * most
        low = _reaching(totals, low) if low <= totals[-1] else low
        high = _reaching(totals, high) if high <= totals[-1] else high + weights[-1]
        return self._certain(totals, low, high)

    def _certain_by_id(self, ids: Ints, weights: Doubles, most: float) -> int | None:
        """The weight of the other ids may lie before a candidate or after it."""
        order = ids.argsort()
        totals = weights[order].cumsum()
        aim, others = self._draw * most, most - totals[-1]
        first, last = totals.searchsorted([aim - others, aim], side="right")
        return int(order[last]) if aim >= others and first == last < len(order) else None

    def _certain(self, totals: Doubles, least: float, most: float) -> int | None:
        """The place that is drawn, if it is the same for any mass within these bounds."""
        place = self._drawn(totals, least)
        return place if place == self._drawn(totals, most) < len(totals) else None

    def _in_top_k(self, scores: Doubles) -> int:
        if len(scores) == 1:
            return 0
        weights = weigh(scores, scores[0], self._temperature)
        return self._in_nucleus(weights.cumsum(), self._top_p * weights.sum())

    def _in_nucleus(self, totals: Doubles, aim: float) -> int:
        return self._drawn(totals, totals[-1] if self._top_p == 1 else _reaching(totals, aim))

    def _drawn(self, totals: Doubles, mass: float) -> int:
        return int(totals.searchsorted(self._draw * mass, side="right"))


def _reaching(totals: Doubles, aim: float) -> float:
    """The first of these running totals that reaches the aim, or the last."""
    return float(totals[min(int(totals.searchsorted(aim)), len(totals) - 1)])
