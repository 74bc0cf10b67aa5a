"""Tells the kernels which tokens read which slots and states."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from logitree_nodes.backends.onnx import tiles as standard
from logitree_nodes.backends.onnx.segments import parents, segments
from logitree_nodes.engine.backend import Run
from logitree_nodes.runtime.arrays import Array, Ints

_TILES = "tiles."
_NONE = np.empty(0, np.int32)


class TileList(NamedTuple):
    """The input of one launch of attention: the tiles of the stretches that it is for."""

    lanes: int
    group: int
    moved: bool | None  # Whether they see keys that have moved. None if that makes no difference.
    fewest: int | None = None  # Of their tokens.
    below: int | None = None

    @property
    def name(self) -> str:
        return _TILES + msgspec.json.encode(self).decode()


@cache
def _tile_list(name: str) -> TileList:
    return msgspec.json.decode(name.removeprefix(_TILES), type=TileList)


class AttentionMetadata:
    """The inputs of a graph, each of which is made only if the graph has it."""

    def __init__(self, runs: Sequence[Run], states: Mapping[int, int] = {}) -> None:
        self._runs, self._states = runs, states
        self._counts = np.array([len(run.positions) for run in runs])
        self.positions = np.concatenate([run.positions for run in runs])
        self._lengths = self.positions[self._counts.cumsum() - 1] + 1
        self._starts = (self._lengths.cumsum() - self._lengths).repeat(self._counts)  # By token.
        ends = zip(runs, self._lengths.tolist(), strict=True)
        self.paths = np.concatenate([run.path[:end] for run, end in ends], dtype=np.int32)
        self.slots = self.paths[self._starts + self.positions].astype(np.int64)

    def inputs(self, names: Iterable[str], tiling: standard.Tiling | None) -> dict[str, Array]:
        """`tiling` is for attention's standard body, if the graph has that."""
        found: dict[str, Array] = {}
        for name in names:
            if name.startswith(_TILES):
                found[name] = self._tiles(_tile_list(name))
            elif hasattr(self, name):
                found[name] = getattr(self, name)
            elif name not in found:
                found |= standard.layout(self._runs, tiling)
        return {name: found[name] for name in names}

    @cached_property
    def offsets(self) -> Ints:
        return np.repeat([run.offset for run in self._runs], self._counts)

    @cached_property
    def shifts(self) -> Array:
        """Beside the paths."""
        if all(run.shifts is None for run in self._runs):
            return _NONE
        ends = zip(self._runs, self._lengths.tolist(), strict=True)
        each = [np.zeros(end, int) if x.shifts is None else x.shifts[:end] for x, end in ends]
        return np.concatenate(each, dtype=np.int32)

    @cached_property
    def segments(self) -> Ints:
        return segments(self.slots, parents(self._runs), self._states)

    @cached_property
    def chained(self) -> Array:
        """The segments, with those of a chain together and in their order."""
        return self.segments[np.argsort(self._roots, kind="stable"), :4].astype(np.int32)

    @cached_property
    def chains(self) -> Array:
        sizes = np.unique(self._roots, return_counts=True)[1]
        return np.stack([sizes.cumsum() - sizes, sizes.cumsum()], axis=1, dtype=np.int32)

    @cached_property
    def _roots(self) -> list[int]:
        roots: list[int] = []
        for after in self.segments[:, 4].tolist():
            roots.append(roots[after - 1] if after else len(roots))
        return roots

    @cached_property
    def _stretches(self) -> Array:
        """Each one's first token, length, first position, path, and whether it sees moved keys."""
        steps, is_moved = self._starts + self.positions, np.zeros(len(self.positions), bool)
        if len(self.shifts):
            so_far = np.concatenate([[0], np.cumsum(self.shifts != 0)])
            is_moved = so_far[steps + 1] > so_far[self._starts]
        is_first = np.ones(len(steps), bool)
        is_first[1:] = (steps[1:] != steps[:-1] + 1) | (self.positions[1:] == 0)
        is_first[1:] |= is_moved[1:] != is_moved[:-1]
        first = np.flatnonzero(is_first)
        lengths = np.append(first[1:], len(steps)) - first
        columns = first, lengths, self.positions[first], self._starts[first], is_moved[first]
        return np.array(columns, np.int32).T

    def _tiles(self, wanted: TileList) -> Array:
        """Those that see the most keys go first, so that no processor is left with one at last."""
        own = self._stretches
        if wanted.moved is not None:
            own = own[own[:, 4] == wanted.moved]
        if wanted.fewest or wanted.below:
            own = own[own[:, 1] >= wanted.fewest if wanted.fewest else own[:, 1] < wanted.below]
        if not len(own):
            return own
        counts = -(-own[:, 1] * wanted.group // wanted.lanes)
        tiles = own[:, [4, 0, 1, 2, 3]].repeat(counts, axis=0)
        tiles[:, 0] = (
            np.arange(len(tiles)) - (counts.cumsum() - counts).repeat(counts)
        ) * wanted.lanes
        return np.asarray(
            tiles[np.argsort(-tiles[:, 3] - tiles[:, 0] // wanted.group, kind="stable")]
        )
