"""One forward pass: new tokens through the trunk, then scored rows through the head."""

from collections.abc import Iterable

import numpy as np

from logitree_nodes.engine.backend import Backend, Results, Run, Work
from logitree_nodes.engine.blocks import Placement, counting, place
from logitree_nodes.engine.job import Job, Order, Question
from logitree_nodes.engine.ledger import Ledger
from logitree_nodes.engine.readings import Chunk, Wanted, chunks
from logitree_nodes.engine.states import StatesOfPass
from logitree_nodes.runtime.arrays import Ints

_USUAL_BUDGET = 1024
_LEAST_QUERIES = 4  # To read the keys for fewer takes as long.


class ForwardPass:
    """Takes what fits of one job after another, then runs once.

    Others wait for it, so it takes fewer tokens where each attends to many: its cells, which are
    queries times keys, are at most those of its budget of tokens at twice that depth.
    """

    def __init__(self, backend: Backend, ledger: Ledger, budget: int) -> None:
        self._backend, self._ledger = backend, ledger
        self._tokens_left = self._rows_left = self._strands_left = budget
        self._cells_left = 2 * max(budget, _USUAL_BUDGET) ** 2
        self._states = StatesOfPass(ledger.states) if ledger.states else None
        self._runs: list[Run] = []
        self._ids: list[Ints] = []
        self._wanted: list[Wanted] = []
        self._before: list[tuple[Job, int, int]] = []
        self._chunks: list[Chunk] = []
        self._asked_at = 0
        self._results: Results = iter(())

    @property
    def full(self) -> bool:
        left = min(self._tokens_left, self._rows_left, self._strands_left, self._cells_left)
        return left <= 0 or (self._states is not None and self._states.full)

    @property
    def size(self) -> int:
        """Grows whenever a job brings work for the model."""
        return len(self._runs) + len(self._wanted)

    def take(self, job: Job, order: Order, after: Job | None) -> None:
        """`after` is the order's next job."""
        self._before.append((job, job.rows_read, job.tokens_computed))
        placement = place(job.strands, job.paths)
        filled = self._take_tokens(job, placement, order.forks(job, after) if self._states else ())
        self._strands_left -= len(job.paths)  # A job that is wholly cached still takes time.
        self._cells_left -= job.length
        self._take_rows(job, placement, filled)

    def start(self) -> None:
        if self.size:
            self._chunks = list(chunks(self._wanted, self._backend.head_rows))
            self._asked_at = self._ledger.clock
            ids = np.concatenate([np.empty(0, np.int64), *self._ids])
            readings = [chunk.reading() for chunk in self._chunks]
            states = self._states.rows if self._states else {}
            self._results = self._backend.start(Work(self._runs, ids, readings, states))

    def hand_out(self) -> None:
        """Waits for the back end."""
        for chunk, (logits, summary) in zip(self._chunks, self._results, strict=True):
            chunk.hand_out(logits, summary, self._ledger, self._asked_at)

    def undo(self) -> None:
        """After a failure, so that no later job trusts the slots that this pass was to fill."""
        for run in self._runs:
            self._ledger.clear(run.path[run.positions])
        for job, *progress in self._before:
            job.rows_read, job.tokens_computed = progress

    def _take_tokens(self, job: Job, placement: Placement, forks: Iterable[int]) -> int:
        """Tells how many of the job's first tokens will be filled after this pass."""
        if not len(empty := placement.empty(self._ledger.filled)):
            return job.length
        if self._states:
            empty = self._states.resume(job, placement.slots, empty.item(0))
        taken = empty[: self._spend(empty)]
        if self._states and not self._states.take(job, placement.slots, taken, forks):
            return empty.item(0)
        self._runs += placement.runs(taken)
        self._ids.append(job.tokens[taken])
        self._ledger.filled[placement.slots[taken]] = True  # So that later jobs share them.
        job.tokens_computed += len(taken)
        return empty.item(len(taken)) if len(taken) < len(empty) else job.length

    def _spend(self, positions: Ints) -> int:
        """Tells for how many of these tokens there is room. Cells allow a few at least."""
        count = min(len(positions), self._tokens_left)
        first, last = positions.item(0), positions.item(count - 1)
        cells = count * (first + last) // 2  # If there is no gap between them.
        if cells > self._cells_left or last - first >= count:
            sums = positions[:count].cumsum()
            count = min(max(int(sums.searchsorted(self._cells_left)) + 1, _LEAST_QUERIES), count)
            cells = sums.item(count - 1)
        self._cells_left -= max(cells, _LEAST_QUERIES * first)
        self._tokens_left -= count
        return count

    def _take_rows(self, job: Job, placement: Placement, filled: int) -> None:
        slots = placement.slots[job.first_row + job.rows_read : filled]
        entries = counting(job.rows_read, end := job.rows_read + len(slots))
        if isinstance(question := job.output, Question) and question.wanted is not None:
            wanted = question.wanted[entries]
            entries, slots = entries[wanted], slots[wanted]
        if isinstance(question, Question) and self._ledger.has_summary(slots):
            known = self._ledger.answers(slots, question.targets[entries], question)
            if known.any():
                kept = self._ledger.summaries.take(slots[known])
                question.summary.put(entries[known], kept, question.top)
                entries, slots = entries[~known], slots[~known]
        if len(slots) > (room := self._rows_left):
            end, entries, slots = entries.item(room), entries[:room], slots[:room]
        if len(slots):
            self._wanted.append(Wanted(job, placement, entries, slots))
            self._rows_left -= len(slots)
        job.rows_read = end
