"""Cuts a call's work into rounds, so that few hidden states exist at once, however long a text."""

import secrets
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.node import Tensors
from logitree_nodes.tensors.pairs import PaddedPairs
from logitree_nodes.tensors.rows import pad, to_column
from logitree_nodes.text.boundary import NO_IDS

HIDDEN_CELLS = 1 << 24
_ROUND_TOKENS, _ID_CELLS = 1 << 13, 1 << 19


class Stretch(NamedTuple):
    """A sequence, and the ids of its continuation that are compared."""

    row: int
    prompt: Ints
    continuation: Ints
    places: Ints
    spans: Ints = NO_IDS
    lease: bytes = b""
    is_first: bool = True  # Of those that have this sequence.

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.continuation)

    @property
    def mask(self) -> Ints:
        """With the last id, since a sequence's length may decide its positions."""
        mask = np.zeros(len(self.continuation), np.int64)
        mask[self.places] = mask[-1] = 1
        return mask


def rounds(stretches: Iterable[Stretch], hidden_size: int) -> Iterator[list[Stretch]]:
    most, taken = max(HIDDEN_CELLS // hidden_size, 2), list[Stretch]()
    tokens = widest = longest = 0
    for part in (part for whole in stretches for part in _parts(whole, most - 1)):
        widest, longest = max(widest, len(part.places) + 1), max(longest, part.length)
        rows = len(taken) + 1
        if taken and (
            tokens >= _ROUND_TOKENS or rows * widest > most or rows * longest > _ID_CELLS
        ):
            yield taken
            taken, tokens, widest, longest = [], 0, len(part.places) + 1, part.length
        taken.append(part)
        tokens += part.length
    if taken:
        yield taken


def tensors(stretches: list[Stretch]) -> Tensors:
    """For a logits node."""
    inputs = PaddedPairs.write((x.prompt, x.continuation) for x in stretches)
    return inputs | {
        "continuation_mask": pad([x.mask for x in stretches], 0),
        "prompt_spans": pad([x.spans for x in stretches], 0),
        "lease": to_column([x.lease for x in stretches], object),
        "give_hidden": np.ones((len(stretches), 1), bool),
    }


def _parts(whole: Stretch, most: int) -> Iterator[Stretch]:
    """A lease keeps a long sequence computed while its parts are read."""
    lease = secrets.token_bytes(16) if len(whole.places) > most else b""
    for start in range(0, len(whole.places), most):
        yield whole._replace(
            places=whole.places[start : start + most], lease=lease, is_first=not start
        )
