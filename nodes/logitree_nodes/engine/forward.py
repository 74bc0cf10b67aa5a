"""One forward pass: new tokens through the trunk, then scored rows through the head."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from logitree_nodes.engine.backend import Backend, Reading, Results, Run, Work
from logitree_nodes.engine.blocks import Placement
from logitree_nodes.engine.job import Job, Question
from logitree_nodes.engine.ledger import Ledger
from logitree_nodes.runtime.arrays import Floats, Ints
from logitree_nodes.scoring.summary import Entries, Summary

_NO_ENTRIES = Entries(np.empty(0, int), np.empty(0, int), np.empty(0, float), np.empty(0, int))
_USUAL_BUDGET = 1024
_LEAST_QUERIES = 4  # To read the keys for fewer takes as long.


class _Wanted(NamedTuple):
    """Some of the rows that a job wants."""

    job: Job
    entries: Ints  # Counted from the job's first row.
    slots: Ints


class ForwardPass:
    """Takes what fits of one job after another, then runs once.

    Others wait for it, so it takes fewer tokens where each attends to many: its cells, which are
    queries times keys, are at most those of its budget of tokens at twice that depth.
    """

    def __init__(self, backend: Backend, ledger: Ledger, budget: int) -> None:
        self._backend, self._ledger = backend, ledger
        self._tokens_left = self._rows_left = self._strands_left = budget
        self._cells_left = 2 * max(budget, _USUAL_BUDGET) ** 2
        self._runs: list[Run] = []
        self._ids: list[Ints] = []
        self._wanted: list[_Wanted] = []
        self._before: list[tuple[Job, int, int]] = []
        self._placements: dict[Job, Placement] = {}
        self._asked: list[list[_Wanted]] = []
        self._asked_at = 0
        self._results: Results = iter(())

    @property
    def full(self) -> bool:
        return min(self._tokens_left, self._rows_left, self._strands_left, self._cells_left) <= 0

    @property
    def size(self) -> int:
        """Grows whenever a job brings work for the model."""
        return len(self._runs) + len(self._wanted)

    def take(self, job: Job) -> None:
        self._before.append((job, job.rows_read, job.tokens_computed))
        self._placements[job] = placement = Placement(job.strands, [p.slots for p in job.paths])
        filled = self._take_tokens(job, placement)
        self._strands_left -= len(job.strands)  # A job that is wholly cached still takes time.
        self._cells_left -= job.length
        self._take_rows(job, placement.slots, filled)

    def _take_tokens(self, job: Job, placement: Placement) -> int:
        """Tells how many of the job's first tokens will be filled after this pass."""
        empty = np.flatnonzero(~self._ledger.filled[placement.slots])
        if len(job.strands) > 1:  # A block may stand twice, or start another.
            empty = np.sort(empty[np.unique(placement.slots[empty], return_index=True)[1]])
        count = self._spend_cells(empty[: self._tokens_left])
        taken, left = empty[:count], empty[count:]
        if len(taken):
            self._runs += placement.runs(taken)
            self._ids.append(job.tokens[taken])
            self._ledger.filled[placement.slots[taken]] = True  # So that later jobs share them.
            self._tokens_left -= len(taken)
            job.tokens_computed += len(taken)
        return int(left[0]) if len(left) else job.length

    def _spend_cells(self, positions: Ints) -> int:
        """Tells for how many of these tokens there were enough, which is a few at least."""
        if not len(positions):
            return 0
        cells = positions.cumsum()
        count = min(max(int(cells.searchsorted(self._cells_left)) + 1, _LEAST_QUERIES), len(cells))
        self._cells_left -= int(max(cells[count - 1], _LEAST_QUERIES * positions[0]))
        return count

    def _take_rows(self, job: Job, path: Ints, filled: int) -> None:
        entries = np.arange(job.rows_read, filled - job.first_row)
        slots, known = path[job.first_row + entries], np.zeros(len(entries), bool)
        if isinstance(question := job.output, Question):
            known = self._ledger.answers(slots, question.targets[entries], question)
            if known.any():
                kept = self._ledger.summaries[slots[known]]
                question.summary.put(entries[known], kept, question.top)
        unknown = np.flatnonzero(~known)
        taken, left = unknown[: self._rows_left], unknown[self._rows_left :]
        if len(taken):
            self._wanted.append(_Wanted(job, entries[taken], slots[taken]))
            self._rows_left -= len(taken)
        job.rows_read += int(left[0]) if len(left) else len(entries)

    def start(self) -> None:
        if self.size:
            self._asked, self._asked_at = list(self._chunks()), self._ledger.clock
            ids = np.concatenate([np.empty(0, np.int64), *self._ids])
            readings = list(map(self._reading, self._asked))
            self._results = self._backend.start(Work(self._runs, ids, readings))

    def hand_out(self) -> None:
        """Waits for the back end."""
        for chunk, (logits, summary) in zip(self._asked, self._results, strict=True):
            self._hand_out(chunk, logits, summary)

    def undo(self) -> None:
        """After a failure, so that no later job trusts the slots that this pass was to fill."""
        for run in self._runs:
            self._ledger.clear(run.path[run.positions])
        for job, *progress in self._before:
            job.rows_read, job.tokens_computed = progress

    def _chunks(self) -> Iterator[list[_Wanted]]:
        """The wanted rows, in chunks whose logits fit the device's budget."""
        limit = self._backend.head_rows
        chunk: list[_Wanted] = []
        room = limit
        for job, entries, slots in self._wanted:
            while len(entries):
                if not room:
                    yield chunk
                    chunk, room = [], limit
                count = min(room, len(entries))
                chunk.append(_Wanted(job, entries[:count], slots[:count]))
                entries, slots, room = entries[count:], slots[count:], room - count
        if chunk:
            yield chunk

    def _reading(self, chunk: list[_Wanted]) -> Reading:
        row_of: dict[int, int] = {}  # A slot that several jobs read is projected once.
        runs: list[Run] = []
        for job, entries, slots in chunk:
            new = []
            for entry, slot in zip(entries.tolist(), slots.tolist(), strict=True):
                if slot not in row_of:
                    row_of[slot] = len(row_of)
                    new.append(entry)
            if new:
                runs += self._placements[job].runs(job.first_row + np.array(new))
        parts, whole = [_NO_ENTRIES], []
        for job, entries, slots in chunk:
            rows = [row_of[slot] for slot in slots.tolist()]
            if isinstance(question := job.output, Question):
                targets = question.targets[entries]
                parts.append(question.options.entries(np.array(rows), targets, question.top))
            else:
                whole += rows
        joined = Entries(*map(np.concatenate, zip(*parts, strict=True)))
        return Reading(np.array(list(row_of)), lambda: runs, np.array(whole, np.int64), joined)

    def _hand_out(self, chunk: list[_Wanted], logits: Floats, summary: Summary) -> None:
        for job, entries, slots in chunk:
            if isinstance(question := job.output, Question):
                part, summary = summary[: len(entries)], summary[len(entries) :]
                question.summary.put(entries, part, question.top)
                self._ledger.keep(slots, question.targets[entries], question, part, self._asked_at)
            else:
                question[entries], logits = logits[: len(entries)], logits[len(entries) :]
