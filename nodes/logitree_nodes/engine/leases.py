"""Keeps a sequence in the pool between the calls that extend it, whatever the cache's size."""

import time

from logitree_nodes.engine.radix_tree import Path, RadixTree

SECONDS = 10.0


class Leases:
    """A lease is a favour: it ends when it is not renewed, or when a sequence needs the room."""

    def __init__(self, tree: RadixTree) -> None:
        self._tree = tree
        self._held: dict[bytes, tuple[tuple[Path, ...], float]] = {}  # Oldest first.

    def renew(self, name: bytes, paths: tuple[Path, ...]) -> None:
        """Takes over the hold on `paths`."""
        self._end(name)
        self._held[name] = paths, time.monotonic() + SECONDS

    def expire(self) -> None:
        now = time.monotonic()
        for name in [name for name, (_, ends) in self._held.items() if ends < now]:
            self._end(name)

    def end_oldest(self) -> bool:
        """Tells whether there was one."""
        return bool(self._held) and self._end(next(iter(self._held)))

    def _end(self, name: bytes) -> bool:
        if lease := self._held.pop(name, None):
            self._tree.release(*lease[0])
        return lease is not None
