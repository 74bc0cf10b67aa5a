"""The scorer node: applies the rules to row summaries, or to raw logits."""

import numpy as np

from logitree_nodes.runtime.arrays import Floats
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Node, Request, Setup, Tensors
from logitree_nodes.scoring import rules
from logitree_nodes.scoring.summary import SUMMARY_NAMES, Summary, summarise
from logitree_nodes.tensors.pairs import PaddedPairs, Pair
from logitree_nodes.tensors.rows import naming_request, to_column


class Scorer(Node):
    quick = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._card = Card.read(setup.path("model_dir"))

    def infer(self, request: Request) -> Tensors:
        inputs = request.inputs
        logits = inputs.get("logits")
        vocabulary = self._card.vocabulary if logits is None else logits.shape[2]
        padded = PaddedPairs(inputs)
        pairs, shape = padded.checked(self._card, vocabulary), padded.shape
        if logits is None:
            summary = _read_summary(inputs, shape, max(pair.top for pair in pairs))
        elif any(name in inputs for name in SUMMARY_NAMES):
            raise InputError("send logits or a row summary, not both")
        else:
            summary = _reduce(logits, pairs, shape)
        return self._score(pairs, summary)

    def _score(self, pairs: list[Pair], summaries: Summary) -> Tensors:
        shape = summaries.row_max.shape
        top_shape = (*shape, max(pair.options.top_k for pair in pairs))
        logprobs, top_logprobs = np.full(shape, np.nan), np.full(top_shape, np.nan)
        argmax, top_ids = np.full(shape, -1, np.int64), np.full(top_shape, -1, np.int64)
        sums = np.full((len(pairs), 1), np.nan)
        for row, pair in enumerate(pairs):
            if not pair.scored:
                continue
            length, top_k = len(pair.continuation), pair.options.top_k
            summary = summaries[row, :length]
            # The target first, then the top few: [length, 1 + top_k].
            logits = np.hstack([summary.target_logits[:, None], summary.top_logits[:, :top_k]])
            scores = rules.logprobs(
                logits.astype(np.float64),
                summary.row_max[:, None].astype(np.float64),
                summary.row_exp_sum[:, None],
                pair.options,
            )
            logprobs[row, :length], top_logprobs[row, :length, :top_k] = scores[:, 0], scores[:, 1:]
            top_ids[row, :length, :top_k] = summary.top_ids[:, :top_k]
            argmax[row, :length] = rules.argmax(summary, self._card.banned_ids)
            sums[row] = rules.total(scores[:, 0])
        return {
            "logprobs": logprobs,
            "argmax": argmax,
            "sum": sums,
            "over_ctx": to_column([pair.over_ctx for pair in pairs], bool),
            "top_ids": top_ids,
            "top_logprobs": top_logprobs,
            "predicted_ids": np.concatenate([argmax[:, :, None], top_ids], axis=2),
        }


def _read_summary(inputs: Tensors, shape: tuple[int, ...], top: int) -> Summary:
    for name in SUMMARY_NAMES:
        if name not in inputs:
            raise InputError(f"send logits, or a whole row summary: {name} is missing")
        if inputs[name].shape[:2] != shape:
            raise InputError(f"{name} must have one entry per continuation id, {list(shape)}")
    summary = Summary(*(inputs[name] for name in SUMMARY_NAMES))
    if summary.top_ids.shape != summary.top_logits.shape or summary.top_ids.shape[2] < top:
        raise InputError(f"top_ids and top_logits must have the same width, at least {top}")
    return summary


def _reduce(logits: Floats, pairs: list[Pair], shape: tuple[int, ...]) -> Summary:
    summaries = Summary.blank(shape, max(pair.top for pair in pairs))
    for row, pair in enumerate(pairs):
        if not pair.scored:
            continue
        length = len(pair.continuation)
        positions = len(pair.prompt) - 1 + np.arange(length)
        with naming_request(row):
            if positions[-1] >= logits.shape[1]:
                raise InputError(f"logits has {logits.shape[1]} rows, not {positions[-1] + 1}")
        entries = pair.options.entries(positions, pair.continuation, pair.top)
        summary = summarise(logits[row], *entries)
        summaries[row].put(slice(length), summary, pair.top)
    return summaries
