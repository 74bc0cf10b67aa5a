"""The batch of one forward pass: new tokens for the trunk, then scored rows for the head."""

from collections.abc import Iterable

import numpy as np

from logitree_nodes.engine.backend import Backend, ModelInput, Results, Run
from logitree_nodes.engine.kv_cache import KvCache
from logitree_nodes.engine.readings import Chunk, Wanted, chunks
from logitree_nodes.engine.sequence import Question, Seq, SeqGroup
from logitree_nodes.engine.states import StatesOfPass
from logitree_nodes.engine.strands import Placement, counting, place
from logitree_nodes.runtime.arrays import Ints

_USUAL_BUDGET = 1024
_LEAST_QUERIES = 4  # To read the keys for fewer takes as long.


class Batch:
    """Takes what fits of one sequence after another, then runs once.

    Others wait for it, so it takes fewer tokens where each attends to many: its cells, which are
    queries times keys, are at most those of its budget of tokens at twice that depth.
    """

    def __init__(self, backend: Backend, kv_cache: KvCache, budget: int) -> None:
        self._backend, self._kv_cache = backend, kv_cache
        self._tokens_left = self._rows_left = self._strands_left = budget
        self._cells_left = 2 * max(budget, _USUAL_BUDGET) ** 2
        self._states = StatesOfPass(kv_cache.states) if kv_cache.states else None
        self._runs: list[Run] = []
        self._ids: list[Ints] = []
        self._wanted: list[Wanted] = []
        self._before: list[tuple[Seq, int, int]] = []
        self._chunks: list[Chunk] = []
        self._asked_at = 0
        self._results: Results = iter(())

    @property
    def full(self) -> bool:
        left = min(self._tokens_left, self._rows_left, self._strands_left, self._cells_left)
        return left <= 0 or (self._states is not None and self._states.full)

    @property
    def size(self) -> int:
        """Grows whenever a sequence brings work for the model."""
        return len(self._runs) + len(self._wanted)

    def take(self, seq: Seq, group: SeqGroup, after: Seq | None) -> None:
        """`after` is the group's next sequence."""
        self._before.append((seq, seq.rows_read, seq.tokens_computed))
        placement = place(seq.strands, seq.paths)
        filled = self._take_tokens(seq, placement, group.forks(seq, after) if self._states else ())
        self._strands_left -= len(seq.paths)  # A sequence that is wholly cached still takes time.
        self._cells_left -= seq.length
        self._take_rows(seq, placement, filled)

    def start(self) -> None:
        if self.size:
            self._chunks = list(chunks(self._wanted, self._backend.head_rows))
            self._asked_at = self._kv_cache.clock
            ids = np.concatenate([np.empty(0, np.int64), *self._ids])
            readings = [chunk.reading() for chunk in self._chunks]
            states = self._states.rows if self._states else {}
            self._results = self._backend.start(ModelInput(self._runs, ids, readings, states))

    def hand_out(self) -> None:
        """Waits for the back end."""
        for chunk, (logits, summary) in zip(self._chunks, self._results, strict=True):
            chunk.hand_out(logits, summary, self._kv_cache, self._asked_at)

    def undo(self) -> None:
        """After a failure, so that nothing later trusts the slots that this pass was to fill."""
        for run in self._runs:
            self._kv_cache.clear(run.path[run.positions])
        for seq, *progress in self._before:
            seq.rows_read, seq.tokens_computed = progress

    def _take_tokens(self, seq: Seq, placement: Placement, forks: Iterable[int]) -> int:
        """Tells how many of the sequence's first tokens will be filled after this pass."""
        if not len(empty := placement.empty(self._kv_cache.filled)):
            return seq.length
        if self._states:
            empty = self._states.resume(seq, placement.slots, empty.item(0))
        taken = empty[: self._spend(empty)]
        if self._states and not self._states.take(seq, placement.slots, taken, forks):
            return empty.item(0)
        self._runs += placement.runs(taken)
        self._ids.append(seq.tokens[taken])
        self._kv_cache.filled[placement.slots[taken]] = True  # So that later sequences share them.
        seq.tokens_computed += len(taken)
        return empty.item(len(taken)) if len(taken) < len(empty) else seq.length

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

    def _take_rows(self, seq: Seq, placement: Placement, filled: int) -> None:
        slots = placement.slots[seq.first_row + seq.rows_read : filled]
        entries = counting(seq.rows_read, end := seq.rows_read + len(slots))
        if isinstance(question := seq.output, Question) and question.wanted is not None:
            wanted = question.wanted[entries]
            entries, slots = entries[wanted], slots[wanted]
        if isinstance(question, Question) and self._kv_cache.has_summary(slots):
            known = self._kv_cache.answers(slots, question.targets[entries], question)
            if known.any():
                kept = self._kv_cache.summaries.take(slots[known])
                question.summary.put(entries[known], kept, question.top)
                entries, slots = entries[~known], slots[~known]
        if len(slots) > (room := self._rows_left):
            end, entries, slots = entries.item(room), entries[:room], slots[:room]
        if len(slots):
            self._wanted.append(Wanted(seq, placement, entries, slots))
            self._rows_left -= len(slots)
        seq.rows_read = end
