"""The prompt and continuation pairs of a call: padded between the nodes, and rows within one."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import Tensors
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.scoring import rules
from logitree_nodes.tensors import rows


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
        pairs, defaults = [], rules.RowOptions._field_defaults
        for row, values in enumerate(rows.columns(self._inputs, self.shape[0], **defaults)):
            with rows.naming_request(row):
                prompt, continuation = self[row]
                rules.check(prompt, continuation, vocabulary, card.state_tokens)
                (options := rules.RowOptions(*values)).check()
            if over_ctx := not rules.fits(prompt, continuation, card.context):
                options = options._replace(top_k=0)  # Or a row that is not scored would widen all.
            top = max(options.top_k, len(card.banned_ids) + 1)
            scored = not (over_ctx or options.dry_run)
            pairs.append(Pair(prompt, continuation, options, top, over_ctx, scored))
            yield
        rows.check_cells(*self.shape, max(pair.top for pair in pairs))
        return pairs
