"""The methods of choosing. Each gives one score per option, and the first highest wins."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np

from logitree_nodes.runtime.arrays import Doubles, Ints
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.scoring.forks import extensions, forks


class ScoredChoice(NamedTuple):
    text: str  # What its tokens spell, the prompt's overlap included.
    ids: Sequence[int] | Ints
    logprobs: Doubles
    total: float
    logprobs_alone: Doubles | None  # After an empty prompt, for `pmi`.
    total_alone: float
    top_ids: Ints  # [tokens, top], for `greedy` where one option starts another.
    top_logprobs: Doubles


_Method = Callable[[Sequence[ScoredChoice]], Steps[list[float]]]


def _greedy(options: Sequence[ScoredChoice]) -> Steps[list[float]]:
    """How far each option's steps fall behind the best allowed one, so the greedy path has 0."""
    scores = [0.0] * len(options)
    for fork in forks([option.ids for option in options]):
        place, going_on, ending = fork
        steps = [(float(options[own[-1]].logprobs[place]), own) for own in going_on.values()]
        if ending:
            steps.append((_ending(options[fork.witness], place, going_on), ending))
        best = max(logprob for logprob, _ in steps)
        for logprob, own in steps:
            for at in own:
                scores[at] += logprob - best
        yield
    return scores


def _ending(longer: ScoredChoice, at: int, allowed: Container[int]) -> float:
    """An option ends where a longer one goes on by the best token that continues none."""
    ranked = zip(longer.top_ids[at].tolist(), longer.top_logprobs[at].tolist(), strict=True)
    return next(
        (logprob for token, logprob in ranked if token >= 0 and token not in allowed), -np.inf
    )


def _each(score: Callable[[ScoredChoice], float]) -> _Method:
    def method(options: Sequence[ScoredChoice]) -> Steps[list[float]]:
        apart = list(options)
        for at, longer in extensions([option.ids for option in options]).items():
            apart[at] = _without(options[at], [options[x] for x in longer])
            yield
        return list(map(score, apart))

    return method


def _without(option: ScoredChoice, longer: Sequence[ScoredChoice]) -> ScoredChoice:
    """A choice is made only if none that extends it is, so that 1 does not also count 10."""

    def ending(rows: Sequence[Doubles | None]) -> float:
        own = zip(rows, longer, strict=True)
        rests = [row[len(option.ids) : len(x.ids)].sum() for row, x in own if row is not None]
        with np.errstate(all="ignore"):
            return float(np.log(np.maximum(-np.expm1(np.logaddexp.reduce(rests)), 0)))

    return option._replace(
        total=option.total + ending([x.logprobs for x in longer]),
        total_alone=option.total_alone + ending([x.logprobs_alone for x in longer]),
    )


METHODS: dict[bytes, _Method] = {
    b"sum": _each(lambda option: option.total),
    b"per_token": _each(lambda option: option.total / len(option.ids)),
    b"per_char": _each(lambda option: option.total / len(option.text)),
    b"pmi": _each(lambda option: option.total - option.total_alone),
    b"greedy": _greedy,
}


def winner(scores: Doubles) -> tuple[Ints, Doubles]:
    """For each row, the first best score, or -1 if none is above -inf, and the softmax."""
    ranks = np.where(np.isnan(scores), -np.inf, scores)
    with np.errstate(all="ignore"):
        weights = np.exp(ranks - (best := ranks.max(axis=-1, keepdims=True)))
        index = np.where(best[..., 0] > -np.inf, ranks.argmax(axis=-1), -1)
        return index, weights / weights.sum(axis=-1, keepdims=True)
