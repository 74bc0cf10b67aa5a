"""Reads logits where they lie. Their last axis is the vocabulary, and the others count as rows."""

import math
from abc import ABC, abstractmethod
from functools import cache
from typing import Protocol

import numpy as np

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.session import Call, Session, Tensor
from logitree_nodes.runtime.arrays import Array, Floats, Ints
from logitree_nodes.scoring.summary import (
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
_NO_ENTRIES = _ANY_ENTRY.part(slice(0))
_EXTRA_NAMES = {MOMENT: "row_moment", RANK: "target_ranks", START_SUM: "marked_sum"}
_FLOAT32 = np.finfo(np.float32)


class Reductions:
    """Entries as a graph takes them: a row is reduced once for each temperature that reads it."""

    def __init__(self, entries: Entries, vocabulary: int) -> None:
        self._count = len(entries.rows)
        # A device need not take an empty tensor in each operator.
        rows, targets, temperatures, tops, extras = entries if self._count else _ANY_ENTRY
        readings, self._reading_of = np.unique(rows + 1j * temperatures, return_inverse=True)
        self._top, starts = int(tops.max()), extras.word_starts
        self.inputs: dict[str, Array] = {
            "reading_rows": readings.real.astype(np.int64),
            "temperatures": readings.imag[:, None],
            "top": np.array([min(self._top, vocabulary)]),
            "places": np.stack([self._reading_of, targets], axis=1),
            "ranked": np.arange(len(rows) * extras.ranks),
            "spreads": np.array([int(has_spread := extras.moments or starts is not None)]),
            "marks": np.empty((0, vocabulary), np.float32) if starts is None else starts[None],
        }
        wanted = {MOMENT: has_spread, RANK: extras.ranks, START_SUM: starts is not None}
        self._columns = [column for column in EXTRAS if wanted[column]]
        self.outputs = [*SUMMARY_NAMES, *(_EXTRA_NAMES[column] for column in self._columns)]

    @staticmethod
    def least() -> "Reductions":
        """For a standard body whose summary is not read. None of its inputs is empty."""
        return Reductions(_ANY_ENTRY._replace(extras=Extras(True, True, np.ones(1, np.float32))), 1)

    def summary(
        self, maxima: Array, sums: Array, wanted: Array, ids: Array, best: Array, *extras: Array
    ) -> Summary:
        """From the graph's `outputs`."""
        at, summary = self._reading_of, Summary.blank(wanted.shape, self._top, bool(extras))
        if summary.row_extras is not None:
            for column, values in zip(self._columns, extras, strict=True):
                summary.row_extras[:, column] = values if column == RANK else values[at, 0]
        found = Summary(maxima[at, 0], sums[at, 0], wanted, ids[at], best[at])
        summary.put(slice(None), found, ids.shape[1])
        return summary[: self._count]


class Reduction(Protocol):
    """Has the steps of a `Call`. Once it has started, the logits may be overwritten."""

    def upload(self) -> None: ...

    def start(self) -> None: ...

    def fetch(self) -> tuple[Floats, Summary]: ...


class Reducer(ABC):
    @abstractmethod
    def call(self, logits: Tensor, whole: Ints, entries: Entries) -> Reduction:
        """For some rows whole, and for what `summary.summarise` gives."""

    def run(self, logits: Tensor, whole: Ints, entries: Entries) -> tuple[Floats, Summary]:
        reduction = self.call(logits, whole, entries)
        reduction.upload()
        reduction.start()
        return reduction.fetch()

    def take(self, logits: Tensor, rows: Ints) -> Floats:
        return self.run(logits, rows, _NO_ENTRIES)[0]

    def summarise(self, logits: Tensor, entries: Entries) -> Summary:
        return self.run(logits, _NO_ENTRIES.rows, entries)[1]


def make_reducer(device: Device, dtype: str) -> Reducer:
    return _GraphReducer(device, dtype) if device.plan.reduce_in_graph else _RowReducer(device)


class _RowReducer(Reducer):
    """One row at a time, on the host, so that its bits do not depend on the other rows."""

    def __init__(self, device: Device) -> None:
        self._threads = device.threads

    def call(self, logits: Tensor, whole: Ints, entries: Entries) -> Reduction:
        return _OnHost(logits, whole, entries, self._threads)


class _OnHost:
    def __init__(self, logits: Tensor, whole: Ints, entries: Entries, threads: int) -> None:
        self._logits, self._whole, self._entries, self._threads = logits, whole, entries, threads

    def upload(self) -> None:
        pass

    def start(self) -> None:
        rows = self._logits.numpy().reshape(-1, self._logits.shape()[-1])  # A view.
        summary = summarise(rows, self._entries, self._threads)
        self._results = np.asarray(rows[self._whole], np.float32), summary

    def fetch(self) -> tuple[Floats, Summary]:
        return self._results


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
        self._budget = device.plan.logits_bytes

    def call(self, logits: Tensor, whole: Ints, entries: Entries) -> Reduction:
        vocabulary, top = logits.shape()[-1], int(entries.tops.max(initial=1))
        # The search for the top few takes some copies of their blocks, in doubles.
        most = max(self._budget // max(4 * vocabulary, 32 * min(top * self._block, vocabulary)), 1)
        most = max(most // 4, 1) if entries.extras.bits else most  # They take copies of whole rows.
        whole_call = Reductions(entries, vocabulary)
        parts = [(slice(None), whole_call)] if len(entries.rows) else []
        if max(len(whole_call.inputs[name]) for name in ("reading_rows", "ranked")) > most:
            cuts = (slice(at, at + most) for at in range(0, len(entries.rows), most))
            parts = [(cut, Reductions(entries.part(cut), vocabulary)) for cut in cuts]
        blank = Summary.blank(entries.rows.shape, top, bool(entries.extras.bits))
        asked: dict[str, Array | Tensor] = {"logits": logits, "whole_rows": whole}
        return _InGraphs(
            self._taker(vocabulary).call(asked, "taken") if len(whole) else None,
            [(cut, part, self._summarising(logits, part)) for cut, part in parts],
            (np.empty((0, vocabulary), np.float32), blank),
        )

    def _summarising(self, logits: Tensor, reductions: Reductions) -> Call:
        *rows, vocabulary = logits.shape()
        inputs, temperatures = reductions.inputs, reductions.inputs["temperatures"]
        every_row = len(temperatures) == math.prod(rows) and bool((temperatures == 1).all())
        more: dict[str, Array | Tensor] = {
            "logits": logits,
            "temperatures": temperatures.clip(_FLOAT32.tiny, _FLOAT32.max).astype(np.float32),
            "top_blocks": np.minimum(inputs["top"], -(-vocabulary // self._block)),
        }
        session = self._summariser(vocabulary, every_row, *reductions.outputs)
        return session.call(inputs | more, *reductions.outputs)


class _InGraphs:
    def __init__(
        self,
        taking: Call | None,
        parts: list[tuple[slice, Reductions, Call]],
        blanks: tuple[Floats, Summary],
    ) -> None:
        self._taking, self._parts, self._blanks = taking, parts, blanks
        self._calls = [call for call in (taking, *(part[2] for part in parts)) if call]

    def upload(self) -> None:
        for call in self._calls:
            call.upload()

    def start(self) -> None:
        for call in self._calls:
            call.start()

    def fetch(self) -> tuple[Floats, Summary]:
        no_rows, summary = self._blanks
        for cut, reductions, call in self._parts:
            found = reductions.summary(*call.fetch())
            summary.put(cut, found, found.top_ids.shape[1])
        return self._taking.fetch()[0] if self._taking else no_rows, summary
