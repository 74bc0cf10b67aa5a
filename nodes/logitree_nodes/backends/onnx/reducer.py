"""Reads logits where they lie. Their last axis is the vocabulary, and the others count as rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cache

import numpy as np
from onnxruntime import OrtValue

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.onnx.session import Session
from logitree_nodes.runtime.arrays import Array, Floats, Ints
from logitree_nodes.scoring.summary import (
    CANDIDATES,
    EXTRAS,
    MOMENT,
    RANK,
    START_SUM,
    SUMMARY_NAMES,
    Entries,
    Extras,
    Summary,
    summarise,
)

_ANY_ENTRY = Entries(np.array([0]), np.array([0]), np.array([1.0]), np.array([1]))
_EXTRA_NAMES = {MOMENT: "row_moment", RANK: "target_ranks", START_SUM: "marked_sum"}
_FLOAT32 = np.finfo(np.float32)


class Reductions:
    """Entries as a graph takes them: a row is reduced once for each temperature that reads it."""

    def __init__(self, entries: Entries, vocabulary: int, *, apart: bool = False) -> None:
        """Entries that are kept `apart` have a reading each."""
        self._count = len(entries.rows)
        # A device need not take an empty tensor in each operator.
        self._entries = entries if self._count else _ANY_ENTRY
        rows, targets, temperatures, tops, extras, candidates = self._entries
        readings, self._reading_of = rows + 1j * temperatures, np.arange(len(rows))
        if not apart and (rows[1:] <= rows[:-1]).any():
            readings, self._reading_of = np.unique(readings, return_inverse=True)
        places, starts = np.stack([self._reading_of, targets], axis=1), extras.word_starts
        if candidates is not None:  # Their places follow those of the targets.
            more = self._reading_of.repeat(candidates.shape[1]), candidates.ravel()
            places = np.concatenate([places, np.stack(more, axis=1)])
        self.inputs: dict[str, Array] = {
            "reading_rows": readings.real.astype(np.int64),
            "temperatures": readings.imag[:, None],
            "top": np.array([min(tops.max(), vocabulary)]),
            "places": places,
            "ranked": np.arange(len(rows) * extras.ranks),
            "spreads": np.array([int(has_spread := extras.moments or starts is not None)]),
            "marks": np.empty((0, vocabulary), np.float32) if starts is None else starts[None],
        }
        wanted = {MOMENT: has_spread, RANK: extras.ranks, START_SUM: starts is not None}
        self.columns = [column for column in EXTRAS if wanted[column]]
        self.outputs = [*SUMMARY_NAMES, *(_EXTRA_NAMES[column] for column in self.columns)]

    @staticmethod
    def least() -> "Reductions":
        """For a standard body whose summary is not read. None of its inputs is empty."""
        return Reductions(_ANY_ENTRY._replace(extras=Extras(True, True, np.ones(1, np.float32))), 1)

    @staticmethod
    def asking_little(vocabulary: int, device: Device, whole: Ints) -> dict[str, Array]:
        """A head's inputs for these whole rows, and no summary that is read."""
        own = Reductions(_ANY_ENTRY, vocabulary) if device.isa else Reductions.least()
        return own.inputs | {"whole_rows": whole}

    def summary(
        self, maxima: Array, sums: Array, wanted: Array, ids: Array, best: Array, *extras: Array
    ) -> Summary:
        """From the graph's `outputs`."""
        at, summary = self._reading_of, self._entries.blank()
        if summary.row_extras is not None:
            summary.row_extras[:, CANDIDATES] = wanted[len(at) :].reshape(len(at), -1)
            for column, values in zip(self.columns, extras, strict=True):
                summary.row_extras[:, column] = (
                    values[: len(at)] if column == RANK else values[at, 0]
                )
        found = Summary(maxima[at, 0], sums[at, 0], wanted[: len(at)], ids[at], best[at])
        summary.put(slice(None), found, ids.shape[1])
        return summary[: self._count]


class Reducer(ABC):
    @abstractmethod
    def take(self, logits: OrtValue, rows: Ints) -> Floats: ...

    @abstractmethod
    def summarise(self, logits: OrtValue, entries: Entries) -> Summary:
        """As `summary.summarise` does."""

    def run(self, logits: OrtValue, whole: Ints, entries: Entries) -> tuple[Floats, Summary]:
        return self.take(logits, whole), self.summarise(logits, entries)


def make_reducer(device: Device, dtype: str) -> Reducer:
    return _GraphReducer(device, dtype) if device.profile.reduce_in_graph else _RowReducer(device)


def in_parts(entries: Entries, parts: Iterable[Summary]) -> Summary:
    """From the summaries of consecutive parts of them."""
    whole, start = entries.blank(), 0
    for part in parts:
        whole.put(slice(start, start := start + len(part.row_max)), part, part.top_ids.shape[1])
    return whole


class _RowReducer(Reducer):
    """One row at a time, on the host, so that its bits do not depend on the other rows."""

    def __init__(self, device: Device) -> None:
        self._threads = device.threads

    def take(self, logits: OrtValue, rows: Ints) -> Floats:
        return np.asarray(_matrix(logits)[rows], np.float32)

    def summarise(self, logits: OrtValue, entries: Entries) -> Summary:
        return summarise(_matrix(logits), entries, self._threads)


def _matrix(logits: OrtValue) -> Array:
    """A view."""
    return np.asarray(logits.numpy()).reshape(-1, logits.shape()[-1])


class _GraphReducer(Reducer):
    def __init__(self, device: Device, dtype: str) -> None:
        from logitree_nodes.graphs import reducer_graphs  # It takes a second to import.

        @cache
        def summariser(vocabulary: int, every_row: bool, *outputs: str) -> Session:
            graph = reducer_graphs.summarise(dtype, vocabulary, outputs, every_row=every_row)
            return Session(graph.to_bytes(), device)

        @cache
        def taker(vocabulary: int) -> Session:
            return Session(reducer_graphs.take(dtype, vocabulary).to_bytes(), device)

        self._taker, self._summariser, self._block = taker, summariser, reducer_graphs.BLOCK
        self._budget = device.profile.logits_bytes

    def take(self, logits: OrtValue, rows: Ints) -> Floats:
        if not len(rows):
            return np.empty((0, logits.shape()[-1]), np.float32)
        inputs = {"logits": logits, "whole_rows": rows}
        return self._taker(logits.shape()[-1]).run(inputs, "taken")[0]

    def summarise(self, logits: OrtValue, entries: Entries) -> Summary:
        vocabulary, top = logits.shape()[-1], int(entries.tops.max(initial=1))
        # The search for the top few takes some copies of their blocks.
        most = max(self._budget // max(4 * vocabulary, 32 * min(top * self._block, vocabulary)), 1)
        most = max(most // 4, 1) if entries.extras.bits else most  # They take copies of whole rows.
        most = max(most // (1 + entries.extras.ranks * entries.candidate_count), 1)
        parts = [Reductions(entries, vocabulary)] if len(entries.rows) else []
        if parts and max(len(parts[0].inputs[x]) for x in ("reading_rows", "ranked")) > most:
            cuts = (slice(at, at + most) for at in range(0, len(entries.rows), most))
            parts = [Reductions(entries.part(cut), vocabulary) for cut in cuts]
        return in_parts(entries, (self._summary(logits, part) for part in parts))

    def _summary(self, logits: OrtValue, reductions: Reductions) -> Summary:
        *rows, vocabulary = logits.shape()
        inputs, temperatures = reductions.inputs, reductions.inputs["temperatures"]
        every_row = len(temperatures) == math.prod(rows) and bool((temperatures == 1).all())
        more = {
            "logits": logits,
            "temperatures": temperatures.clip(_FLOAT32.tiny, _FLOAT32.max).astype(np.float32),
            "top_blocks": np.minimum(inputs["top"], -(-vocabulary // self._block)),
        }
        session = self._summariser(vocabulary, every_row, *reductions.outputs)
        most, sums, wanted, ids, best, *extras = session.run(inputs | more, *reductions.outputs)
        order = np.lexsort((ids, np.where(np.isnan(best), np.inf, -best)))
        ids, best = (np.take_along_axis(x, order, axis=1) for x in (ids, best))
        return reductions.summary(most, sums, wanted, ids, best, *extras)
