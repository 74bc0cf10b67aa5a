"""The prompt and continuation pairs of a call: padded between the nodes, and rows within one."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Tensors
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.scoring import rules
from logitree_nodes.tensors import rows

_SIDES = "prompt", "continuation"


class Pair(NamedTuple):
    prompt: Ints
    continuation: Ints
    options: rules.RowOptions
    top: int  # How many top ids its summary needs: `top_k`, and one more than can be banned.
    over_ctx: bool
    scored: bool


class PaddedPairs:
    """`prompt_ids` and `continuation_ids`, with their lengths. A row is a view of each."""

    def __init__(self, inputs: Tensors) -> None:
        rows.require(inputs, "prompt_ids", "continuation_ids")
        self._inputs, self.shape = inputs, inputs["continuation_ids"].shape

    @staticmethod
    def write(pairs: Iterable[tuple[Sequence[int] | Ints, Sequence[int] | Ints]]) -> Tensors:
        prompts, continuations = zip(*pairs, strict=True)
        return rows.pad_side("prompt", prompts) | rows.pad_side("continuation", continuations)

    def __getitem__(self, row: int) -> tuple[Ints, Ints]:
        inputs = self._inputs
        return rows.unpad(inputs, "prompt", row), rows.unpad(inputs, "continuation", row)

    def checked(self, card: Card, vocabulary: int) -> Steps[list[Pair]]:
        """Raises for the first bad row, so that nothing runs unless all can."""
        pairs: list[Pair] = []
        width = self._inputs["prompt_ids"].shape[1] + self.shape[1]
        for block in rows.blocks(self.shape[0], width):
            own = PaddedPairs({name: array[block] for name, array in self._inputs.items()})
            pairs += own._checked(block.start, card, vocabulary)
            yield
        rows.check_cells(*self.shape, max(pair.top for pair in pairs))
        return pairs

    def _checked(self, first_row: int, card: Card, vocabulary: int) -> list[Pair]:
        """Only if the rows may break a rule is each looked at alone, to name the first."""
        values = list(rows.columns(self._inputs, self.shape[0], **rules.RowOptions._field_defaults))
        options = {own: rules.RowOptions(*own) for own in values}
        prompts, continuations = (self._plain(side, vocabulary) for side in _SIDES)
        if card.state_tokens or not (prompts and continuations and _are_valid(options.values())):
            prompts, continuations = [], []
            for row, own in enumerate(values):
                with rows.naming_request(first_row + row):
                    prompt, continuation = self[row]
                    rules.check(prompt, continuation, vocabulary, card.state_tokens)
                    options[own].check()
                prompts.append(prompt)
                continuations.append(continuation)
        return [
            _pair(card, prompt, continuation, options[own])
            for prompt, continuation, own in zip(prompts, continuations, values, strict=True)
        ]

    def _plain(self, side: str, vocabulary: int) -> list[Ints]:
        """A side's rows, or none unless each has some ids, all of them in the vocabulary."""
        ids, lengths = self._inputs[f"{side}_ids"], self._inputs.get(f"{side}_lengths")
        if lengths is None:
            lengths = np.full((len(ids), 1), ids.shape[1])
        ends = lengths[:, 0].tolist()
        if min(ends) < 1 or (longest := max(ends)) > ids.shape[1]:
            return []
        ids = ids[:, :longest]
        if (((ids < 0) | (ids >= vocabulary)) & (np.arange(longest) < lengths)).any():
            return []
        return [ids[row, :end] for row, end in enumerate(ends)]


def _are_valid(options: Iterable[rules.RowOptions]) -> bool:
    try:
        for own in options:
            own.check()
    except InputError:
        return False
    return True


def _pair(card: Card, prompt: Ints, continuation: Ints, options: rules.RowOptions) -> Pair:
    if over_ctx := not rules.fits(prompt, continuation, card.context):
        options = options._replace(top_k=0)  # Or a row that is not scored would widen all.
    top = max(options.top_k, len(card.banned_ids) + 1)
    return Pair(prompt, continuation, options, top, over_ctx, not (over_ctx or options.dry_run))
