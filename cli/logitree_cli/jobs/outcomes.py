"""What a row's results come to: its answer, and whether that is right."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from logitree import Choice, Score
from logitree.core.routes.choose import expected
from logitree_cli.jobs.requests.items import Item
from logitree_cli.jobs.requests.labels import Labels
from logitree_cli.jobs.requests.questions import Question
from logitree_nodes.choice.ranking import winner

_Doubles = NDArray[np.float64]


class Outcome(NamedTuple):
    result: Any
    correct: bool | None = None
    by_method: dict[str, bool] = {}  # Whether other ways of scoring would be right.  # noqa: RUF012
    margin: float | None = None  # Of chosen over rejected.
    sums: Sequence[float] = ()  # Of chosen and rejected, for a trainer.

    @property
    def perplexity(self) -> float:
        """Of the scored tokens. NaN if there are none."""
        if not isinstance(result := self.result, Score):
            return getattr(result, "perplexity", math.nan)
        if result.sum is None:
            return math.nan
        loss = -result.sum / len(result.continuation_ids)
        return math.inf if loss > 700 else math.exp(loss)


def judge(item: Item, results: Sequence[Any]) -> Outcome:
    """`results` are those of the item's requests."""
    question, gold = item.question, 0 if item.question.is_preference else item.gold
    if not (labels := question.labels):
        text = getattr(results[0], "text", "").strip()
        return Outcome(results[0], None if gold is None else text == gold)
    own, blanks = results[: len(question.requests)], results[len(question.requests) :]
    result = own[0] if question.first_message is None else _unscored(own)
    if any(x.over_ctx for x in results):
        absent = dict.fromkeys(["index", "choice", "scores", "probabilities", "expected"])
        return Outcome(replace(result, over_ctx=True, **absent), None if gold is None else False)
    by_method = {name: _pooled(labels, name, x) for name, x in _scores(question, own).items()}
    sums = by_method["sum"].tolist() if question.to_train_on else ()
    scores = by_method["sum"] - _prior(labels, blanks) if blanks else by_method.pop(question.method)
    index = _best(question, listed := scores.tolist())
    if listed != result.scores:
        result = replace(result, scores=listed, probabilities=winner(scores)[1].tolist())
    choice = None if index is None else labels.names[index]
    mean = None if index is None else expected(labels.names, result.probabilities or ())
    result = replace(result, index=index, choice=choice, expected=mean)
    if gold is None:
        return Outcome(result)
    others = {name: _best(question, x.tolist()) == gold for name, x in by_method.items()}
    margin = float(scores[0]) - float(scores[1]) if question.is_preference else None
    return Outcome(result, index == gold, others, margin, sums)


def _scores(question: Question, results: Sequence[Any]) -> dict[str, _Doubles]:
    """Of each spelling, by the row's method, and by `sum` and `per_char` where they follow."""
    assert question.labels
    characters = np.array([len(text) for text in question.labels.spellings])
    if (first := question.first_message) is not None:
        turns = [[turn for turn in x.turns if turn.message >= first] for x in results]
        totals = np.array([sum(turn.sum for turn in own) for own in turns])
        tokens = [sum(turn.token_count for turn in own) for own in turns]
        per = {"sum": 1, "per_char": np.maximum(characters, 1), "per_token": tokens}
        return {name: totals / per[name] for name in ("sum", "per_char", question.method)}
    scores, characters = np.array(results[0].scores), characters + len(results[0].prompt_overlap)
    if question.method == "sum":
        return {"sum": scores, "per_char": scores / characters}
    if question.method == "per_char":
        return {"sum": scores * characters, "per_char": scores}
    return {question.method: scores}


def _pooled(labels: Labels, method: str, scores: _Doubles) -> _Doubles:
    """Probabilities add up. Under another method, a label has the score of its best spelling."""
    if len(labels.names) == len(scores):
        return scores
    pooled = np.full(len(labels.names), -np.inf)
    (np.logaddexp if method == "sum" else np.fmax).at(pooled, np.array(labels.owners), scores)
    return pooled


def _prior(labels: Labels, blanks: Sequence[Choice]) -> _Doubles:
    """The log of each label's mean probability after the blank inputs."""
    pooled = [_pooled(labels, "sum", np.array(blank.scores)) for blank in blanks]
    return np.asarray(np.logaddexp.reduce(pooled) - np.log(len(blanks)))


def _best(question: Question, scores: list[float]) -> int | None:
    """The first highest above -inf. Chosen stands first, and must not win a tie for that."""
    best = max((x for x in scores if x > -math.inf), default=None)
    is_tie = question.is_preference and scores[0] == scores[1]
    return None if best is None or is_tie else scores.index(best)


def _unscored(sides: Sequence[Score]) -> Choice:
    isolated = any(side.isolated for side in sides)
    return Choice(i=0, key=sides[0].key, over_ctx=False, prompt_overlap="", isolated=isolated)
