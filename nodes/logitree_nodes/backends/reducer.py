"""Reads logits where they lie. Their last axis is the vocabulary, and the others count as rows."""

import math
from abc import ABC, abstractmethod
from functools import cache
from typing import Protocol

import numpy as np

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.session import Call, Session, Tensor
from logitree_nodes.runtime.arrays import Array, Floats, Ints
from logitree_nodes.scoring.summary import SUMMARY_NAMES, Entries, Summary, summarise

_ANY_ENTRY = Entries(np.array([0]), np.array([0]), np.array([1.0]), np.array([1]))
_NO_ENTRIES = Entries._make(column[:0] for column in _ANY_ENTRY)
_FLOAT32 = np.finfo(np.float32)


class Reductions:
    """Entries as a graph takes them: a row is reduced once for each temperature that reads it."""

    def __init__(self, entries: Entries, vocabulary: int) -> None:
        self._count = len(entries.rows)
        # A device need not take an empty tensor in each operator.
        rows, targets, temperatures, tops = entries if self._count else _ANY_ENTRY
        readings, self._reading_of = np.unique(rows + 1j * temperatures, return_inverse=True)
        self._top = int(tops.max())
        self.inputs: dict[str, Array] = {
            "reading_rows": readings.real.astype(np.int64),
            "temperatures": readings.imag[:, None],
            "top": np.array([min(self._top, vocabulary)]),
            "places": np.stack([self._reading_of, targets], axis=1),
        }

    @staticmethod
    def least() -> "Reductions":
        return Reductions(_ANY_ENTRY, 1)

    def summary(
        self, maxima: Array, sums: Array, wanted: Array, ids: Array, best: Array
    ) -> Summary:
        """From the graph's `SUMMARY_NAMES`."""
        at, summary = self._reading_of, Summary.blank(wanted.shape, self._top)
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
        summary = summarise(rows, *self._entries, self._threads)
        self._results = np.asarray(rows[self._whole], np.float32), summary

    def fetch(self) -> tuple[Floats, Summary]:
        return self._results


class _GraphReducer(Reducer):
    def __init__(self, device: Device, dtype: str) -> None:
        from logitree_nodes.graphs import reducer_graphs  # It takes a second to import.

        @cache
        def summariser(vocabulary: int, every_row: bool) -> Session:
            graph = reducer_graphs.summarise(dtype, vocabulary, every_row=every_row)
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
        whole_call = Reductions(entries, vocabulary)
        parts = [(slice(None), whole_call)] if len(entries.rows) else []
        if len(whole_call.inputs["reading_rows"]) > most:
            cuts = (slice(at, at + most) for at in range(0, len(entries.rows), most))
            parts = [
                (x, Reductions(Entries._make(y[x] for y in entries), vocabulary)) for x in cuts
            ]
        asked: dict[str, Array | Tensor] = {"logits": logits, "whole_rows": whole}
        return _InGraphs(
            self._taker(vocabulary).call(asked, "taken") if len(whole) else None,
            [(cut, part, self._summarising(logits, part)) for cut, part in parts],
            (np.empty((0, vocabulary), np.float32), Summary.blank(entries.rows.shape, top)),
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
        return self._summariser(vocabulary, every_row).call(inputs | more, *SUMMARY_NAMES)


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
