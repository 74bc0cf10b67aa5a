"""The reducer: from a row of logits to the few numbers that scoring needs of it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from logitree_nodes.runtime.arrays import Array, Doubles, Floats, Ints
from logitree_nodes.runtime.turns import Steps, full
from logitree_nodes.scoring.portable_math import exp_sum

Index = int | slice | Array | tuple[int, slice]

_LOGITS_PER_THREAD = 1 << 17  # For fewer than this, waking a thread costs more than it saves.
_MOST_THREADS = 16
_pool = ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="reducer")


class Entries(NamedTuple):
    """What to summarise: entry i reads `targets[i]` and the top `tops[i]` from row `rows[i]`."""

    rows: Ints
    targets: Ints
    temperatures: Doubles
    tops: Ints


@dataclass(frozen=True)
class Summary:
    """One entry per scored token. The field names are the tensors between logits and scorer."""

    row_max: Floats
    row_exp_sum: Doubles  # Of (logits - row_max) / temperature.
    target_logits: Floats
    top_ids: Ints  # [..., top], best first, and of equal logits the lowest id first.
    top_logits: Floats  # [..., top]

    @staticmethod
    def blank(shape: tuple[int, ...], top: int) -> "Summary":
        return Summary(*(np.full(*field) for field in _blanks(shape, top)))

    @staticmethod
    def blank_in_steps(shape: tuple[int, ...], top: int) -> Steps["Summary"]:
        arrays = []
        for field in _blanks(shape, top):
            arrays.append((yield from full(*field)))
        return Summary(*arrays)

    @staticmethod
    def reserved(count: int, top: int) -> "Summary":
        """Entries that are written before they are read, and take no memory until then."""
        return Summary(*(np.empty(shape, dtype) for shape, _, dtype in _blanks((count,), top)))

    def __getitem__(self, index: Index) -> "Summary":
        return Summary(*[array[index] for array in vars(self).values()])

    def flat(self) -> "Summary":
        """A call's [rows, entries] along one axis. For our own arrays it is a view."""
        count = self.row_max.size
        return Summary(*[array.reshape(count, *array.shape[2:]) for array in vars(self).values()])

    def take(self, index: Ints) -> "Summary":
        """As indexing, and faster."""
        return Summary(*[array.take(index, axis=0) for array in vars(self).values()])

    def put(self, index: slice | Ints, source: "Summary", top: int) -> None:
        """Copy entries in, with the first `top` of their top ids."""
        self.row_max[index] = source.row_max
        self.row_exp_sum[index] = source.row_exp_sum
        self.target_logits[index] = source.target_logits
        self.top_ids[index, :top] = source.top_ids[:, :top]
        self.top_logits[index, :top] = source.top_logits[:, :top]


SUMMARY_NAMES = [field.name for field in fields(Summary)]


def _blanks(shape: tuple[int, ...], top: int) -> list[tuple[tuple[int, ...], float, type]]:
    return [
        (shape, np.nan, np.float32),
        (shape, np.nan, np.float64),
        (shape, np.nan, np.float32),
        ((*shape, top), -1, np.int64),
        ((*shape, top), np.nan, np.float32),
    ]


def summarise(
    logits: Floats, rows: Ints, targets: Ints, temperatures: Doubles, tops: Ints, threads: int = 1
) -> Summary:
    """Entry i reads `targets[i]` and the top `tops[i]` from `logits[rows[i]]`.

    Each row is reduced alone, so its bits do not depend on its neighbours, and once per
    temperature, however many entries read it.
    """
    summary = Summary.blank(rows.shape, int(tops.max(initial=1)))
    summary.target_logits[:] = logits[rows, targets]
    readers: dict[tuple[int, float], list[int]] = {}
    for entry, reading in enumerate(zip(rows.tolist(), temperatures.tolist(), strict=True)):
        readers.setdefault(reading, []).append(entry)

    def reduce(share: list[tuple[int, float]]) -> None:
        with np.errstate(all="ignore"):
            for row, temperature in share:
                entries = readers[row, temperature]
                maximum = logits[row].max()
                best = best_ids(logits[row], int(tops[entries].max()), bool(np.isnan(maximum)))
                summary.row_max[entries] = maximum
                summary.row_exp_sum[entries] = exp_sum(logits[row], maximum, temperature)
                summary.top_ids[entries, : len(best)] = best
                summary.top_logits[entries, : len(best)] = logits[row, best]

    readings = list(readers)
    threads = max(
        1, min(threads, _MOST_THREADS, len(readings) * logits.shape[1] // _LOGITS_PER_THREAD)
    )
    others = [_pool.submit(reduce, readings[i::threads]) for i in range(1, threads)]
    reduce(readings[::threads])
    for other in others:
        other.result()
    return summary


def best_ids(row: Array, top: int, has_nan: bool = False) -> Ints:
    """Best first, and of equal values the lowest id first."""
    if has_nan:
        row = np.where(np.isnan(row), np.float32(-np.inf), row)
    if top == 1:
        return np.array([row.argmax()])
    last = max(len(row) - top, 0)
    candidates = np.flatnonzero(row >= np.partition(row, last)[last])
    return candidates[np.argsort(-row[candidates], kind="stable")[:top]]
