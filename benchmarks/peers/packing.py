"""Packs sorted requests into prefix trees, so that a peer computes what they share only once."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from os.path import commonprefix

Pair = tuple[list[int], list[int]]


@dataclass
class Pack:
    """Its cells are the `kept` first ones of the last path of the pack before, and then `ids`."""

    kept: int
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    paths: list[list[int]] = field(default_factory=list)  # Each distinct input's cells.
    reads: list[tuple[int, int, int]] = field(default_factory=list)  # Index in ids, target, pair.

    @property
    def rows(self) -> list[int]:
        """The indexes in `ids` that need logits."""
        return sorted({row for row, _, _ in self.reads})


def packs(pairs: list[Pair], tokens: float = inf, paths: float = inf) -> Iterator[Pack]:
    """A pack ends once it has that many tokens or paths."""
    pack, path, last = Pack(0), [], []
    for at, (prompt, continuation) in sorted(enumerate(pairs), key=lambda entry: entry[1]):
        ids, first_row = prompt + continuation[:-1], len(prompt) - 1
        shared = len(commonprefix([last, ids]))
        is_full = len(pack.ids) >= tokens or len(pack.paths) >= paths
        if pack.ids and ((is_full and ids != last) or first_row < pack.kept):
            yield pack
            shared = min(shared, first_row)
            pack, path = Pack(shared), list(range(shared))
        if ids != last or not pack.ids:
            start = pack.kept + len(pack.ids)
            path = [*path[:shared], *range(start, start + len(ids) - shared)]
            pack.ids += ids[shared:]
            pack.positions += range(shared, len(ids))
            pack.paths.append(path)
        scored = zip(path[first_row:], continuation, strict=True)
        pack.reads += [(cell - pack.kept, target, at) for cell, target in scored]
        last = ids
    yield pack
