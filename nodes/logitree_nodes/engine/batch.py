"""The batch of one forward pass: new tokens for the trunk, then scored rows for the head."""

from collections.abc import Iterable

import numpy as np

from logitree_nodes.engine import readings
from logitree_nodes.engine.backend import Backend, ModelInput, Results, Run
from logitree_nodes.engine.kv_cache import KvCache
from logitree_nodes.engine.sequence import Seq, SeqGroup
from logitree_nodes.engine.states import StatesOfPass
from logitree_nodes.engine.strands import Placement, place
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
        self._ids = [np.empty(0, np.int64)]
        self._wanted: list[readings.Wanted] = []
        self._before: list[tuple[Seq, int, int]] = []
        self._groups: list[SeqGroup] = []  # Of each that is wanted.
        self._computing: set[SeqGroup] = set()
        self._chunks: list[list[readings.Part]] = []
        self._asked_at = 0
        self._results: Results = iter(())

    @property
    def full(self) -> bool:
        left = min(self._tokens_left, self._rows_left, self._strands_left, self._cells_left)
        return left <= 0 or (self._states is not None and self._states.full)

    def take(self, seq: Seq, group: SeqGroup, after: Seq | None) -> None:
        """`after` is the group's next sequence."""
        self._before.append((seq, start := seq.read_to, computed := seq.tokens_computed))
        placement = place(seq.strands, seq.paths)
        filled = self._take_tokens(seq, placement, group.forks(seq, after) if self._states else ())
        self._strands_left -= len(seq.paths)  # A sequence that is wholly cached still takes time.
        self._cells_left -= seq.length
        if seq.tokens_computed > computed:
            self._computing.add(group)
        if filled > start:
            seq.read_to = min(filled, start + (self._rows_left // len(seq.places) or 1))
            self._rows_left -= (seq.read_to - start) * len(seq.places)
            self._wanted.append((seq, placement, start, seq.read_to))
            self._groups.append(group)

    def start(self) -> None:
        parts = list(readings.unanswered(self._wanted, kv_cache := self._kv_cache))
        for group in self._computing.union(map(self._groups.__getitem__, readings.owners(parts))):
            group.passes += 1
        if self._runs or parts:
            self._chunks = list(readings.chunks(parts, self._backend.head_rows))
            self._asked_at = kv_cache.clock
            asked = [readings.reading(chunk, self._wanted, kv_cache) for chunk in self._chunks]
            ids, states = np.concatenate(self._ids), self._states.rows if self._states else {}
            self._results = self._backend.start(ModelInput(self._runs, ids, asked, states))

    def hand_out(self) -> None:
        """Waits for the back end."""
        for chunk, (logits, summary) in zip(self._chunks, self._results, strict=True):
            readings.hand_out(chunk, logits, summary, self._kv_cache, self._asked_at)

    def undo(self) -> None:
        """After a failure, so that nothing later trusts the slots that this pass was to fill."""
        for run in self._runs:
            self._kv_cache.clear(run.path[run.positions])
        for seq, *progress in self._before:
            seq.read_to, seq.tokens_computed = progress

    def _take_tokens(self, seq: Seq, placement: Placement, forks: Iterable[int]) -> int:
        """Tells how many of the sequence's first tokens will be filled after this pass."""
        if not len(empty := placement.empty(self._kv_cache.filled)):
            return seq.length
        if self._states:
            empty = self._states.resume(seq, placement.slots, empty.item(0))
        taken, index = self._spend(empty)
        if self._states and not self._states.take(seq, placement.slots, taken, forks):
            return empty.item(0)
        self._runs += placement.runs(taken)
        self._ids.append(seq.tokens[index])
        self._kv_cache.filled[placement.slots[index]] = True  # So that later sequences share them.
        seq.tokens_computed += len(taken)
        return seq.length if taken is empty else empty.item(len(taken))

    def _spend(self, positions: Ints) -> tuple[Ints, Ints | slice]:
        """Those for which there is room, and the quickest index of them. Cells allow a few."""
        count, first, last = len(positions), positions.item(0), positions.item(-1)
        cells = count * (first + last) // 2  # If there is no gap between them.
        index: Ints | slice = slice(first, last + 1)
        if count > self._tokens_left or cells > self._cells_left or last - first >= count:
            sums = positions[: self._tokens_left].cumsum()
            fitting = max(int(sums.searchsorted(self._cells_left)) + 1, _LEAST_QUERIES)
            cells = sums.item((count := min(fitting, len(sums))) - 1)
            index = positions = positions if count == len(positions) else positions[:count]
        self._cells_left -= max(cells, _LEAST_QUERIES * first)
        self._tokens_left -= count
        return positions, index
