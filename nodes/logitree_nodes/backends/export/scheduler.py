"""Fills padded batches for an `Export`. Groups take turns, as on the packed path."""

from collections import deque
from functools import partial
from typing import NamedTuple

import numpy as np
from onnxruntime import OrtValue

from logitree_nodes.backends.export.model import Export
from logitree_nodes.engine.sequence import Question, Seq, SeqGroup
from logitree_nodes.runtime.arrays import Ints
from logitree_nodes.runtime.node import together

_SHORT = 16  # Sequences up to this long are batched whatever padding that takes.


class _Row(NamedTuple):
    """One sequence to feed, and the sequences that are prefixes of it."""

    group: SeqGroup
    tokens: Ints
    seqs: list[Seq]


class PaddedScheduler:
    def __init__(self, export: Export, *, pass_tokens: int) -> None:
        self._export = export
        self._budget = min(pass_tokens, 4 * export.head_rows)  # Every token gets a row of logits.
        self._turns: deque[deque[_Row]] = deque()
        self._served: list[deque[_Row]] = []

    def add(self, group: SeqGroup) -> None:
        self._turns.append(_rows(group))

    def step(self) -> bool:
        """Run one batch, and tell whether any group is left."""
        # The last batch's groups queue behind those that arrived while it ran.
        waiting = [rows for rows in (*self._turns, *self._served) if not rows[0].group.reply.done()]
        self._turns, self._served, batch = deque(), [], list[_Row]()
        for rows in waiting:
            before = len(batch)
            while rows and self._fits(rows[0], batch):
                batch.append(rows.popleft())
            if rows:
                (self._served if len(batch) > before else self._turns).append(rows)
        if batch:
            together(partial(self._run, batch), list(dict.fromkeys(row.group for row in batch)))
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

    def _run(self, batch: list[_Row], groups: list[SeqGroup]) -> None:
        chosen = set(groups)
        batch = [row for row in batch if row.group in chosen]
        logits = self._export.logits([row.tokens for row in batch])
        for at, row in enumerate(batch):
            for seq in row.seqs:
                self._read(seq, logits, at * logits.shape()[1])
            row.seqs[0].tokens_computed = len(row.tokens)
        for group in groups:
            group.passes += 1
            group.pop_finished()
            if not group.seqs:
                group.finish()

    def _read(self, seq: Seq, logits: OrtValue, start: int) -> None:
        reducer, limit = self._export.reducer, self._export.head_rows
        output, rows = seq.output, start + np.arange(seq.read_to, seq.length)
        for first in seq.places:
            wanted = np.arange(seq.count)
            if isinstance(output, Question) and output.wanted is not None:
                wanted = wanted[output.wanted[first + wanted]]
            for part in (wanted[at : at + limit] for at in range(0, len(wanted), limit)):
                if isinstance(output, Question):
                    summary = reducer.summarise(logits, output.entries(rows[part], first + part))
                    output.summaries.put(first + part, summary, output.top)
                else:
                    output[part] = reducer.take(logits, rows[part])
        seq.read_to = seq.length


def _rows(group: SeqGroup) -> deque[_Row]:
    """Longest first. A group is sorted, so a sequence that starts another comes just before it."""
    rows: list[_Row] = []
    for seq in reversed(group.seqs):
        same_scope = rows and rows[-1].seqs[0].scope == seq.scope
        if same_scope and np.array_equal(seq.tokens, rows[-1].tokens[: seq.length]):
            rows[-1].seqs.append(seq)
        else:
            rows.append(_Row(group, seq.tokens, [seq]))
    return deque(sorted(rows, key=lambda row: -len(row.tokens)))
