"""A radix tree that gives each distinct prefix token one slot of the pool."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from logitree_nodes.runtime.arrays import Ints


class Scope(NamedTuple):
    """Sequences share slots only within one scope."""

    salt: bytes = b""
    owner: object = None  # With an owner, nothing is kept once it is released.
    offset: int = 0  # The position of the first token.


@dataclass(eq=False)
class _Edge:
    tokens: Ints
    slots: Ints
    scope: Scope
    parent: "_Edge | None"
    children: dict[tuple[Scope, int], "_Edge"] = field(default_factory=dict)
    holders: int = 0

    @property
    def key(self) -> tuple[Scope, int]:
        return self.scope, int(self.tokens[0])


@dataclass(frozen=True)
class Path:
    """A sequence's slots in position order. They stay its own until it is released."""

    slots: Ints
    matched: int  # How many were in the tree already. The others hold stale values.
    tip: _Edge


def shared_length(first: Ints, second: Ints) -> int:
    differs = first[: len(second)] != second[: len(first)]
    return int(differs.argmax()) if differs.any() else len(differs)


class Tree:
    """Stores slot numbers, never tensors, and evicts the least recently released."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._root = _Edge(np.empty(0, np.int64), np.empty(0, np.int64), Scope(), None)
        # A stack, so that the pool's pages are touched only as far as they are needed.
        self._free = np.arange(capacity, dtype=np.int64)[::-1].copy()
        self._free_count = capacity
        # Edges that nobody holds, oldest first. Release walks from tip to root, so an edge comes
        # after all of its children, and the first edge is always a leaf.
        self._kept: OrderedDict[_Edge, None] = OrderedDict()
        self._unwanted: OrderedDict[_Edge, None] = OrderedDict()
        self._idle_count = self._owned_count = 0

    @property
    def used(self) -> int:
        return self._capacity - self._free_count

    def acquire(self, tokens: Ints, scope: Scope, spare: int = 0) -> Path | None:
        """Hold a slot for every token, unless that would leave fewer than `spare` to be had."""
        edges = self._match(tokens, scope)
        matched = sum(len(edge.tokens) for edge in edges)
        missing = len(tokens) - matched
        own_idle = sum(len(edge.tokens) for edge in edges if not edge.holders)
        if missing + spare > self._free_count + self._idle_count - own_idle:
            return None
        self._hold(edges)
        if missing:
            parent = edges[-1] if edges else self._root
            leaf = _Edge(tokens[matched:].copy(), self._take(missing), scope, parent, holders=1)
            parent.children[leaf.key] = leaf
            self._owned_count += 0 if scope.owner is None else missing
            edges.append(leaf)
        return self._path(edges, matched)

    def hold_prefix(self, tokens: Ints, scope: Scope) -> Path:
        """Hold as much of the tokens as the tree has."""
        self._hold(edges := self._match(tokens, scope))
        return self._path(edges, sum(len(edge.tokens) for edge in edges))

    def release(self, *paths: Path) -> None:
        for edge in (path.tip for path in paths):
            while parent := edge.parent:
                edge.holders -= 1
                if not edge.holders:
                    self._idle(edge)[edge] = None
                    self._idle_count += len(edge.slots)
                self._join(parent, edge)
                edge = parent

    def trim(self, limit: int) -> None:
        """Evict down to `limit` slots, as far as held paths allow. Owned slots do not count."""
        self._evict(self._unwanted, 0)
        self._evict(self._kept, limit + self._owned_count)

    def _hold(self, edges: list[_Edge]) -> None:
        for edge in edges:
            if not edge.holders:
                del self._idle(edge)[edge]
                self._idle_count -= len(edge.slots)
            edge.holders += 1

    def _take(self, count: int) -> Ints:
        self._evict(self._unwanted, self._capacity - count)
        self._evict(self._kept, self._capacity - count)
        self._free_count -= count
        return self._free[self._free_count : self._free_count + count][::-1].copy()

    def _path(self, edges: list[_Edge], matched: int) -> Path:
        edges = [self._root, *edges]
        return Path(np.concatenate([edge.slots for edge in edges]), matched, edges[-1])

    def _idle(self, edge: _Edge) -> OrderedDict[_Edge, None]:
        return self._kept if edge.scope.owner is None else self._unwanted

    def _match(self, tokens: Ints, scope: Scope) -> list[_Edge]:
        """The edges that spell the longest known prefix, the last one cut to end with it."""
        edges, edge, at = [], self._root, 0
        while at < len(tokens) and (child := edge.children.get((scope, int(tokens[at])))):
            shared = shared_length(tokens[at:], child.tokens)
            edge = child if shared == len(child.tokens) else self._split(edge, child, shared)
            edges.append(edge)
            at += shared
        return edges

    def _split(self, parent: _Edge, lower: _Edge, length: int) -> _Edge:
        """The old edge stays the lower half, since paths point to it as their tip."""
        upper = _Edge(
            lower.tokens[:length].copy(), lower.slots[:length].copy(), lower.scope, parent
        )
        lower.tokens, lower.slots, lower.parent = lower.tokens[length:], lower.slots[length:], upper
        parent.children[upper.key] = upper
        upper.children[lower.key] = lower
        upper.holders = lower.holders
        if not upper.holders:
            self._touch(upper)
        return upper

    def _join(self, parent: _Edge, upper: _Edge) -> None:
        """Undo a cut that no held path ends at, or a generation would leave an edge per token."""
        if not upper.holders or len(upper.children) != 1:
            return
        [lower] = upper.children.values()
        if lower.holders == upper.holders:
            lower.tokens = np.concatenate([upper.tokens, lower.tokens])
            lower.slots = np.concatenate([upper.slots, lower.slots])
            lower.parent, parent.children[upper.key] = parent, lower

    def _touch(self, edge: _Edge) -> None:
        """Make an idle edge the most recent, and keep its idle ancestors behind it."""
        while edge.parent and not edge.holders:
            self._idle(edge)[edge] = None
            self._idle(edge).move_to_end(edge)
            edge = edge.parent

    def _evict(self, idle: OrderedDict[_Edge, None], limit: int) -> None:
        while idle and self.used > limit:
            leaf = next(iter(idle))
            keep = max(len(leaf.slots) - (self.used - limit), 0)
            freed = leaf.slots[keep:]
            self._free[self._free_count : self._free_count + len(freed)] = freed[::-1]
            self._free_count += len(freed)
            self._idle_count -= len(freed)
            self._owned_count -= 0 if leaf.scope.owner is None else len(freed)
            if keep:
                leaf.tokens, leaf.slots = leaf.tokens[:keep].copy(), leaf.slots[:keep].copy()
            elif leaf.parent:
                del idle[leaf], leaf.parent.children[leaf.key]
