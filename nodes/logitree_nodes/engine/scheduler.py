"""Continuous batching: groups of sequences take turns to fill the batch of each forward pass."""

from collections import deque
from itertools import filterfalse, islice, zip_longest
from typing import NamedTuple

from logitree_nodes.engine.admission import Admission, capacity
from logitree_nodes.engine.backend import Backend
from logitree_nodes.engine.batch import Batch
from logitree_nodes.engine.sequence import SeqGroup
from logitree_nodes.engine.states import States

LONGEST_SHORT_GROUP = 1024  # The pool keeps room for three times this.


class _Started(NamedTuple):
    batch: Batch
    served: list[SeqGroup]
    last_of: list[SeqGroup]  # These need no later pass.


class Scheduler:
    """A pass is settled once it has started, since the back end runs passes in order.

    So the next one can be prepared while it runs. If it fails after all, its groups start over
    from what they had before it, and so do those of the next, which may have trusted its slots.
    """

    def __init__(
        self,
        backend: Backend,
        *,
        context: int,
        cache_slots: int,
        pass_tokens: int,
        cache_states: int = 0,
    ) -> None:
        self._backend, self._pass_tokens, self._cache_slots = backend, pass_tokens, cache_slots
        short = min(pass_tokens, LONGEST_SHORT_GROUP)
        slots, states = capacity(context, cache_slots, short), None
        if backend.state_bytes:
            # So the states along a text take no more room than its slots.
            states = States(slots, cache_states, backend.state_bytes // backend.slot_bytes)
        backend.allocate(slots, states.rows if states else 0)
        self._admission = Admission(
            context=context, cache_slots=cache_slots, short=short, states=states
        )
        self._turns: deque[SeqGroup] = deque()
        self._served: list[SeqGroup] = []
        self._after_large = False
        self._running: deque[_Started] = deque()

    def add(self, group: SeqGroup) -> None:
        self._admission.add(group)

    def step(self) -> bool:
        """Start a pass and end one, and tell whether any group is left.

        If the back end overlaps, the one that ends is that of the step before.
        """
        is_due = bool(self._running) or not self._backend.overlaps
        self._start_pass()
        if is_due and self._running:
            self._end_pass()
        return bool(self._running) or not self._admission.idle

    def readings(self) -> dict[str, float]:
        return {"cache_tokens": self._admission.used, "cache_capacity_tokens": self._cache_slots}

    def _start_pass(self) -> None:
        turns, brief = self._line_up()
        batch = Batch(self._backend, self._admission.kv_cache, self._pass_tokens)
        served: list[SeqGroup] = []
        try:
            while turns and not batch.full and _may_join(turns[0], served):
                served.append(group := turns.popleft())
                if not group.reply.done():
                    self._offer(group, batch)
            batch.start()
        except Exception as error:
            self._turns.extendleft(reversed(brief))
            self._take_back([_Started(batch, served, [])], error)
            return
        self._turns.extendleft(reversed(brief))
        self._admission.settle(served)
        self._served = [group for group in served if group.seqs]
        self._after_large = any(group.most_tokens > self._pass_tokens for group in self._served)
        if served:
            self._running.append(_Started(batch, served, [x for x in served if not x.seqs]))

    def _end_pass(self) -> None:
        oldest = self._running.popleft()
        try:
            oldest.batch.hand_out()
        except Exception as error:
            self._take_back([oldest, *self._running], error)
            self._running.clear()
            return
        for group in oldest.last_of:
            group.finish()

    def _line_up(self) -> tuple[deque[SeqGroup], deque[SeqGroup]]:
        """The groups that the next pass is filled from, and those that go before the others."""
        waiting = [*self._turns, *self._admission.admit()]
        brief = deque(filter(self._goes_first, waiting))
        # The last pass's groups queue behind those that arrived while it ran.
        self._turns = deque([*filterfalse(self._goes_first, waiting), *self._served])
        self._served = []
        return brief or self._turns, brief

    def _goes_first(self, group: SeqGroup) -> bool:
        """After a large group's pass, brief ones get their own, and do not sit through another."""
        return self._after_large and group.most_tokens <= self._pass_tokens // 4

    def _offer(self, group: SeqGroup, batch: Batch) -> None:
        for seq, after in zip_longest(group.seqs, islice(group.seqs, 1, None)):
            if batch.full or not self._admission.start(seq):
                break
            batch.take(seq, group, after)

    def _take_back(self, passes: list[_Started], error: Exception) -> None:
        """The first of these has failed. If several groups shared it, each is tried alone."""
        for started in reversed(passes):
            started.batch.undo()
        suspects = passes[0].served
        if len(suspects) == 1:
            suspects[0].reply.fail(error)
        for group in suspects:
            group.alone = True
        groups = dict.fromkeys(group for started in passes for group in started.served)
        self._turns = deque(filterfalse(groups.__contains__, self._turns))
        self._served = list(filterfalse(groups.__contains__, self._served))
        self._admission.start_over(groups)


def _may_join(group: SeqGroup, served: list[SeqGroup]) -> bool:
    return not served or not (group.alone or served[0].alone)
