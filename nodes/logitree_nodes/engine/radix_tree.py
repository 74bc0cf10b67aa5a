"""The prefix cache: a radix tree that gives each distinct prefix token one slot of the KV cache."""

from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from logitree_nodes.runtime.arrays import Ints

_INT64 = np.dtype(np.int64)
ID_BYTES = _INT64.itemsize


class Scope(NamedTuple):
    """Sequences share slots only within one scope."""

    salt: bytes = b""
    owner: object = None  # With an owner, nothing is kept once it is released.
    offset: int = 0  # The first token's row in a model's tables of positions.


@dataclass(eq=False, slots=True)
class _Edge:
    """Most are short, and Python cuts and compares those several times as fast as numpy."""

    tokens: bytes  # As int64.
    slots: "array[int]"
    scope: Scope
    parent: "_Edge | None"
    children: dict[tuple[Scope, bytes], "_Edge"] = field(default_factory=dict)
    holders: int = 0

    @property
    def key(self) -> tuple[Scope, bytes]:
        return self.scope, self.tokens[:ID_BYTES]

    def cut(self, start: int, stop: int) -> tuple[bytes, "array[int]"]:
        return self.tokens[start * ID_BYTES : stop * ID_BYTES], self.slots[start:stop]


@dataclass(eq=False, slots=True)
class Path:
    """A sequence's slots in position order. They stay its own until it is released."""

    slots: Ints
    matched: int  # How many were in the tree already.
    tip: _Edge


def shared_length(first: bytes, second: bytes, start: int = 0) -> int:
    """In ids, from the byte `start` of the first on."""
    if not (count := min(len(first) - start, len(second)) // ID_BYTES):
        return 0
    differ = np.frombuffer(first, _INT64, count, start) != np.frombuffer(second, _INT64, count)
    return at if differ.item(at := int(differ.argmax())) else count


class RadixTree:
    """Stores slot numbers, never tensors, and evicts the least recently released."""

    def __init__(self, capacity: int, on_evict: Callable[[Ints], None] = lambda _: None) -> None:
        self._capacity, self._on_evict = capacity, on_evict
        self._root = _Edge(b"", array("q"), Scope(), None)
        # A stack from `used` on, so that it and the pool's pages grow only as far as needed.
        self._free = array("q")
        self.used = 0
        # Edges that nobody holds, oldest first. Release walks from tip to root, so an edge comes
        # after all of its children, and the first edge is always a leaf.
        self._kept: OrderedDict[_Edge, None] = OrderedDict()
        self._unwanted: OrderedDict[_Edge, None] = OrderedDict()
        self._idle_count = self._owned_count = 0

    def acquire(self, tokens: bytes, scope: Scope, spare: int = 0) -> Path | None:
        """Hold a slot for every token, unless that would leave fewer than `spare` to be had."""
        edges, matched = self._match(tokens, scope)
        missing = len(tokens) // ID_BYTES - matched
        if (lacking := self.used + missing + spare - self._capacity) > 0:
            own_idle = sum(len(edge.slots) for edge in edges if not edge.holders)
            if lacking > self._idle_count - own_idle:
                return None
        self._hold(edges)
        if missing:
            leaf = _Edge(tokens[matched * ID_BYTES :], self._take(missing), scope, edges[-1], {}, 1)
            edges[-1].children[leaf.key] = leaf
            self._owned_count += 0 if scope.owner is None else missing
            edges.append(leaf)
        return _path(edges, matched)

    def hold_prefix(self, tokens: bytes, scope: Scope) -> Path:
        """Hold as much of the tokens as the tree has."""
        edges, matched = self._match(tokens, scope)
        self._hold(edges)
        return _path(edges, matched)

    def release(self, *paths: Path) -> None:
        for path in paths:
            edge = path.tip
            while parent := edge.parent:
                edge.holders -= 1
                if not edge.holders:
                    self._idle(edge)[edge] = None
                    self._idle_count += len(edge.slots)
                elif len(edge.children) == 1:
                    self._join(parent, edge)
                edge = parent

    def trim(self, limit: int) -> None:
        """Evict down to `limit` slots, as far as held paths allow. Owned slots do not count."""
        self._evict(self._unwanted, 0)
        self._evict(self._kept, limit + self._owned_count)

    def _hold(self, edges: list[_Edge]) -> None:
        for edge in edges[1:]:
            if not edge.holders:
                del self._idle(edge)[edge]
                self._idle_count -= len(edge.slots)
            edge.holders += 1

    def _take(self, count: int) -> "array[int]":
        if self.used > (limit := self._capacity - count):
            self._evict(self._unwanted, limit)
            self._evict(self._kept, limit)
        self.used += count
        if self.used > (known := len(self._free)):
            self._free.frombytes(np.arange(known, self.used, dtype=_INT64).tobytes())
        return self._free[self.used - count : self.used]

    def _idle(self, edge: _Edge) -> OrderedDict[_Edge, None]:
        return self._kept if edge.scope.owner is None else self._unwanted

    def _match(self, tokens: bytes, scope: Scope) -> tuple[list[_Edge], int]:
        """The root, the edges of the longest known prefix, cut to end with it, and its length."""
        edges, at = [edge := self._root], 0
        while child := edge.children.get((scope, tokens[at : at + ID_BYTES])):
            if not tokens.startswith(child.tokens, at):
                child = self._split(edge, child, shared_length(tokens, child.tokens, at))
            edges.append(edge := child)
            at += len(edge.tokens)
        return edges, at // ID_BYTES

    def _split(self, parent: _Edge, lower: _Edge, length: int) -> _Edge:
        """The old edge stays the lower half, since paths point to it as their tip."""
        upper = _Edge(*lower.cut(0, length), lower.scope, parent)
        (lower.tokens, lower.slots), lower.parent = lower.cut(length, len(lower.slots)), upper
        parent.children[upper.key] = upper
        upper.children[lower.key] = lower
        upper.holders = lower.holders
        if not upper.holders:
            self._touch(upper)
        return upper

    def _join(self, parent: _Edge, upper: _Edge) -> None:
        """Undo a cut that no held path ends at, or a generation would leave an edge per token."""
        [lower] = upper.children.values()
        if lower.holders == upper.holders:
            lower.tokens, lower.slots = upper.tokens + lower.tokens, upper.slots + lower.slots
            lower.parent, parent.children[upper.key] = parent, lower

    def _touch(self, edge: _Edge) -> None:
        """Make an idle edge the most recent, and keep its idle ancestors behind it."""
        while edge.parent and not edge.holders:
            self._idle(edge)[edge] = None
            self._idle(edge).move_to_end(edge)
            edge = edge.parent

    def _evict(self, idle: OrderedDict[_Edge, None], limit: int) -> None:
        before = self.used
        while idle and (used := self.used) > limit:
            leaf = next(iter(idle))
            freed = leaf.slots
            if (keep := len(freed) - (used - limit)) > 0:
                (leaf.tokens, leaf.slots), freed = leaf.cut(0, keep), freed[keep:]
            elif leaf.parent:
                del idle[leaf], leaf.parent.children[leaf.key]
            self.used -= len(freed)
            self._free[self.used : used] = freed
        if count := before - self.used:
            self._idle_count -= count
            self._owned_count -= count if idle is self._unwanted else 0
            evicted = _view(self._free)[self.used : before]
            evicted.sort()  # Or in time every path would be scattered over the whole pool.
            self._on_evict(evicted.copy())  # The stack cannot grow while a view of it lives.


def _path(edges: list[_Edge], matched: int) -> Path:
    return Path(_view(b"".join([edge.slots for edge in edges])), matched, edges[-1])


def _view(packed: "array[int] | bytes") -> Ints:
    return np.frombuffer(packed, _INT64)
