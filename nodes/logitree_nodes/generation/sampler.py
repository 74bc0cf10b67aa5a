"""From a row of logits to the next id."""

from collections.abc import Collection

import numpy as np

from logitree_nodes.generation.options import SamplingOptions
from logitree_nodes.runtime.arrays import Doubles, Floats, Ints
from logitree_nodes.scoring.summary import best_ids


class Sampler:
    """Bias, then bans, temperature, top-k and top-p. Each token takes one draw of its own."""

    def __init__(self, options: SamplingOptions, banned_ids: Collection[int]) -> None:
        self._options = options
        seed = None if options.seed == -1 else options.seed  # As llama.cpp and vLLM mean it.
        self._random = np.random.default_rng(seed and seed % (1 << 64))
        self._biased = np.array(list(options.logit_bias), np.int64)
        self._bias = np.array(list(options.logit_bias.values()), np.float64)
        self._banned = np.array(list(banned_ids), np.int64)

    def __call__(self, logits: Floats) -> int:
        scores = logits.astype(np.float64)
        scores[self._biased] += self._bias
        scores[self._banned] = scores[np.isnan(scores)] = -np.inf
        best = int(scores.argmax())
        if scores[best] == -np.inf:
            raise ArithmeticError("the model gives no allowed token a probability")
        if not self._options.temperature or scores[best] == np.inf:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((scores - scores[best]) / self._options.temperature)
        ids = self._candidates(scores, weights)
        totals = weights[ids].cumsum()
        return int(ids[totals.searchsorted(self._random.random() * totals[-1], side="right")])

    def _candidates(self, scores: Doubles, weights: Doubles) -> Ints:
        top_k, top_p = self._options.top_k, self._options.top_p
        ids = best_ids(scores, min(top_k, len(scores))) if top_k else np.arange(len(weights))
        if top_p == 1:
            return ids
        scores, weights = scores[ids], weights[ids]
        wanted, count = top_p * weights.sum(), 256  # A full sort would take longer than the rest.
        while weights[best := best_ids(scores, count)].sum() < wanted and count < len(weights):
            count *= 16
        nucleus: Ints = ids[best[: weights[best].cumsum().searchsorted(wanted) + 1]]
        return nucleus
