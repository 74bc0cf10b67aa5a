"""Cuts a text's ids into rolling windows, so that each id is scored exactly once."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple


class Window(NamedTuple):
    prompt: list[int]
    continuation: list[int]


def windows(
    ids: Iterable[int], size: int, stride: int, *, start_id: int, restart: bool
) -> Iterator[Window]:
    """The first window scores `size` ids, and each later one `stride`, with all the ids before
    them that fit. With `restart`, every window begins with `start_id`, and not just the first.
    """
    ids = iter(ids)
    own_start = list(islice(ids, 1))
    ids = ids if own_start == [start_id] else chain(own_start, ids)
    seen, count = [start_id], size
    while scored := list(islice(ids, count)):
        prompt = seen[len(scored) - size - 1 :]
        yield Window([start_id, *prompt[1:]] if restart else prompt, scored)
        seen, count = (seen + scored)[-size:], stride
