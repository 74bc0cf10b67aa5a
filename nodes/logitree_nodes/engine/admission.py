"""Shares the pool's slots between orders, so that none gets stuck or loses its prefix."""

from collections.abc import Collection, Sequence
from itertools import takewhile

from logitree_nodes.engine.job import Job, Order
from logitree_nodes.engine.leases import Leases
from logitree_nodes.engine.ledger import Ledger
from logitree_nodes.engine.states import States
from logitree_nodes.engine.tree import Path, Scope, Tree
from logitree_nodes.runtime.arrays import Ints


def capacity(context: int, cache_slots: int, short: int) -> int:
    # A full context fits beside the room that is left for short orders, and beside those
    # that went past the line, whose running jobs count as both held and reserved.
    return cache_slots + context + 3 * short


class Admission:
    """An order is admitted once it can hold its stem, with room reserved for its longest branch.

    From then on it can always run its next job, and it always holds what that job shares with
    the ones before. Orders wait in line, but a pass's worth of short ones may go past the line.
    """

    def __init__(
        self, *, context: int, cache_slots: int, short: int, states: States | None
    ) -> None:
        self.ledger = Ledger(slots := capacity(context, cache_slots, short), states)
        self._tree = Tree(slots, on_evict=self.ledger.clear)
        self._leases = Leases(self._tree)
        self._cache_slots, self._short = cache_slots, short
        self._line: list[Order] = []
        self._stems: dict[Order, Path] = {}
        self._reserved = 0

    @property
    def idle(self) -> bool:
        return not (self._line or self._stems)

    @property
    def used(self) -> int:
        return self._tree.used

    def add(self, order: Order) -> None:
        self._line.append(order)

    def admit(self) -> list[Order]:
        self._leases.expire()
        admitted, waiting = [], list[Order]()
        short_room = self._short - sum(o.longest for o in self._stems if o.longest <= self._short)
        for order in self._line:
            if order.reply.done():
                continue
            if (not waiting or order.longest <= short_room) and self._enter(order):
                admitted.append(order)
                short_room -= order.longest if order.longest <= self._short else 0
            else:
                waiting.append(order)
        self._line = waiting
        return admitted

    def start(self, job: Job) -> bool:
        """Never fails between passes. Within one, an order may run ahead while there is room."""
        if job.paths:
            return True
        # Or room for one strand could be made by evicting the next.
        cached = self._hold_prefixes(job) if len(strands := job.strands) > 1 else None
        paths: list[Path] = []
        for strand in strands:
            if not (path := self._acquire(strand.keys, strand.scope)):
                self._tree.release(*paths)
                break
            paths.append(path)
        else:
            job.paths = tuple(paths)
        if cached:
            self._tree.release(*cached)
        return bool(job.paths)

    def settle(self, orders: Sequence[Order]) -> None:
        """After a pass: let go of what these orders have finished, and start their next jobs."""
        prefixes = []
        for order in orders:
            finished = order.pop_finished()
            if order.jobs:
                prefixes += self._hold_prefixes(order.jobs[0])
            for job in finished:
                self._let_go(job)
            if not order.jobs:
                self._leave(order)
        for order in orders:
            if order.jobs:
                self.start(order.jobs[0])
        self._tree.release(*prefixes)
        self._tree.trim(self._cache_slots)

    def start_over(self, orders: Collection[Order]) -> None:
        """After a failure: these go to the head of the line, with every job that is not done.

        Nothing is trimmed before they are admitted again, so they find what they had computed.
        """
        for order in orders:
            for job in takewhile(lambda job: job.paths, order.jobs):
                self._let_go(job)
            if order in self._stems:
                self._leave(order)
            order.reopen()
        self._line = [*orders, *(order for order in self._line if order not in orders)]

    def _leave(self, order: Order) -> None:
        self._tree.release(self._stems.pop(order))
        self._reserved -= order.branch

    def _hold_prefixes(self, job: Job) -> list[Path]:
        return [self._tree.hold_prefix(strand.keys, strand.scope) for strand in job.strands]

    def _let_go(self, job: Job) -> None:
        paths, job.paths = job.paths, ()
        if paths and job.lease:
            self._leases.renew(job.lease, paths)
        elif paths:
            self._tree.release(*paths)

    def _enter(self, order: Order) -> bool:
        spare = self._reserved + order.branch + (self._short if order.longest > self._short else 0)
        if stem := self._acquire(order.stem, order.jobs[0].scope, spare):
            self._stems[order] = stem
            self._reserved += order.branch
            self.start(order.jobs[0])
        return stem is not None

    def _acquire(self, tokens: Ints, scope: Scope, spare: int = 0) -> Path | None:
        path = self._tree.acquire(tokens, scope, spare)
        while not path and self._leases.end_oldest():
            path = self._tree.acquire(tokens, scope, spare)
        return path
