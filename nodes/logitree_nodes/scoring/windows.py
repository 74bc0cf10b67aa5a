"""Cuts a text's ids into rolling windows, so that each id is scored exactly once."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from logitree_nodes.runtime.arrays import Ints


class Window(NamedTuple):
    prompt: Ints
    continuation: Ints


def windows(
    pieces: Iterable[Ints], size: int, stride: int, *, start_id: int, restart: bool
) -> Iterator[Window]:
    """The first window scores `size` ids, and each later one `stride`, with all the ids before
    them that fit. With `restart`, every window begins with `start_id`, and not just the first.
    """
    seen = start = np.array([start_id])
    for scored in _runs(pieces, size, stride, start_id):
        prompt = seen[len(scored) - size - 1 :]
        yield Window(np.concatenate([start, prompt[1:]]) if restart else prompt, scored)
        seen = np.concatenate([seen, scored])[-size:]


def _runs(pieces: Iterable[Ints], count: int, stride: int, start_id: int) -> Iterator[Ints]:
    """`count` ids, and then `stride` at a time. A text's own start is left out."""
    held, is_first = np.zeros(0, np.int64), True
    for piece in filter(len, pieces):
        held = np.concatenate([held, piece[int(is_first and piece[0] == start_id) :]])
        is_first = False
        while len(held) >= count:
            yield held[:count]
            held, count = held[count:], stride
    if len(held):
        yield held
