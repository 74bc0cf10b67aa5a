"""Shares the pool's slots between groups, so that none gets stuck or loses its prefix."""

from collections.abc import Collection, Sequence
from itertools import takewhile

from logitree_nodes.engine.kv_cache import KvCache
from logitree_nodes.engine.leases import Leases
from logitree_nodes.engine.radix_tree import Path, RadixTree, Scope
from logitree_nodes.engine.sequence import Seq, SeqGroup
from logitree_nodes.engine.states import States


def capacity(context: int, cache_slots: int, short: int) -> int:
    # A full context fits beside the room that is left for short groups, and beside those
    # that went past the line, whose running sequences count as both held and reserved.
    return cache_slots + context + 3 * short


class Admission:
    """A group is admitted once it can hold its stem, with room reserved for its longest branch.

    From then on it can always run its next sequence, and it always holds what that one shares with
    those before. Groups wait in line, but a pass's worth of short ones may go past the line.
    """

    def __init__(
        self, *, context: int, cache_slots: int, short: int, states: States | None
    ) -> None:
        self.kv_cache = KvCache(slots := capacity(context, cache_slots, short), states)
        self._tree = RadixTree(slots, on_evict=self.kv_cache.clear)
        self._leases = Leases(self._tree)
        self._cache_slots, self._short = cache_slots, short
        self._line: list[SeqGroup] = []
        self._stems: dict[SeqGroup, Path] = {}
        self._reserved = 0

    @property
    def idle(self) -> bool:
        return not (self._line or self._stems)

    @property
    def used(self) -> int:
        return self._tree.used

    def add(self, group: SeqGroup) -> None:
        self._line.append(group)

    def admit(self) -> list[SeqGroup]:
        self._leases.expire()
        admitted, waiting = [], list[SeqGroup]()
        short_room = self._short - sum(x.longest for x in self._stems if x.longest <= self._short)
        for group in self._line:
            if group.reply.done():
                continue
            has_room = group.longest <= short_room
            if (has_room or not waiting) and self._enter(group, has_room):
                admitted.append(group)
                short_room -= group.longest if group.longest <= self._short else 0
            else:
                waiting.append(group)
        self._line = waiting
        return admitted

    def start(self, seq: Seq) -> bool:
        """Never fails between passes. Within one, a group may run ahead while there is room."""
        if seq.paths:
            return True
        if len(strands := seq.strands) == 1:
            seq.paths = (path,) if (path := self._acquire(strands[0].keys, seq.scope)) else ()
            return bool(path)
        cached = self._hold_prefixes(seq)  # Or room for one strand could evict the next.
        paths: list[Path] = []
        for strand in strands:
            if not (path := self._acquire(strand.keys, strand.scope)):
                self._tree.release(*paths)
                break
            paths.append(path)
        else:
            seq.paths = tuple(paths)
        self._tree.release(*cached)
        return bool(seq.paths)

    def settle(self, groups: Sequence[SeqGroup]) -> None:
        """After a pass: let go of what these groups have finished, and start what comes next."""
        prefixes = []
        for group in groups:
            finished = group.pop_finished()
            if group.seqs:
                prefixes += self._hold_prefixes(group.seqs[0])
            for seq in finished:
                self._let_go(seq)
            if not group.seqs:
                self._leave(group)
        for group in groups:
            if group.seqs:
                self.start(group.seqs[0])
        self._tree.release(*prefixes)
        self._tree.trim(self._cache_slots)

    def start_over(self, groups: Collection[SeqGroup]) -> None:
        """After a failure: these go to the head of the line, with every sequence that is not done.

        Nothing is trimmed before they are admitted again, so they find what they had computed.
        """
        for group in groups:
            for seq in takewhile(lambda seq: seq.paths, group.seqs):
                self._let_go(seq)
            if group in self._stems:
                self._leave(group)
            group.reopen()
        self._line = [*groups, *(group for group in self._line if group not in groups)]

    def _leave(self, group: SeqGroup) -> None:
        self._tree.release(self._stems.pop(group))
        self._reserved -= group.branch

    def _hold_prefixes(self, seq: Seq) -> list[Path]:
        return [self._tree.hold_prefix(strand.keys, strand.scope) for strand in seq.strands]

    def _let_go(self, seq: Seq) -> None:
        paths, seq.paths = seq.paths, ()
        if paths and seq.lease:
            self._leases.renew(seq.lease, paths)
        elif paths:
            self._tree.release(*paths)

    def _enter(self, group: SeqGroup, has_room: bool) -> bool:
        """Every long group has left room for the short ones, which therefore need no check."""
        spare = self._reserved + group.branch + (self._short if group.longest > self._short else 0)
        if stem := self._acquire(group.stem, group.seqs[0].scope, 0 if has_room else spare):
            self._stems[group] = stem
            self._reserved += group.branch
            self.start(group.seqs[0])
        return stem is not None

    def _acquire(self, tokens: bytes, scope: Scope, spare: int = 0) -> Path | None:
        path = self._tree.acquire(tokens, scope, spare)
        while not path and self._leases.end_oldest():
            path = self._tree.acquire(tokens, scope, spare)
        return path
