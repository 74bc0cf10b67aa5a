"""Tiled attention over the pool, in ONNX. `engine/tiles.py` lays out its inputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.builder.graph import Graph

Turn = Callable[[Graph, Value, Value], Value]
"""Turns keys [tiles, keys, kv width] on by their shifts [tiles, keys]. A shift of 0 is exact."""


class TiledAttention:
    """Unpacks the groups of tiles once, for every layer of a graph to loop over.

    Groups with moved keys have a loop of their own, so the others pay nothing for the turn.
    """

    def __init__(
        self, graph: Graph, positions: Value, windows: Sequence[int | None], turn: Turn | None
    ) -> None:
        self._graph, self._positions, self._windows = graph, positions, list(dict.fromkeys(windows))
        self._query_tokens = graph.input("query_tokens", DataType.INT64, "queries")
        self._key_slots = graph.input("key_slots", DataType.INT64, "keys")
        self._token_rows = graph.input("token_rows", DataType.INT64, "tokens")
        self._loops: list[tuple[Value, list[Value], Turn | None]] = []
        if turn:
            key_shifts = graph.input("key_shifts", DataType.INT64, "moved_keys")
            self._loops.append((*self._unpack("moved_bounds", key_shifts), turn))
        self._loops.append((*self._unpack("group_bounds"), None))

    def __call__(
        self, query: Value, keys: Value, values: Value, window: int | None, **settings: Any
    ) -> Value:
        """From [tokens, width] and two pools of [slots, kv width], to [tokens, width]."""

        def attend(parts: list[Value], turn: Turn | None, body: Graph, at: Value) -> list[Value]:
            masks, *others = parts[self._windows.index(window)], *parts[len(self._windows) :]
            mask, tokens, slots, *shifts = (body.op("SequenceAt", x, at) for x in (masks, *others))
            gathered = body.gather_floats(keys, slots)  # [tiles, keys, kv width]
            mixed = body.op(
                "Attention",
                body.op("Gather", query, tokens),  # [tiles, queries, width]
                turn(body, gathered, *shifts) if turn else gathered,
                body.gather_floats(values, slots),
                mask,
                **settings,
            )
            return [body.op("Flatten", mixed, axis=2)]

        graph, groups = self._graph, list[Value]()
        for count, parts, turn in self._loops:
            groups = graph.collect(count, [DataType.FLOAT], partial(attend, parts, turn), groups)
        return graph.op("Gather", graph.op("ConcatFromSequence", *groups, axis=0), self._token_rows)

    def _unpack(self, name: str, *beside_keys: Value) -> tuple[Value, list[Value]]:
        """The number of groups, and sequences of their masks, queries, keys and `beside_keys`."""
        graph = self._graph
        bounds = graph.input(name, DataType.INT64, f"{name}_rows", 5)
        count = graph.op("Squeeze", graph.op("Shape", bounds, end=1))

        def unpack(body: Graph, at: Value) -> list[Value]:
            tiles, *ends = body.ops("Split", 5, body.op("Gather", bounds, at), num_outputs=5)
            shape = body.op("Concat", tiles, [-1], axis=0)
            queries = body.op("Reshape", body.op("Slice", self._query_tokens, *ends[:2]), shape)
            by_key = [
                body.op("Reshape", body.op("Slice", flat, *ends[2:]), shape)
                for flat in (self._key_slots, *beside_keys)
            ]
            places = body.op("Gather", self._positions, queries)
            return [*(_mask(body, places, by_key[0], w) for w in self._windows), queries, *by_key]

        dtypes = [DataType.FLOAT] * len(self._windows) + [DataType.INT64] * (2 + len(beside_keys))
        return count, graph.collect(count, dtypes, unpack)


def _mask(graph: Graph, query_positions: Value, key_slots: Value, window: int | None) -> Value:
    """[tiles, 1, queries, keys]. A key's column is its position, so padding is in the future."""
    keys = graph.indices(key_slots, axis=1)
    queries = graph.op("Unsqueeze", query_positions, [1, 3])
    hidden = graph.op("Greater", keys, queries)
    if window:
        too_old = graph.op("Greater", graph.op("Sub", queries, [window - 1]), keys)
        hidden = graph.op("Or", hidden, too_old)
    return graph.op("Where", hidden, np.array(-np.inf, np.float32), np.array(0, np.float32))
