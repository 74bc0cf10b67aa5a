"""The chooser node: from one scored row per choice back to one result per prompt."""

import numpy as np

from logitree_nodes.choice.ranking import METHODS, ScoredChoice, winner
from logitree_nodes.runtime.arrays import Bools, Ints
from logitree_nodes.runtime.node import InputError, Request, Tensors
from logitree_nodes.runtime.turns import Steps, TakingTurns, full
from logitree_nodes.tensors.rows import as_ids, column, decode_text, to_column

_PER_REQUEST = "choices", "method", "overlap"


class Chooser(TakingTurns):
    def work(self, request: Request) -> Steps[Tensors]:
        inputs, choices = request.inputs, request.inputs["choices"]
        methods = column(inputs, "method", b"sum", len(choices))
        rows = yield from _rows_by_place(inputs, methods)
        scores, probabilities = yield from full((2, *choices.shape), np.nan, np.float64)
        index = np.full((len(choices), 1), -1, np.int64)
        over_ctx = _per_request(inputs, "row_over_ctx") > 0
        counts = np.where(over_ctx[:, 0], 0, (rows[:, :, 0] >= 0).sum(axis=1))
        is_plain = yield from _by_plain_sums(inputs, rows[:, :, 0], counts, methods)
        own = rows[is_plain, :, 0]
        scores[is_plain] = np.where(own < 0, np.nan, inputs["sum"][own, 0])
        for at in np.flatnonzero(counts * ~is_plain).tolist():
            options = []
            for choice, own in zip(choices[at, : counts[at]], rows[at], strict=False):
                options.append(_option(inputs, inputs["overlap"][at, 0] + choice, *own))
                yield
            scores[at, : counts[at]] = yield from METHODS[methods[at]](options)
        for count in set(counts.tolist()) - {0}:
            alike = counts == count
            index[alike, 0], probabilities[alike, :count] = winner(scores[alike, :count])
            yield
        chosen = [
            own[n] if n >= 0 else b"" for own, [n] in zip(choices, index.tolist(), strict=True)
        ]
        return {
            "index": index,
            "choice": to_column(chosen, object),
            "scores": scores,
            "probabilities": probabilities,
            "over_ctx": over_ctx,
            "prompt_overlap": inputs["overlap"],
            "tokens_requested": _per_request(inputs, "row_tokens_requested"),
            "tokens_computed": _per_request(inputs, "row_tokens_computed"),
            "forward_passes": inputs["row_forward_passes"][:1].repeat(len(choices), axis=0),
            "seconds": inputs["row_seconds"][:1].repeat(len(choices), axis=0),
        }


def _rows_by_place(inputs: Tensors, methods: list[bytes]) -> Steps[Ints]:
    """[B, N, 2]: the row of each choice after its prompt, and alone, or -1."""
    places, shape = inputs["places"], (*inputs["choices"].shape, 2)
    counts = {len(array) for name, array in inputs.items() if name not in _PER_REQUEST}
    fits = len(places) and len(counts) == 1 and ((places >= 0) & (places < shape)).all()
    alike = len(methods) == len(inputs["overlap"]) == shape[0]
    if not (fits and alike and METHODS.keys() >= set(methods)):
        raise InputError("the inputs are not those of one call to choice_tokenizer and scorer")
    rows = yield from full(shape, -1, np.int64)
    rows[tuple(places.T)] = np.arange(len(places))
    return rows


def _by_plain_sums(inputs: Tensors, rows: Ints, counts: Ints, methods: list[bytes]) -> Steps[Bools]:
    """The requests whose scores are their rows' sums, since no choice starts another."""
    ids, lengths = as_ids(inputs["continuation_ids"]), inputs["continuation_lengths"][:, 0].tolist()
    found = np.zeros(len(rows), bool)
    for at, (count, method) in enumerate(zip(counts.tolist(), methods, strict=True)):
        if count and method == b"sum":
            keys = sorted([ids[x, : lengths[x]].tobytes() for x in rows[at, :count].tolist()])
            found[at] = not any(map(bytes.startswith, keys[1:], keys))
        yield
    return found


def _per_request(inputs: Tensors, name: str) -> Ints:
    totals = np.zeros((len(inputs["choices"]), 1), np.int64)
    np.add.at(totals, inputs["places"][:, 0], inputs[name])
    return totals


def _option(inputs: Tensors, text: bytes, row: int, row_alone: int) -> ScoredChoice:
    length = inputs["continuation_lengths"][row, 0]
    return ScoredChoice(
        text=decode_text(text, "a choice"),
        ids=inputs["continuation_ids"][row, :length],
        logprobs=inputs["logprobs"][row],
        total=float(inputs["sum"][row, 0]),
        logprobs_alone=inputs["logprobs"][row_alone] if row_alone >= 0 else None,
        total_alone=float(inputs["sum"][row_alone, 0]) if row_alone >= 0 else np.nan,
        top_ids=inputs["top_ids"][row],
        top_logprobs=inputs["top_logprobs"][row],
    )
