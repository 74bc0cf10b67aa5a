"""Tells attention which tokens read which slots: as tiles, in groups of one shape.

A tile is some tokens of one sequence, with that sequence's slots in position order. The kernel
takes each run as a tile and a group of its own. The standard body gathers each tile's keys, so it
takes a `Tiling`: tiles are cut and padded to shapes at which ONNX Runtime rounds alike. Key j is
then in column j whatever else is in the pass, and the padding after it adds exact zeros to every
sum, so a score's bits do not depend on the batch.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from logitree_nodes.backends.device import Profile
from logitree_nodes.engine.backend import Run
from logitree_nodes.runtime.arrays import Ints

_TILE_TOKENS = 128
_TILE_CELLS = 1 << 21  # Queries times keys. Past this, a tile far into a text takes fewer queries.
_KEY_STEP = 32  # Whole vector registers, so that softmax adds each key in the same lane.
_QUERY_STEP = 4
_LEAST_QUERIES = 2  # A single row takes another matrix kernel, which rounds differently.
_NONE = np.empty(0, np.int64)


class Tiling(NamedTuple):
    profile: Profile
    head_size: int
    kv_bytes: int  # Of one token's keys and values in one layer, as attention reads them.


class _Tile(NamedTuple):
    first: int  # Where its tokens start in the pass.
    length: int
    key_slots: Ints
    key_shifts: Ints | None  # If any key has moved.


def layout(runs: Sequence[Run], tiling: Tiling | None) -> dict[str, Ints]:
    """The inputs that tell a graph where the runs' tokens are and what they attend to.

    Groups with moved keys come first, and only they have `key_shifts`.
    """
    positions = np.concatenate([run.positions for run in runs])
    token_rows = np.empty_like(positions)
    queries, keys, shifts = [], [], [_NONE]
    moved_bounds, bounds = list[tuple[int, ...]](), list[tuple[int, ...]]()
    query_end = key_end = 0
    for query_count, key_count, tiles in _groups(runs, tiling) if tiling else _whole(runs):
        query_start, key_start = query_end, key_end
        for first, length, key_slots, key_shifts in tiles:
            token_rows[first : first + length] = np.arange(query_end, query_end + length)
            # Padding repeats the tile's own entries, which are sure to hold finite values.
            queries.append(first + np.minimum(np.arange(query_count), length - 1))
            keys += [key_slots, np.full(key_count - len(key_slots), key_slots[0])]
            if key_shifts is not None:
                shifts += [key_shifts, np.zeros(key_count - len(key_slots), np.int64)]
            query_end, key_end = query_end + query_count, key_end + key_count
        group = len(tiles), query_start, query_end, key_start, key_end
        (bounds if tiles[0].key_shifts is None else moved_bounds).append(group)
    return {
        "positions": positions,  # [tokens]
        "offsets": np.repeat([run.offset for run in runs], [len(run.positions) for run in runs]),
        "slots": np.concatenate([run.path[run.positions] for run in runs]),  # [tokens]
        "group_bounds": np.array(bounds, np.int64).reshape(-1, 5),
        "moved_bounds": np.array(moved_bounds, np.int64).reshape(-1, 5),
        "query_tokens": np.concatenate(queries),  # Each group's [tiles, queries], flattened.
        "key_slots": np.concatenate(keys),  # Each group's [tiles, keys], flattened.
        "key_shifts": np.concatenate(shifts),
        "token_rows": token_rows,  # [tokens], where each token is in `query_tokens`.
    }


def one_by_one(runs: Sequence[Run]) -> list[Run]:
    """The same tokens, in tiles that gather no key from a token's future."""
    return [
        run._replace(positions=run.positions[at : at + 1])
        for run in runs
        for at in range(len(run.positions))
    ]


def _whole(runs: Sequence[Run]) -> list[tuple[int, int, list[_Tile]]]:
    groups, first = [], 0
    for run in runs:
        tile = _tile(run, first, run.positions)
        groups.append((tile.length, len(tile.key_slots), [tile]))
        first += tile.length
    return sorted(groups, key=lambda group: group[2][0].key_shifts is None)


def _groups(runs: Sequence[Run], tiling: Tiling) -> Iterator[tuple[int, int, list[_Tile]]]:
    # The matrix kernel sums over a head in blocks of 128, but in larger ones if keys are few.
    least_keys = 96 if tiling.head_size > 128 else 0
    by_shape: dict[tuple[bool, int, int], list[_Tile]] = {}
    for tile in _tiles(runs):
        step = _LEAST_QUERIES if tile.length <= _LEAST_QUERIES else _QUERY_STEP
        queries = _round_up(tile.length, step)
        keys = max(_round_up(len(tile.key_slots), _KEY_STEP), least_keys)
        if tiling.profile.doubling:
            queries, keys = (1 << (count - 1).bit_length() for count in (queries, keys))
        by_shape.setdefault((tile.key_shifts is None, queries, keys), []).append(tile)
    for (_, queries, keys), tiles in sorted(by_shape.items(), key=lambda item: item[0][0]):
        # With few queries it is the gathered keys that take the room, so count those too.
        size = tiling.profile.group_cells // (max(queries, 32) * keys)
        size = max(min(size, tiling.profile.group_bytes // (tiling.kv_bytes * keys)), 1)
        for start in range(0, len(tiles), size):
            yield queries, keys, tiles[start : start + size]


def _tiles(runs: Sequence[Run]) -> Iterator[_Tile]:
    first = 0
    for run in runs:
        positions = run.positions
        most = min(max(_TILE_CELLS // (int(positions[-1]) + 1), 16), _TILE_TOKENS)
        size = _round_up(-(-len(positions) // -(-len(positions) // most)), _QUERY_STEP)
        for start in range(0, len(positions), size):
            yield (tile := _tile(run, first, positions[start : start + size]))
            first += tile.length


def _tile(run: Run, first: int, positions: Ints) -> _Tile:
    end = positions[-1] + 1
    moved = run.shifts[:end] if run.shifts is not None and run.shifts[:end].any() else None
    return _Tile(first, len(positions), run.path[:end], moved)


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step
