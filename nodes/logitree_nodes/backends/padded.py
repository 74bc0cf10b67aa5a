"""Fills padded batches for an `Export`. Orders take turns, as on the packed path."""

from collections import deque
from functools import partial
from typing import NamedTuple

import numpy as np
from onnxruntime import OrtValue

from logitree_nodes.backends.export import Export
from logitree_nodes.engine.job import Job, Order, Question
from logitree_nodes.engine.tree import shared_length
from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.node import together

_SHORT = 16  # Sequences up to this long are batched whatever padding that takes.


class _Row(NamedTuple):
    """One sequence to feed, and the jobs that are prefixes of it."""

    order: Order
    tokens: Ints
    jobs: list[Job]


class PaddedScheduler:
    def __init__(self, export: Export, *, pass_tokens: int) -> None:
        self._export = export
        self._budget = min(pass_tokens, 4 * export.head_rows)  # Every token gets a row of logits.
        self._turns: deque[deque[_Row]] = deque()
        self._served: list[deque[_Row]] = []

    def add(self, order: Order) -> None:
        self._turns.append(_rows(order))

    def step(self) -> bool:
        """Run one batch, and tell whether any order is left."""
        # The last batch's orders queue behind those that arrived while it ran.
        waiting = [rows for rows in (*self._turns, *self._served) if not rows[0].order.reply.done()]
        self._turns, self._served, batch = deque(), [], list[_Row]()
        for rows in waiting:
            before = len(batch)
            while rows and self._fits(rows[0], batch):
                batch.append(rows.popleft())
            if rows:
                (self._served if len(batch) > before else self._turns).append(rows)
        if batch:
            together(partial(self._run, batch), list(dict.fromkeys(row.order for row in batch)))
        return bool(self._turns or self._served)

    def readings(self) -> dict[str, float]:
        return {}

    def _fits(self, row: _Row, batch: list[_Row]) -> bool:
        """The first row sets the width. No other may be wider, or be mostly padding."""
        if not batch:
            return True
        export = self._export
        width, own = (export.fixed_width or max(len(x.tokens), _SHORT) for x in (batch[0], row))
        room = export.fixed_batch or self._budget // width
        return len(batch) < room and 0.75 * width < own <= width

    def _run(self, batch: list[_Row], orders: list[Order]) -> None:
        chosen = set(orders)
        batch = [row for row in batch if row.order in chosen]
        logits = self._export.logits([row.tokens for row in batch])
        for at, row in enumerate(batch):
            for job in row.jobs:
                self._read(job, logits, at * logits.shape()[1])
            row.jobs[0].tokens_computed = len(row.tokens)
        for order in orders:
            order.passes += 1
            order.pop_finished()
            if not order.jobs:
                order.finish()

    def _read(self, job: Job, logits: OrtValue, start: int) -> None:
        reducer, limit = self._export.reducer, self._export.head_rows
        rows = start + np.arange(job.first_row, job.length)
        output, wanted = job.output, np.arange(len(rows))
        if isinstance(output, Question) and output.wanted is not None:
            wanted = wanted[output.wanted]
        for part in (wanted[at : at + limit] for at in range(0, len(wanted), limit)):
            if isinstance(output, Question):
                entries = output.entries(rows[part], output.targets[part])
                output.summary.put(part, reducer.summarise(logits, entries), output.top)
            else:
                output[part] = reducer.take(logits, rows[part])
        job.rows_read = len(rows)


def _rows(order: Order) -> deque[_Row]:
    """Longest first. An order's jobs are sorted, so one that starts another comes just before."""
    rows: list[_Row] = []
    for job in reversed(order.jobs):
        same_scope = rows and rows[-1].jobs[0].scope == job.scope
        if same_scope and shared_length(job.tokens, rows[-1].tokens) == job.length:
            rows[-1].jobs.append(job)
        else:
            rows.append(_Row(order, job.tokens, [job]))
    return deque(sorted(rows, key=lambda row: -len(row.tokens)))
