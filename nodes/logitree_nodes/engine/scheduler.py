"""Orders take turns to fill a pass."""

from collections import deque
from itertools import filterfalse

from logitree_nodes.engine.admission import Admission, capacity
from logitree_nodes.engine.backend import Backend
from logitree_nodes.engine.forward import ForwardPass
from logitree_nodes.engine.job import Order

_LONGEST_SHORT_ORDER = 1024  # The pool keeps room for three times this.


class Scheduler:
    def __init__(
        self, backend: Backend, *, context: int, cache_slots: int, pass_tokens: int
    ) -> None:
        self._backend, self._pass_tokens, self._cache_slots = backend, pass_tokens, cache_slots
        short = min(pass_tokens, _LONGEST_SHORT_ORDER)
        backend.allocate(capacity(context, cache_slots, short))
        self._admission = Admission(context=context, cache_slots=cache_slots, short=short)
        self._turns: deque[Order] = deque()
        self._served: list[Order] = []
        self._after_large = False

    def add(self, order: Order) -> None:
        self._admission.add(order)

    def step(self) -> bool:
        """Run one pass, and tell whether any order is left."""
        arrived = self._admission.admit()
        brief = deque(filter(self._goes_first, arrived))
        # The last pass's orders queue behind those that arrived while it ran.
        self._turns.extend([*filterfalse(self._goes_first, arrived), *self._served])
        served = self._pass(brief or self._turns)
        self._turns.extendleft(reversed(brief))
        self._admission.settle(served)
        self._served = [order for order in served if order.jobs]
        self._after_large = any(order.most_tokens > self._pass_tokens for order in self._served)
        for order in served:
            if not order.jobs:
                order.finish()
        return not self._admission.idle

    def readings(self) -> dict[str, float]:
        return {"cache_tokens": self._admission.used, "cache_capacity_tokens": self._cache_slots}

    def _goes_first(self, order: Order) -> bool:
        """After a large order's pass, brief ones get their own, and do not sit through another."""
        return self._after_large and order.most_tokens <= self._pass_tokens // 4

    def _pass(self, turns: deque[Order]) -> list[Order]:
        """Takes orders while there is room. If that fails, each is tried alone."""
        forward = ForwardPass(self._backend, self._admission.ledger, self._pass_tokens)
        served = []
        try:
            while turns and not forward.full:
                served.append(order := turns.popleft())
                if not order.reply.done():
                    self._offer(order, forward)
            forward.run()
            return served
        except Exception as error:
            forward.undo()
            if len(served) == 1:
                served[0].reply.fail(error)
                return served
        for order in served:  # Here, once the failure has let go of its memory.
            self._pass(deque([order]))
        return served

    def _offer(self, order: Order, forward: ForwardPass) -> None:
        size = forward.size
        for job in order.jobs:
            if forward.full or not self._admission.start(job):
                break
            forward.take(job)
        order.passes += forward.size > size
