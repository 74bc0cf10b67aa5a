"""Orders take turns to fill a pass."""

from collections import deque
from itertools import filterfalse, islice, zip_longest
from typing import NamedTuple

from logitree_nodes.engine.admission import Admission, capacity
from logitree_nodes.engine.backend import Backend
from logitree_nodes.engine.forward import ForwardPass
from logitree_nodes.engine.job import Order
from logitree_nodes.engine.states import States

LONGEST_SHORT_ORDER = 1024  # The pool keeps room for three times this.


class _Started(NamedTuple):
    forward: ForwardPass
    served: list[Order]
    last_of: list[Order]  # These need no later pass.


class Scheduler:
    """A pass is settled once it has started, since the back end runs passes in order.

    So the next one can be prepared while it runs. If it fails after all, its orders start over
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
        short = min(pass_tokens, LONGEST_SHORT_ORDER)
        slots, states = capacity(context, cache_slots, short), None
        if backend.state_bytes:
            # So the states along a text take no more room than its slots.
            states = States(slots, cache_states, backend.state_bytes // backend.slot_bytes)
        backend.allocate(slots, states.rows if states else 0)
        self._admission = Admission(
            context=context, cache_slots=cache_slots, short=short, states=states
        )
        self._turns: deque[Order] = deque()
        self._served: list[Order] = []
        self._after_large = False
        self._running: deque[_Started] = deque()

    def add(self, order: Order) -> None:
        self._admission.add(order)

    def step(self) -> bool:
        """Start a pass and end one, and tell whether any order is left.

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
        forward = ForwardPass(self._backend, self._admission.ledger, self._pass_tokens)
        served: list[Order] = []
        try:
            while turns and not forward.full and _may_join(turns[0], served):
                served.append(order := turns.popleft())
                if not order.reply.done():
                    self._offer(order, forward)
            forward.start()
        except Exception as error:
            self._turns.extendleft(reversed(brief))
            self._take_back([_Started(forward, served, [])], error)
            return
        self._turns.extendleft(reversed(brief))
        self._admission.settle(served)
        self._served = [order for order in served if order.jobs]
        self._after_large = any(order.most_tokens > self._pass_tokens for order in self._served)
        if served:
            self._running.append(_Started(forward, served, [o for o in served if not o.jobs]))

    def _end_pass(self) -> None:
        oldest = self._running.popleft()
        try:
            oldest.forward.hand_out()
        except Exception as error:
            self._take_back([oldest, *self._running], error)
            self._running.clear()
            return
        for order in oldest.last_of:
            order.finish()

    def _line_up(self) -> tuple[deque[Order], deque[Order]]:
        """The orders that the next pass is filled from, and those that go before the others."""
        arrived = self._admission.admit()
        brief = deque(filter(self._goes_first, arrived))
        # The last pass's orders queue behind those that arrived while it ran.
        self._turns.extend([*filterfalse(self._goes_first, arrived), *self._served])
        self._served = []
        return brief or self._turns, brief

    def _goes_first(self, order: Order) -> bool:
        """After a large order's pass, brief ones get their own, and do not sit through another."""
        return self._after_large and order.most_tokens <= self._pass_tokens // 4

    def _offer(self, order: Order, forward: ForwardPass) -> None:
        size = forward.size
        for job, after in zip_longest(order.jobs, islice(order.jobs, 1, None)):
            if forward.full or not self._admission.start(job):
                break
            forward.take(job, order, after)
        order.passes += forward.size > size

    def _take_back(self, passes: list[_Started], error: Exception) -> None:
        """The first of these has failed. If several orders shared it, each is tried alone."""
        for started in reversed(passes):
            started.forward.undo()
        suspects = passes[0].served
        if len(suspects) == 1:
            suspects[0].reply.fail(error)
        for order in suspects:
            order.alone = True
        orders = dict.fromkeys(order for started in passes for order in started.served)
        self._turns = deque(filterfalse(orders.__contains__, self._turns))
        self._served = list(filterfalse(orders.__contains__, self._served))
        self._admission.start_over(orders)


def _may_join(order: Order, served: list[Order]) -> bool:
    return not served or not (order.alone or served[0].alone)
