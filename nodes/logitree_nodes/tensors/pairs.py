"""The prompt and continuation pairs of a call: padded between the nodes, and rows within one."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.node import InputError, Tensors
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.scoring import rules
from logitree_nodes.scoring.rules import RowOptions
from logitree_nodes.tensors import rows
from logitree_nodes.tensors.masks import Masks
from logitree_nodes.tensors.padding import without_padding

_SIDES = "prompt", "continuation"
_USUAL: tuple[Any, ...] = RowOptions()


class Terms(NamedTuple):
    """How a row is scored. Rows that are alike share one."""

    options: rules.RowOptions
    top: int  # How many top ids its summary needs: `top_k`, and one more than can be banned.
    over_ctx: bool
    scored: bool


class PaddedPairs:
    """`prompt_ids` and `continuation_ids`, with their lengths. A row is a view of each."""

    def __init__(self, inputs: Tensors) -> None:
        rows.require(inputs, "prompt_ids", "continuation_ids")
        self._inputs, self.shape = inputs, inputs["continuation_ids"].shape
        self.masks, self.is_empty = Masks(inputs), np.zeros(self.shape[0], bool)

    @staticmethod
    def to_score(inputs: Tensors) -> "PaddedPairs":
        rows.require(inputs, "prompt_ids", "continuation_ids")
        inputs, is_empty = without_padding(inputs)
        (pairs := PaddedPairs(inputs)).is_empty = is_empty
        return pairs

    @staticmethod
    def write(pairs: Iterable[tuple[Sequence[int] | Ints, Sequence[int] | Ints]]) -> Tensors:
        prompts, continuations = zip(*pairs, strict=True)
        return rows.pad_side("prompt", prompts) | rows.pad_side("continuation", continuations)

    def __getitem__(self, row: int) -> tuple[Ints, Ints]:
        inputs = self._inputs
        return rows.unpad(inputs, "prompt", row), rows.unpad(inputs, "continuation", row)

    def __iter__(self) -> Iterator[tuple[Ints, Ints]]:
        """For pairs that have been checked."""
        return zip(*map(self._rows, _SIDES), strict=True)

    def lengths(self, side: str) -> Ints:
        if (lengths := self._inputs.get(f"{side}_lengths")) is None:
            return np.full(self.shape[0], self._inputs[f"{side}_ids"].shape[1])
        return lengths[:, 0]

    def scored_shape(self) -> Steps[tuple[int, ...]]:
        """Of the results, which leave out the ids that are only read."""
        if not self.masks:
            return tuple(self.shape)
        widest = 0
        for row in range(self.shape[0]):
            with rows.naming_request(row):
                mask = self.masks.of(row, len(self[row][1]))
            widest = max(widest, int(np.count_nonzero(mask)))
            yield
        return self.shape[0], widest

    def packed(self, side: str, lengths: Ints) -> Iterator[bytes]:
        """So many ids of each row, as bytes. Neighbours that are equal share one object."""
        ids, before = rows.as_ids(self._inputs[f"{side}_ids"][:, : lengths.max()]), b""
        for block in rows.blocks(len(ids), ids.shape[1]):
            data, stride = ids[block].tobytes(), ids.shape[1] * ids.itemsize
            for row, size in enumerate((lengths[block] * ids.itemsize).tolist()):
                if size != len(before) or not data.startswith(before, row * stride):
                    before = data[row * stride : row * stride + size]
                yield before

    def checked(self, card: Card, vocabulary: int) -> Steps[list[Terms]]:
        """Raises for the first bad row, so that nothing runs unless all can."""
        terms: list[Terms] = []
        width = self._inputs["prompt_ids"].shape[1] + self.shape[1]
        for block in (blocks := rows.blocks(self.shape[0], width)):
            own = self
            if len(blocks) > 1:
                own = PaddedPairs({name: array[block] for name, array in self._inputs.items()})
            terms += own._checked(block.start, card, vocabulary)
            yield
        rows.check_cells("top_ids", *self.shape, max([own.top for own in terms]))
        return terms

    def _checked(self, first_row: int, card: Card, vocabulary: int) -> list[Terms]:
        """Only if the rows may break a rule is each looked at alone, to name the first."""
        count, defaults = self.shape[0], RowOptions._field_defaults
        if self._inputs.keys().isdisjoint(defaults):
            options, kinds = [_USUAL] * count, {_USUAL}
        else:
            kinds = set(options := list(rows.columns(self._inputs, count, **defaults)))
        longest = [0 if card.state_tokens else self._longest(x, vocabulary) for x in _SIDES]
        if self.masks or not (all(longest) and _are_valid(kinds)):
            for row, own in enumerate(options):
                with rows.naming_request(first_row + row):
                    rules.check(*self[row], vocabulary, card.state_tokens)
                    RowOptions(*own).check()
                    self.masks.of(row, len(self[row][1]))
        elif len(kinds) == 1 and rules.fits(longest[0], longest[1], card.context):
            return [_terms(card, options[0], True)] * count
        prompts, continuations = (self.lengths(side).tolist() for side in _SIDES)
        fits = map(rules.fits, prompts, continuations, repeat(card.context))
        both = list(zip(options, fits, strict=True))
        terms = {kind: _terms(card, *kind) for kind in set(both)}
        return [terms[kind] for kind in both]

    def _longest(self, side: str, vocabulary: int) -> int:
        """Of the side's rows, or 0 unless each has some ids, and all are in the vocabulary."""
        ids, lengths = self._inputs[f"{side}_ids"], (own := self.lengths(side)).tolist()
        if min(lengths) < 1 or (longest := max(lengths)) > ids.shape[1]:
            return 0
        outside = rows.as_ids(ids[:, :longest]).view(np.uint64) >= vocabulary  # Or below 0.
        if not np.count_nonzero(outside):
            return int(longest)
        first = outside.argmax(axis=1)  # Which may be the padding's.
        return 0 if outside[np.arange(len(ids)), first][first < own].any() else int(longest)

    def _rows(self, side: str) -> Iterator[Ints]:
        ids = rows.as_ids(self._inputs[f"{side}_ids"])
        return (ids[row, :length] for row, length in enumerate(self.lengths(side).tolist()))


def _are_valid(all_options: Iterable[tuple[Any, ...]]) -> bool:
    try:
        for options in all_options:
            RowOptions(*options).check()
    except InputError:
        return False
    return True


def _terms(card: Card, values: tuple[Any, ...], fits: bool) -> Terms:
    options = RowOptions(*values)
    if not fits:
        options = options._replace(top_k=0)  # Or a row that is not scored would widen all.
    top = max(options.top_k, len(card.banned_ids) + 1)
    return Terms(options, top, not fits, fits and not options.dry_run)
