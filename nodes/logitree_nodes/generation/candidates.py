"""What a row's summary makes certain about that row once it is biased."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from logitree_nodes.runtime.arrays import Bools, Doubles, Floats, Ints
from logitree_nodes.scoring.rules import RowOptions
from logitree_nodes.scoring.summary import Summary

_SUM_ERROR = 1e-5  # Relative. A GPU may sum the exponentials in float32.


class Bias:
    """Amounts are added to logits. Those of `seen` ids are then divided by the repetition penalty,
    or multiplied if they are negative."""

    def __init__(
        self, amounts: Mapping[int, float], seen: Bools | None = None, penalty: float = 1.0
    ) -> None:
        self._seen, self._penalty = seen, penalty
        self.ids = np.array(sorted(amounts), np.int64)
        self.amounts = np.array([amounts[token] for token in self.ids.tolist()], np.float64)

    def on_row(self, logits: Floats) -> Doubles:
        scores = logits.astype(np.float64)
        scores[self.ids] += self.amounts
        scores[np.isnan(scores)] = -np.inf
        return self._penalised(scores, slice(None))

    def on_some(self, ids: Ints, logits: Doubles) -> tuple[Doubles, Doubles]:
        """The scores of these ids, and the amounts of the biased ids that are not among them.

        A penalty of 1 or more lowers a logit by an unknown amount, so there it counts as a ban.
        """
        scores, others = logits, self.amounts
        if len(self.ids):
            at = self.ids.searchsorted(ids).clip(max=len(self.ids) - 1)
            biased = self.ids[at] == ids
            scores = logits + np.where(biased, self.amounts[at], 0)
            others = np.delete(self.amounts, at[biased])
        if self._seen is not None:
            count = np.count_nonzero(self._seen) - np.count_nonzero(self._seen[ids])
            others = np.concatenate([others, np.full(count, -np.inf)])
        return self._penalised(scores, ids), others

    def _penalised(self, scores: Doubles, ids: Ints | slice) -> Doubles:
        if self._seen is None:
            return scores
        at, scores = np.flatnonzero(self._seen[ids]), scores.copy()
        scores[at] = np.where(
            scores[at] < 0, scores[at] * self._penalty, scores[at] / self._penalty
        )
        return scores


class Candidates(NamedTuple):
    """The start of a full sort of the row's scores: best first, and of equals the lowest id."""

    ids: Ints
    logits: Doubles
    scores: Doubles
    bounds: Callable[[], tuple[float, float]]
    """On the sum of the whole row's weights, at the question's temperature."""


def weigh(scores: Doubles, best: float, temperature: float) -> Doubles:
    return np.exp((scores - best) / temperature)


def read_candidates(summary: Summary, question: RowOptions, bias: Bias) -> Candidates | None:
    """None if not even the best id is certain."""
    if not np.isfinite(summary.row_max[0] + summary.row_exp_sum[0]):
        return None
    ids = summary.top_ids[0, : question.top_k]
    logits = summary.top_logits[0, : question.top_k].astype(np.float64)
    scores, unseen = bias.on_some(ids, logits)
    # An id outside the summary has at most the last logit, and then loses the tie to that id.
    last, raised = logits[-1], unseen.max(initial=0)
    certain = scores > last + raised
    if not raised:
        certain |= (scores == last) & (ids <= ids[-1]) & (last > -np.inf)
    order = np.lexsort((ids, -scores))[: certain.sum()]
    if not len(order):
        return None

    def bounds() -> tuple[float, float]:
        best, temperature = scores[order[0]], question.temperature
        before = weigh(logits, best, temperature)
        unbiased = summary.row_exp_sum[0] * before[0]
        total = unbiased + (weigh(scores, best, temperature) - before).sum()
        changes = weigh(last + unseen, best, temperature) - before[-1]  # The largest that can be.
        error = _SUM_ERROR * max(unbiased, total)
        return total + changes[changes < 0].sum() - error, total + changes[
            changes > 0
        ].sum() + error

    return Candidates(ids[order], logits[order], scores[order], bounds)
