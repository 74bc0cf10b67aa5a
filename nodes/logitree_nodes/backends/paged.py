"""The `Backend` of a model in 16 bits, whose attention reads pages.

A pass is laid out while the one before it runs. Then there is one wait: that one's results are
fetched, this one's inputs are uploaded, and all of its calls are queued.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from logitree_nodes.backends import fusing
from logitree_nodes.backends.device import Device
from logitree_nodes.backends.memory import Memory, no_room
from logitree_nodes.backends.paged_pool import PagedPool
from logitree_nodes.backends.pages import Pages
from logitree_nodes.backends.reducer import Reduction, make_reducer
from logitree_nodes.backends.segments import StatePool, parents, segments
from logitree_nodes.backends.session import Call, View, in_place
from logitree_nodes.engine.backend import Reading, Results, Run, Work
from logitree_nodes.graphs.paged.attention import attention, flash_page_tokens
from logitree_nodes.runtime import digests
from logitree_nodes.runtime.arrays import Floats
from logitree_nodes.runtime.card import GRAPH_FILES, HEAD_FILE, TRUNK_FILE, Card
from logitree_nodes.runtime.node import ModelError
from logitree_nodes.scoring.summary import Entries, Summary

_STANDARD_QUERIES = 64  # New tokens in one sequence. The standard body holds all their scores.


@dataclass
class _Pass:
    work: Work
    steps: list[Call | Reduction]
    trunks: list[Call]
    heads: list[tuple[Call, Reduction]]
    outcome: list[tuple[Floats, Summary]] | Exception | None = None


class PagedBackend:
    """A weight of 0 does not stop a NaN value, so a pass that makes one is repeated, with each
    token as a sequence of its own."""

    def __init__(self, folder: Path, card: Card, device: Device) -> None:
        if card.precision == "bfloat16" and device.kind == "webgpu":
            raise ModelError("WebGPU has no bfloat16: use --precision float16")
        digests.check(folder, *GRAPH_FILES)
        self._device, self._memory, self._vocabulary = device, Memory(device), card.vocabulary
        self._page_tokens = device.plan.page_tokens or flash_page_tokens(card.head_size)
        self._trunk, fused = fusing.load(folder / TRUNK_FILE, device, self._page_tokens)
        self._head, _ = fusing.load(folder / HEAD_FILE, device, self._page_tokens)
        self._most_queries = device.plan.most_queries
        if attention.name not in fused:
            self._most_queries = min(self._most_queries, _STANDARD_QUERIES)
        self._pool = PagedPool(folder, self._trunk, card, device, self._page_tokens)
        self._states = StatePool(self._trunk)
        self.state_bytes, self.most_slots = self._states.row_bytes, self._pool.most_slots
        self._reducer = make_reducer(device, "float32")
        self._running: _Pass | None = None
        self.overlaps, self.slot_bytes = device.plan.overlaps, self._pool.slot_bytes
        self.head_rows = max(device.plan.logits_bytes // (4 * card.vocabulary), 1)

    def pool_bytes(self, slots: int) -> int:
        return self._pool.size(slots)

    def allocate(self, slots: int, states: int) -> None:
        try:
            self._pool.allocate(self._memory, slots)
            self._pool.tensors |= self._states.allocate(self._memory, states)
            self._logits = self._memory.zeros((self.head_rows, self._vocabulary), "float32")
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise no_room(
                self._device, self.pool_bytes(slots) + states * self.state_bytes, error
            ) from None
        self._pages = Pages(slots, self._pool.pages(slots), self._page_tokens, in_order=states > 0)
        # A GPU loads or compiles its kernels at their first use.
        zero, one = np.zeros(1, np.int64), np.ones(1, np.int64)
        reading = Reading(zero, list, zero, Entries(zero, zero, np.ones(1), one))
        list(self.start(Work([Run(zero, zero)], zero, [reading])))

    def start(self, work: Work) -> Results:
        with self._trusting_pages():
            started = self._prepare(work, self._most_queries)
            if not self._end():
                started = self._prepare(work, self._most_queries)
            self._queue(started)
        self._running = started
        return self._results(started)

    def _results(self, started: _Pass) -> Results:
        if started is self._running:
            self._end()
        if isinstance(started.outcome, Exception):
            raise started.outcome
        yield from started.outcome or ()

    def _end(self) -> bool:
        """Waits for the running pass. Tells whether the pages are as they were planned to be."""
        running, self._running = self._running, None
        if not running:
            return True
        try:
            if self.overlaps:
                self._memory.wait()
            if not any(np.isnan(call.fetch()[0]).any() for call in running.trunks):
                running.outcome = _fetch(running)
                return True
            self._pages.forget()
            self._queue(again := self._prepare(running.work, 1))
            running.outcome = _fetch(again)
        except Exception as error:
            running.outcome = error
        self._pages.forget()
        return False

    @contextmanager
    def _trusting_pages(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._pages.forget()
            raise

    def _prepare(self, work: Work, most_queries: int) -> _Pass:
        prepared, pool = _Pass(work, [], [], []), self._pool
        before = parents(work.runs) if self.state_bytes else {}
        for wave in self._pages.plan(work.runs, work.ids, most_queries) if work.runs else ():
            inputs = wave.inputs | pool.tensors
            if before:
                inputs["segments"] = segments(wave.saves.slots, before, work.states)
            trunk = self._trunk.call(inputs, "checksum", into=in_place(pool.tensors))
            prepared.steps += [*pool.loading(wave.loads), trunk, *pool.saving(wave.saves)]
            prepared.trunks.append(trunk)
        for slots, _, whole, entries in work.readings:
            logits = View(self._logits, (len(slots), self._vocabulary))
            head = self._head.call(
                {"slots": slots} | pool.tensors, "means", into={"logits": logits}
            )
            prepared.heads.append(calls := (head, self._reducer.call(logits, whole, entries)))
            prepared.steps += calls
        return prepared

    def _queue(self, prepared: _Pass) -> None:
        for step in prepared.steps:
            step.upload()
        for step in prepared.steps:
            step.start()


def _fetch(ended: _Pass) -> list[tuple[Floats, Summary]]:
    results = []
    for reading, (head, reduction) in zip(ended.work.readings, ended.heads, strict=True):
        [means], (logits, summary) = head.fetch(), reduction.fetch()
        own = means[reading.entries.rows]
        for field in summary.row_max[:, None], summary.target_logits[:, None], summary.top_logits:
            field += own
        results.append((logits + means[reading.whole], summary))
    return results
