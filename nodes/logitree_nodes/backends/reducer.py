"""Reads logits where they lie. Their last axis is the vocabulary, and the others count as rows."""

from typing import Protocol

import numpy as np
from onnxruntime import OrtValue

from logitree_nodes.backends.device import Device
from logitree_nodes.backends.session import Session
from logitree_nodes.runtime.arrays import Array, Floats, Ints
from logitree_nodes.scoring.summary import SUMMARY_NAMES, Entries, Summary, summarise

_ANY_ENTRY = Entries(np.array([0]), np.array([0]), np.array([1.0]), np.array([1]))


class Reductions:
    """Entries as a graph takes them: a row is reduced once for each temperature that reads it."""

    def __init__(self, entries: Entries, vocabulary: int) -> None:
        self._count = len(entries.rows)
        # A device need not take an empty tensor in each operator.
        rows, targets, temperatures, tops = entries if self._count else _ANY_ENTRY
        reductions, reading_of = np.unique([rows, temperatures], axis=1, return_inverse=True)
        self._reading_of, self._top = reading_of.ravel(), int(tops.max())  # numpy 2.0 adds an axis.
        self.inputs: dict[str, Array] = {
            "reading_rows": reductions[0].astype(np.int64),
            "temperatures": reductions[1][:, None],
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


class Reducer(Protocol):
    def take(self, logits: OrtValue, rows: Ints) -> Floats:
        """Some rows, on the host."""

    def summarise(self, logits: OrtValue, entries: Entries) -> Summary:
        """As `summary.summarise`."""


def make_reducer(device: Device, dtype: str) -> Reducer:
    return _GraphReducer(device, dtype) if device.plan.reduce_in_graph else _RowReducer(device)


class _RowReducer:
    """One row at a time, on the host, so that its bits do not depend on the other rows."""

    def __init__(self, device: Device) -> None:
        self._threads = device.threads

    def take(self, logits: OrtValue, rows: Ints) -> Floats:
        return np.asarray(_matrix(logits)[rows], np.float32)

    def summarise(self, logits: OrtValue, entries: Entries) -> Summary:
        return summarise(_matrix(logits), *entries, self._threads)


class _GraphReducer:
    def __init__(self, device: Device, dtype: str) -> None:
        from logitree_nodes.graphs import reducer_graphs  # It takes a second to import.

        self._taker = Session(reducer_graphs.take(dtype).to_bytes(), device)
        self._summariser = Session(reducer_graphs.summarise(dtype).to_bytes(), device)

    def take(self, logits: OrtValue, rows: Ints) -> Floats:
        return self._taker.run({"logits": logits, "whole_rows": rows}, "taken")[0]

    def summarise(self, logits: OrtValue, entries: Entries) -> Summary:
        reductions = Reductions(entries, logits.shape()[-1])
        inputs = {"logits": logits, **reductions.inputs}
        return reductions.summary(*self._summariser.run(inputs, *SUMMARY_NAMES))


def _matrix(logits: OrtValue) -> Floats:
    array: Floats = logits.numpy()  # A view.
    return array.reshape(-1, array.shape[-1])
