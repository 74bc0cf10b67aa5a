"""The rows of logits that a pass's sequences want: as readings for the head, and back again.

A pass may have hundreds of short sequences, so all their entries are columns of one table.
"""

from collections.abc import Iterator
from functools import partial
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from logitree_nodes.engine.backend import Reading, Run
from logitree_nodes.engine.kv_cache import KvCache
from logitree_nodes.engine.sequence import HiddenRows, Question, Seq, WholeRows
from logitree_nodes.engine.strands import Placement
from logitree_nodes.runtime.arrays import Bools, Floats, Ints
from logitree_nodes.scoring.summary import Entries, Summary

_OWNER, _POSITION, _PLACE, _SLOT = range(4)  # A table's rows. An owner is a `Wanted`, by its index.
_NONE = np.empty(0, np.int64)
_NO_ENTRIES = Entries(_NONE, _NONE, np.empty(0, float), _NONE)

Wanted = tuple[Seq, Placement, int, int]
"""The positions of a sequence whose logits are read, from the first and to the second."""


class Part(NamedTuple):
    output: Question | WholeRows
    table: Ints  # [4, entries]


def unanswered(wanted: list[Wanted], kv_cache: KvCache) -> Iterator[Part]:
    """For each run of sequences with one output, the entries that the cache cannot answer."""
    if not wanted:
        return
    ranges, slots, sizes = list[int](), [], []
    for owner, (seq, placement, start, stop) in enumerate(wanted):
        own, skipped = placement.slots[start:stop], start + seq.count - seq.length
        for place in seq.places:
            ranges += owner, start, place + skipped, stop - start
            slots.append(own)
        sizes.append((seq.output, len(own) * len(seq.places)))
    firsts = np.array(ranges).reshape(-1, 4).T
    counts = firsts[_SLOT]
    firsts[_POSITION:_SLOT] -= counts.cumsum() - counts
    table = firsts.repeat(counts, axis=1)
    table[_POSITION:_SLOT] += np.arange(table.shape[1])
    np.concatenate(slots, out=table[_SLOT])
    for _, alike in groupby(sizes, lambda size: id(size[0])):
        (output, *_), lengths = zip(*alike, strict=True)
        own, table = table[:, : sum(lengths)], table[:, sum(lengths) :]
        if isinstance(output, Question | HiddenRows) and output.wanted is not None:
            own = own[:, output.wanted[own[_PLACE]]]
        if isinstance(output, Question):
            known = kv_cache.answer(output, own[_SLOT], own[_PLACE])
            own = own if known is None else own[:, ~known]
        if own.size:
            yield Part(output, own)


def owners(parts: list[Part]) -> Iterator[int]:
    """One of each part."""
    return (table.item(_OWNER, 0) for _, table in parts)


def chunks(parts: list[Part], limit: int) -> Iterator[list[Part]]:
    """Of at most `limit` entries, so that their logits fit the device's budget."""
    chunk, room = list[Part](), limit
    for output, table in parts:
        if chunk and isinstance(output, HiddenRows) != isinstance(chunk[0].output, HiddenRows):
            yield chunk
            chunk, room = [], limit
        while table.shape[1] > room:
            yield [*chunk, Part(output, table[:, :room])] if room else chunk
            chunk, table, room = [], table[:, room:], limit
        chunk.append(Part(output, table))
        room -= table.shape[1]
    if chunk:
        yield chunk


def reading(chunk: list[Part], wanted: list[Wanted], kv_cache: KvCache) -> Reading:
    """A slot that several entries read is projected once."""
    table = np.concatenate([table for _, table in chunk], axis=1)
    is_first, rows = kv_cache.distinct(table[_SLOT])
    entries, whole = [], [_NONE]
    for output, part in chunk:
        own, rows = rows[: part.shape[1]], rows[part.shape[1] :]
        if isinstance(output, Question):
            entries.append(output.entries(own, part[_PLACE]))
        else:
            whole.append(own)
    asked = entries[0] if len(entries) == 1 else Entries.joined([_NO_ENTRIES, *entries])
    runs, hidden = partial(_runs, table, is_first, wanted), isinstance(chunk[0].output, HiddenRows)
    return Reading(table[_SLOT][is_first], runs, np.concatenate(whole), asked, hidden)


def hand_out(
    chunk: list[Part], logits: Floats, summary: Summary, kv_cache: KvCache, asked_at: int
) -> None:
    start = 0
    for output, (_, _, places, slots) in chunk:
        if isinstance(output, Question):
            own = summary if len(chunk) == 1 else summary[start : (start := start + len(slots))]
            output.summaries.put(places, own, output.top)
            kv_cache.keep(output, slots, places, own, asked_at)
        else:
            output[places], logits = logits[: len(slots)], logits[len(slots) :]


def _runs(table: Ints, is_first: Bools, wanted: list[Wanted]) -> list[Run]:
    """Rows with other masks may read one sequence in any order, and a run's positions ascend."""
    owner, positions = table[_OWNER][is_first], table[_POSITION][is_first]
    [cuts] = ((owner[1:] != owner[:-1]) | (positions[1:] < positions[:-1])).nonzero()
    runs: list[Run] = []
    for start, stop in pairwise([0, *(cuts + 1).tolist(), len(owner)]):
        runs += wanted[owner.item(start)][1].runs(positions[start:stop])
    return runs
