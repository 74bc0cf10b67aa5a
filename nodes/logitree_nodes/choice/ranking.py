"""The methods of choosing. Each gives one score per option, and the first highest wins."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from logitree_nodes.runtime.arrays import Doubles, Ints


@dataclass(frozen=True)
class ScoredChoice:
    text: str  # What its tokens spell, the prompt's overlap included.
    ids: tuple[int, ...]
    logprobs: Doubles
    total: float
    total_alone: float  # After an empty prompt, for `pmi`.
    top_ids: Ints  # [tokens, top], for `greedy` where one option starts another.
    top_logprobs: Doubles


def _greedy(options: Sequence[ScoredChoice]) -> list[float]:
    """How far each option's steps fall behind the best allowed one, so the greedy path has 0."""
    steps = defaultdict[tuple[int, ...], dict[int | None, float]](dict)  # By the ids before.
    through = {}
    for option in options:
        for at, token in enumerate(option.ids):
            steps[option.ids[:at]][token] = float(option.logprobs[at])
            through[option.ids[:at]] = option
    for ids in {option.ids for option in options}:
        steps[ids][None] = _ending(through[ids], len(ids), steps[ids]) if ids in through else 0.0
    best = {before: max(allowed.values()) for before, allowed in steps.items()}
    return [
        sum(
            steps[option.ids[:at]][token] - best[option.ids[:at]]
            for at, token in enumerate([*option.ids, None])
        )
        for option in options
    ]


def _ending(longer: ScoredChoice, at: int, allowed: dict[int | None, float]) -> float:
    """An option ends where a longer one goes on by the best token that continues none."""
    ranked = zip(longer.top_ids[at].tolist(), longer.top_logprobs[at].tolist(), strict=True)
    return next(
        (logprob for token, logprob in ranked if token >= 0 and token not in allowed), -np.inf
    )


METHODS: dict[bytes, Callable[[Sequence[ScoredChoice]], list[float]]] = {
    b"sum": lambda options: [option.total for option in options],
    b"per_token": lambda options: [option.total / len(option.ids) for option in options],
    b"per_char": lambda options: [option.total / len(option.text) for option in options],
    b"pmi": lambda options: [option.total - option.total_alone for option in options],
    b"greedy": _greedy,
}


def winner(scores: Doubles) -> tuple[int, Doubles]:
    """The first best score, or -1 if none is above -inf, and the softmax of them all."""
    ranks = np.where(np.isnan(scores), -np.inf, scores)
    with np.errstate(all="ignore"):
        weights = np.exp(ranks - ranks.max())
        return int(ranks.argmax()) if ranks.max() > -np.inf else -1, weights / weights.sum()
