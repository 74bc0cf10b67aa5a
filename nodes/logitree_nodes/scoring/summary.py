"""The reducer: from a row of logits to the few numbers that scoring needs of it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from functools import reduce
from typing import NamedTuple

import numpy as np

from logitree_nodes.runtime.arrays import Array, Doubles, Floats, Ints
from logitree_nodes.runtime.turns import Steps, full
from logitree_nodes.scoring.portable_math import all_sums, exp_sum

Index = int | slice | Array | tuple[int, slice]

_LOGITS_PER_THREAD = 1 << 17  # For fewer than this, waking a thread costs more than it saves.
_MOST_THREADS = 16
_pool = ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="reducer")

MOMENT, RANK, START_SUM = EXTRAS = range(3)
"""The columns of a summary's extras. With z as (logits - row_max) / temperature, they are the sum
of z exp z, the target's rank from 1, and the sum of exp z over the ids that start a word."""
CANDIDATES = slice(len(EXTRAS), None)
"""The columns after those have the logits of an entry's candidates."""


class Extras(NamedTuple):
    """Which of them are wanted."""

    moments: bool = False
    ranks: bool = False
    word_starts: Floats | None = None  # [vocabulary]: 1 or 0.

    @property
    def bits(self) -> int:
        wants_sum = self.word_starts is not None
        return self.moments << MOMENT | self.ranks << RANK | wants_sum << START_SUM

    def union(self, other: "Extras") -> "Extras":
        starts = other.word_starts if self.word_starts is None else self.word_starts
        return Extras(self.moments or other.moments, self.ranks or other.ranks, starts)


NO_EXTRAS = Extras()


class Entries(NamedTuple):
    """What to summarise: entry i reads `targets[i]` and the top `tops[i]` from row `rows[i]`."""

    rows: Ints
    targets: Ints
    temperatures: Doubles
    tops: Ints
    extras: Extras = NO_EXTRAS  # Of them all.
    candidates: Ints | None = None  # [entries, count]: further ids to read from each one's row.

    @property
    def candidate_count(self) -> int:
        return 0 if self.candidates is None else self.candidates.shape[1]

    def blank(self) -> "Summary":
        top = int(self.tops.max(initial=1))
        return Summary.blank(self.rows.shape, top, bool(self.extras.bits), self.candidate_count)

    @staticmethod
    def joined(parts: Sequence["Entries"]) -> "Entries":
        *columns, extras, _ = zip(*parts, strict=True)
        rows, targets, temperatures, tops = map(np.concatenate, columns)
        candidates, start = None, 0
        if count := max(part.candidate_count for part in parts):
            candidates = np.zeros((len(rows), count), np.int64)
            for part in parts:
                own = candidates[start : (start := start + len(part.rows)), : part.candidate_count]
                own[:] = 0 if part.candidates is None else part.candidates
        return Entries(rows, targets, temperatures, tops, reduce(Extras.union, extras), candidates)

    def part(self, at: slice) -> "Entries":
        rows, targets, temperatures, tops, extras, candidates = self
        candidates = None if candidates is None else candidates[at]
        return Entries(rows[at], targets[at], temperatures[at], tops[at], extras, candidates)


@dataclass(frozen=True)
class Summary:
    """One entry per scored token. The field names are the tensors between logits and scorer."""

    row_max: Floats
    row_exp_sum: Doubles  # Of (logits - row_max) / temperature.
    target_logits: Floats
    top_ids: Ints  # [..., top], best first, and of equal logits the lowest id first.
    top_logits: Floats  # [..., top]
    row_extras: Doubles | None = None  # [..., 3 + candidates], if any are wanted.

    @staticmethod
    def blank(
        shape: tuple[int, ...], top: int, extras: bool = False, candidates: int = 0
    ) -> "Summary":
        return Summary(*(np.full(*field) for field in _blanks(shape, top, extras, candidates)))

    @staticmethod
    def blank_in_steps(
        shape: tuple[int, ...], top: int, extras: bool, candidates: int
    ) -> Steps["Summary"]:
        arrays = []
        for field in _blanks(shape, top, extras, candidates):
            arrays.append((yield from full(*field)))
        return Summary(*arrays)

    @staticmethod
    def reserved(count: int, top: int) -> "Summary":
        """Entries that are written before they are read, and take no memory until then."""
        return Summary(*(np.empty(shape, dtype) for shape, _, dtype in _blanks((count,), top)))

    @property
    def arrays(self) -> list[Array]:
        return [array for array in vars(self).values() if array is not None]

    def tensors(self) -> dict[str, Array]:
        """In an ensemble on Triton, no output may be missing."""
        none = np.empty((*self.row_max.shape, 0))
        return vars(self) | ({"row_extras": none} if self.row_extras is None else {})

    def __getitem__(self, index: Index) -> "Summary":
        return Summary(*[array[index] for array in self.arrays])

    def flat(self) -> "Summary":
        """A call's [rows, entries] along one axis. For our own arrays it is a view."""
        count = self.row_max.size
        return Summary(*[array.reshape(count, *array.shape[2:]) for array in self.arrays])

    def take(self, index: Ints) -> "Summary":
        """As indexing, and faster."""
        return Summary(*[array.take(index, axis=0) for array in self.arrays])

    def put(self, index: slice | Ints, source: "Summary", top: int) -> None:
        """Copy entries in, with the first `top` of their top ids."""
        self.row_max[index] = source.row_max
        self.row_exp_sum[index] = source.row_exp_sum
        self.target_logits[index] = source.target_logits
        self.top_ids[index, :top] = source.top_ids[:, :top]
        self.top_logits[index, :top] = source.top_logits[:, :top]
        if self.row_extras is not None and source.row_extras is not None:
            width = min(self.row_extras.shape[1], source.row_extras.shape[1])
            self.row_extras[index, :width] = source.row_extras[:, :width]


SUMMARY_NAMES = [field.name for field in fields(Summary) if field.default is not None]


def _blanks(
    shape: tuple[int, ...], top: int, extras: bool = False, candidates: int = 0
) -> list[tuple[tuple[int, ...], float, type]]:
    return [
        (shape, np.nan, np.float32),
        (shape, np.nan, np.float64),
        (shape, np.nan, np.float32),
        ((*shape, top), -1, np.int64),
        ((*shape, top), np.nan, np.float32),
        *[((*shape, len(EXTRAS) + candidates), np.nan, np.float64)] * bool(extras or candidates),
    ]


def summarise(logits: Floats, asked: Entries, threads: int = 1) -> Summary:
    """Each row is reduced alone, so its bits do not depend on its neighbours, and once per
    temperature, however many entries read it."""
    (rows, targets, temperatures, tops, extras, candidates), summary = asked, asked.blank()
    summary.target_logits[:] = logits[rows, targets]
    if candidates is not None and summary.row_extras is not None:
        summary.row_extras[:, CANDIDATES] = logits[rows[:, None], candidates]
    readers: dict[tuple[int, float], list[int]] = {}
    for entry, reading in enumerate(zip(rows.tolist(), temperatures.tolist(), strict=True)):
        readers.setdefault(reading, []).append(entry)

    def work(share: list[tuple[int, float]]) -> None:
        with np.errstate(all="ignore"):
            for row, temperature in share:
                entries = readers[row, temperature]
                maximum = logits[row].max()
                best = best_ids(logits[row], int(tops[entries].max()), bool(np.isnan(maximum)))
                summary.row_max[entries] = maximum
                summary.top_ids[entries, : len(best)] = best
                summary.top_logits[entries, : len(best)] = logits[row, best]
                if (found := summary.row_extras) is None:
                    summary.row_exp_sum[entries] = exp_sum(logits[row], maximum, temperature)
                    continue
                sums = all_sums(logits[row], maximum, temperature, extras.word_starts)
                summary.row_exp_sum[entries], found[entries, MOMENT], found[entries, START_SUM] = (
                    sums
                )
                if extras.ranks:
                    found[entries, RANK] = _ranks(logits[row], targets[entries], maximum)

    readings = list(readers)
    threads = max(
        1, min(threads, _MOST_THREADS, len(readings) * logits.shape[1] // _LOGITS_PER_THREAD)
    )
    others = [_pool.submit(work, readings[i::threads]) for i in range(1, threads)]
    work(readings[::threads])
    for other in others:
        other.result()
    return summary


def _ranks(row: Floats, targets: Ints, maximum: np.float32) -> list[int]:
    """Where `best_ids` would have them, from 1."""
    if np.isnan(maximum):
        row = np.where(np.isnan(row), np.float32(-np.inf), row)
    return [
        1 + int(np.count_nonzero(row[:at] >= row[at]) + np.count_nonzero(row[at:] > row[at]))
        for at in targets.tolist()
    ]


def best_ids(row: Array, top: int, has_nan: bool = False) -> Ints:
    """Best first, and of equal values the lowest id first."""
    if has_nan:
        row = np.where(np.isnan(row), np.float32(-np.inf), row)
    if top == 1:
        return np.array([row.argmax()])
    last = max(len(row) - top, 0)
    candidates = np.flatnonzero(row >= np.partition(row, last)[last])
    return candidates[np.argsort(-row[candidates], kind="stable")[:top]]
