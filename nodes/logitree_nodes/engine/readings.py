"""The rows that a pass's sequences want: as readings for the head, and back to those sequences.

A pass may have hundreds of short sequences, so those that ask alike are handled as one array.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple, cast

import numpy as np

from logitree_nodes.engine.backend import Reading, Run
from logitree_nodes.engine.kv_cache import KvCache
from logitree_nodes.engine.sequence import Question, Seq
from logitree_nodes.engine.strands import Placement
from logitree_nodes.runtime.arrays import Bools, Floats, Ints
from logitree_nodes.scoring.summary import Entries, Summary

_NONE = np.empty(0, np.int64)
_NO_ENTRIES = Entries(_NONE, _NONE, np.empty(0, float), _NONE)


@dataclass(slots=True)
class Wanted:
    """Some of the rows that a sequence wants."""

    seq: Seq
    placement: Placement
    entries: Ints  # Counted from the sequence's first row.
    slots: Ints

    def part(self, index: slice) -> "Wanted":
        return Wanted(self.seq, self.placement, self.entries[index], self.slots[index])


class _Asked(NamedTuple):
    """The entries of neighbouring sequences that have the same call and options."""

    question: Question  # The first sequence's.
    places: Ints  # In the call's summaries, flattened.
    slots: Ints
    targets: Ints


class Chunk:
    """As many wanted rows as the head takes at once."""

    def __init__(self, wanted: list[Wanted]) -> None:
        self._wanted = wanted
        self._groups: list[_Asked | Wanted] = []  # The latter for whole rows.
        for kind, group in groupby(wanted, _kind):
            alike = list(group)
            self._groups += [_asked(alike)] if kind else alike

    def reading(self) -> Reading:
        slots = np.concatenate([group.slots for group in self._groups])
        is_first, rows = _distinct(slots)  # A slot that several sequences read is projected once.
        parts, whole = [_NO_ENTRIES], [_NONE]
        for group in self._groups:
            own, rows = rows[: len(group.slots)], rows[len(group.slots) :]
            if isinstance(group, _Asked):
                parts.append(group.question.entries(own, group.targets))
            else:
                whole.append(own)
        runs = partial(self._runs, is_first)
        return Reading(slots[is_first], runs, np.concatenate(whole), Entries.joined(parts))

    def hand_out(self, logits: Floats, summary: Summary, kv_cache: KvCache, asked_at: int) -> None:
        for group in self._groups:
            count = len(group.slots)
            if isinstance(group, _Asked):
                question, places, slots, targets = group
                part, summary = summary[:count], summary[count:]
                question.summaries.flat().put(places, part, question.top)
                kv_cache.keep(slots, targets, question, part, asked_at)
            elif not isinstance(output := group.seq.output, Question):
                output[group.entries], logits = logits[:count], logits[count:]

    def _runs(self, is_first: Bools) -> list[Run]:
        runs: list[Run] = []
        for wanted in self._wanted:
            count = len(wanted.entries)
            own, is_first = wanted.entries[is_first[:count]], is_first[count:]
            if len(own):
                runs += wanted.placement.runs(wanted.seq.first_row + own)
        return runs


def chunks(all_wanted: Iterable[Wanted], limit: int) -> Iterator[Chunk]:
    """Of at most `limit` rows, so that their logits fit the device's budget."""
    chunk: list[Wanted] = []
    room = limit
    for wanted in all_wanted:
        while len(wanted.slots) > room:
            yield Chunk([*chunk, wanted.part(slice(room))] if room else chunk)
            chunk, wanted, room = [], wanted.part(slice(room, None)), limit
        chunk.append(wanted)
        room -= len(wanted.slots)
    if chunk:
        yield Chunk(chunk)


def _kind(wanted: Wanted) -> object:
    if isinstance(question := wanted.seq.output, Question):
        return id(question.summaries), question.options, question.top
    return None


def _asked(alike: list[Wanted]) -> _Asked:
    questions = cast(list[Question], [wanted.seq.output for wanted in alike])
    entries = [wanted.entries for wanted in alike]
    targets = [question.targets[own] for question, own in zip(questions, entries, strict=True)]
    starts = np.array([question.row for question in questions])
    starts *= questions[0].summaries.row_max.shape[1]
    places = starts.repeat(list(map(len, entries))) + np.concatenate(entries)
    slots = np.concatenate([wanted.slots for wanted in alike])
    return _Asked(questions[0], places, slots, np.concatenate(targets))


def _distinct(slots: Ints) -> tuple[Bools, Ints]:
    """Where each slot stands for the first time, and each one's number among those."""
    _, firsts, which = np.unique(slots, return_index=True, return_inverse=True)
    is_first = np.zeros(len(slots), bool)
    is_first[firsts] = True
    return is_first, (is_first.cumsum() - 1)[firsts][which]
