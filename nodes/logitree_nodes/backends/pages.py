"""Lays a pass out for paged attention, which reads a sequence as whole pages of its tokens.

The cache keeps each token in a slot of its own, so that it can branch anywhere. Pages are working
copies: a token is computed into a page and saved to its slot, and a page that a sequence lacks is
loaded from slots. Sequences share their full pages, also while those are being computed. One that
branches inside a page needs a copy of that page's start, and so waits for the next wave.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from logitree_nodes.engine.backend import Run
from logitree_nodes.runtime.arrays import Array, Ints

_SHIFT_BITS = 24
_UNPLACED = -1


class Moves(NamedTuple):
    slots: Ints
    rows: Ints  # Of the pages, counted through all of them.
    shifts: Ints  # How far each key is to be turned on.


class Wave(NamedTuple):
    loads: Moves
    inputs: dict[str, Array]  # Of the trunk.
    saves: Moves


class _Stretch(NamedTuple):
    """Tokens of one sequence that follow each other."""

    table: Ints
    past: int
    slots: Ints
    offset: int


class Pages:
    def __init__(self, slots: int, count: int, size: int, *, in_order: bool = False) -> None:
        """`in_order` keeps the runs as they are, for a model that can start only where they do."""
        self._size, self._in_order = size, in_order
        # By slot.
        self._ids = np.zeros(slots, np.int64)
        self._stamps = np.zeros(slots, np.int64)  # A new one whenever it is filled.
        self._homes = np.zeros(slots, np.int64)  # The page that is likeliest to hold it.
        self._saved_by = np.zeros(slots, np.int64)  # The first wave that can load it.
        # By page.
        self._marks = np.zeros((count, size), np.int64)  # Each row's stamp and shift, or 0.
        self._written_in = np.zeros(count, np.int64)
        self._used_in = np.zeros(count, np.int64)  # The first wave of the last round that did.
        self._stamp = self._first_wave = self._last_wave = 0
        self._spare: Iterator[int] = iter(())
        self._stretches: defaultdict[int, list[_Stretch]] = defaultdict(list)
        self._loads: defaultdict[int, list[Moves]] = defaultdict(list)

    def forget(self) -> None:
        """For when the waves of a plan have not all run."""
        self._marks[:] = 0

    def plan(self, runs: Sequence[Run], ids: Ints, most: int) -> list[Wave]:
        """Waves that fill the runs' slots, in sequences of at most so many new tokens."""
        slots = np.concatenate([run.path[run.positions] for run in runs])
        self._ids[slots], self._saved_by[slots] = ids, _UNPLACED
        self._stamps[slots] = (self._stamp + 1 + np.arange(len(slots))) << _SHIFT_BITS
        self._stamp += len(slots)
        self._stretches, self._loads = defaultdict(list), defaultdict(list)
        self._start_round()
        for run in runs if self._in_order else _deepest_first(runs):
            unplaced = self._saved_by[run.path[run.positions]] == _UNPLACED
            for start, stop in _spans(run.positions[unplaced]):
                while not self._place(run, start, stop):
                    self._start_round()
        return [self._wave(wave, most) for wave in sorted(self._stretches)]

    def _start_round(self) -> None:
        """The waves of one round share no page but by design. The next may take any of theirs."""
        self._first_wave = self._last_wave = wave = self._last_wave + 1
        oldest_first = np.argsort(self._used_in, kind="stable").tolist()
        self._spare = (page for page in oldest_first if self._used_in[page] != wave)

    def _place(self, run: Run, start: int, stop: int) -> bool:
        """Tells whether this round had pages enough."""
        size, path = self._size, run.path[:stop]
        marks = self._stamps[path] if run.shifts is None else self._stamps[path] + run.shifts[:stop]
        table = self._held(path, marks, start)
        lacking, held = (table < 0).nonzero()[0], table[table >= 0]
        self._used_in[held] = self._first_wave
        if len(spare := list(islice(self._spare, len(lacking)))) < len(lacking):
            return False
        table[lacking], self._used_in[spare], self._marks[spare] = spare, self._first_wave, 0
        wave = int(self._written_in[held].max(initial=self._first_wave))
        marks_by_row = self._marks.reshape(-1)
        if len(lacking) and lacking[0] * size < start:
            loaded = (lacking[:, None] * size + np.arange(size)).ravel()
            loaded = loaded[: loaded.searchsorted(start)]
            slots, rows = path[loaded], self._rows(table, loaded)
            wave = int(self._saved_by[slots].max(initial=wave))
            self._loads[wave].append(Moves(slots, rows, marks[loaded] - self._stamps[slots]))
            marks_by_row[rows] = marks[loaded]
            self._homes[slots[size - 1 :: size]] = spare[: len(slots) // size]
        slots, rows = path[start:], self._rows(table, np.arange(start, stop))
        marks_by_row[rows], self._homes[slots] = marks[start:], rows // size
        self._written_in[spare] = self._written_in[table[start // size]] = wave
        self._saved_by[slots], self._last_wave = wave + 1, max(self._last_wave, wave)
        self._stretches[wave].append(_Stretch(table, start, slots, run.offset))
        return True

    def _held(self, path: Ints, marks: Ints, start: int) -> Ints:
        """For each block, a page that has just its tokens before `start`, or -1."""
        size = self._size
        table = np.full(-(-len(path) // size), -1)
        full, rest = divmod(start, size)
        if full:
            pages = self._homes[path[size - 1 : start : size]]
            same = self._marks[pages] == marks[: start - rest].reshape(full, size)
            table[:full] = np.where(same.all(axis=1), pages, -1)
        if rest:
            found = self._marks[page := self._homes[path[start - 1]]]
            if not found[rest] and (found[:rest] == marks[start - rest : start]).all():
                table[full] = page
        return table

    def _rows(self, table: Ints, positions: Ints) -> Ints:
        blocks, rows = np.divmod(positions, self._size)
        return np.asarray(table[blocks] * self._size + rows)

    def _wave(self, wave: int, most: int) -> Wave:
        each_table, pasts, each_slots, offsets = zip(*self._stretches[wave], strict=True)
        blocks = np.array([len(table) for table in each_table])
        tables = np.zeros((len(blocks), blocks.max()), np.int32)
        tables[np.arange(blocks.max()) < blocks[:, None]] = np.concatenate(each_table)
        counts, slots = np.array([len(own) for own in each_slots]), np.concatenate(each_slots)
        owners = np.repeat(np.arange(len(counts)), counts)
        ranks = np.arange(len(slots)) - (counts.cumsum() - counts)[owners]
        positions = np.array(pasts)[owners] + ranks
        pages, rows = tables[owners, positions // self._size], positions % self._size
        starts = np.flatnonzero(ranks % most == 0)
        inputs = {
            "ids": self._ids[slots],
            "slots": slots,
            "positions": positions,
            "offsets": np.array(offsets)[owners],
            "places": np.stack([pages, rows], axis=1),
            "starts": np.append(starts, len(slots)).astype(np.int32),
            "pasts": positions[starts].astype(np.int32),
            "tables": tables[owners[starts]],
            "bounds": np.array([min(counts.max(), most), positions.max() + 1], np.int32),
        }
        none = Moves(*np.empty((3, 0), np.int64))
        loads = Moves(*map(np.concatenate, zip(none, *self._loads[wave], strict=True)))
        return Wave(loads, inputs, Moves(slots, pages * self._size + rows, np.zeros_like(slots)))


def _deepest_first(runs: Sequence[Run]) -> Iterator[Run]:
    """A run that takes its ancestors along makes the fewest branches. One with shifts cannot, since
    some of its ancestors attend to less than it does, so those keep their order and go last."""
    plain = [run for run in runs if run.shifts is None]
    for run in sorted(plain, key=lambda run: -run.positions[-1]):
        yield run._replace(positions=np.arange(run.positions[-1] + 1))
    yield from (run for run in runs if run.shifts is not None)


def _spans(positions: Ints) -> list[tuple[int, int]]:
    """The start and the stop of each series of consecutive ones."""
    if not len(positions):
        return []
    if positions[-1] - positions[0] < len(positions):
        return [(int(positions[0]), int(positions[-1]) + 1)]
    parts = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return [span for part in parts for span in _spans(part)]
