"""Where a request's choices part ways, and what must be known where one starts another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from logitree_nodes.runtime.arrays import Floats, Ints
from logitree_nodes.runtime.turns import Steps
from logitree_nodes.scoring.rules import MAX_TOP_K
from logitree_nodes.scoring.summary import Summary

Continuations = Sequence[Sequence[int] | Ints]


class Fork(NamedTuple):
    """The choices that have the same ids before `place`."""

    place: int
    going_on: dict[int, list[int]]  # By their id at that place.
    ending: list[int]

    @property
    def witness(self) -> int:
        """The choice whose top ids tell how likely it is to end here."""
        return max(choices[-1] for choices in self.going_on.values())


def forks(continuations: Continuations) -> Iterator[Fork]:
    """One for each prefix that some choice goes on from, after those of its own prefixes."""
    waiting = [(0, list(range(len(continuations))))]
    while waiting:
        place, choices = waiting.pop()
        fork = Fork(place, defaultdict(list), [])
        for choice in choices:
            ids = continuations[choice]
            (fork.going_on[int(ids[place])] if place < len(ids) else fork.ending).append(choice)
        waiting += [(place + 1, own) for own in fork.going_on.values()]
        if fork.going_on:
            yield fork


def extensions(continuations: Continuations) -> dict[int, list[int]]:
    """For each choice that starts others, the nearest of those, each distinct one once."""
    keys = [np.asarray(ids, np.int64).tobytes() for ids in continuations]
    found, open_keys = defaultdict[bytes, list[int]](list), list[bytes]()
    for key, choice in sorted({key: at for at, key in enumerate(keys)}.items()):
        while open_keys and not key.startswith(open_keys[-1]):
            open_keys.pop()
        if open_keys:
            found[open_keys[-1]].append(choice)
        open_keys.append(key)
    return {at: found[key] for at, key in enumerate(keys) if key in found}


def greedy_top_k(continuations: Continuations, has_choice_set: bool) -> Steps[list[int]]:
    """Each row's `top_k`. Without `choice_set`, enough ids that one of them continues no choice."""
    if has_choice_set:
        return [1] * len(continuations)
    top_k = [0] * len(continuations)
    for fork in forks(continuations):
        if fork.ending:
            row = fork.witness
            top_k[row] = min(max(top_k[row], len(fork.going_on) + 1), MAX_TOP_K)
        yield
    return top_k


class Ending:
    """Receives one row of logits, and keeps only the best id that continues no choice."""

    def __init__(self, row: int, place: int, taken: list[int]) -> None:
        self.row, self.place, self._taken = row, place, taken
        self._id, self._logit = -1, np.nan

    def __setitem__(self, _: object, logits: Floats) -> None:
        free = np.delete(np.arange(logits.shape[1]), self._taken)
        if len(free):
            self._id = int(free[logits[0, free].argmax()])
            self._logit = float(logits[0, self._id])

    def write(self, summary: Summary) -> None:
        at = self.row, self.place, 0
        summary.top_ids[at], summary.top_logits[at] = self._id, self._logit


def endings(choice_sets: Sequence[int], continuations: Continuations) -> Steps[list[Ending]]:
    """The places where a row ends and others of its set go on. Set 0 is no set."""
    sets, found = defaultdict[int, list[int]](list), []
    for row, number in enumerate(choice_sets):
        if number > 0:
            sets[number].append(row)
    for rows in sets.values():
        for fork in forks([continuations[row] for row in rows]):
            if fork.ending:
                found.append(Ending(rows[fork.witness], fork.place, list(fork.going_on)))
            yield
    return found
