"""Attention over the pool. `backends/onnx/tiles.py` lays out the inputs that say who reads what."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators.rotation import Waves, turn


class TileInputs(NamedTuple):
    positions: Value
    query_tokens: Value
    token_rows: Value
    key_slots: Value
    group_bounds: Value
    moved_bounds: Value | None = None
    key_shifts: Value | None = None

    @staticmethod
    def inputs(graph: Graph, positions: Value, *, movable: bool) -> "TileInputs":
        shapes: list[list[int | str]] = [["queries"], ["tokens"], ["keys"], ["groups", 5]]
        shapes += [["moved_groups", 5], ["moved_keys"]] if movable else []
        named = zip(TileInputs._fields[1:], shapes, strict=False)
        return TileInputs(
            positions, *(graph.input(x, DataType.INT64, *shape) for x, shape in named)
        )


def attention(
    graph: Graph,
    queries: Value,
    pools: Sequence[Value],
    layout: TileInputs,
    moving: Waves | None,
    *,
    heads: int,
    kv_heads: int,
    scale: float,
    window: int | None,
    cap: float | None = None,
) -> Value:
    """From [tokens, width], and keys and values of [slots, kv width], to [tokens, width].

    A key that has moved is turned on by its shift, if there are waves, whose amplitude is 1.
    """
    tables = (moving.cosines, moving.sines) if moving else (None, None)
    settings = {"heads": heads, "kv_heads": kv_heads, "scale": scale, "window": window or 0}
    settings |= {"cap": float(cap or 0)} | (moving.attributes if moving else {})
    return graph.call("Attention", attend, queries, *pools, *layout, *tables, **settings)[0]


def attend(
    graph: Graph,
    queries: Value,
    keys: Value,
    values: Value,
    *others: Any,
    heads: int,
    kv_heads: int,
    scale: float,
    window: int,
    cap: float,
    **turning: int,
) -> list[Value]:
    """Groups with moved keys have a loop of their own, so the others pay nothing for the turn."""
    layout, tables = TileInputs(*others[:-2]), others[-2:]

    def group(bounds: Value, shifts: Value | None, body: Graph, at: Value) -> Value:
        tiles, *ends = body.ops("Split", 5, body.op("Gather", bounds, at), num_outputs=5)
        shape = body.op("Concat", tiles, [-1], axis=0)

        def by_tile(flat: Value, ends: list[Value]) -> Value:
            return body.op("Reshape", body.op("Slice", flat, *ends), shape)

        tokens, slots = by_tile(layout.query_tokens, ends[:2]), by_tile(layout.key_slots, ends[2:])
        gathered = body.gather_floats(keys, slots)  # [tiles, keys, kv width]
        if shifts is not None and turning:
            moves = by_tile(shifts, ends[2:])
            waves = (body.op("Gather", table, moves) for table in tables)
            gathered = turn(body, gathered, *waves, heads=kv_heads, **turning)
        return _masked_attention(
            body,
            (body.op("Gather", queries, tokens), gathered, body.gather_floats(values, slots)),
            body.op("Gather", layout.positions, tokens),
            heads=heads,
            kv_heads=kv_heads,
            scale=scale,
            window=window,
            cap=cap,
        )

    groups = graph.sequence()
    for bounds, shifts in (layout.moved_bounds, layout.key_shifts), (layout.group_bounds, None):
        if bounds is not None:
            groups = graph.collect(graph.size(bounds), partial(group, bounds, shifts), onto=groups)
    return [graph.op("Gather", graph.op("ConcatFromSequence", groups, axis=0), layout.token_rows)]


def _masked_attention(
    graph: Graph,
    tiles: tuple[Value, Value, Value],
    positions: Value,
    *,
    heads: int,
    kv_heads: int,
    scale: float,
    window: int,
    cap: float,
) -> Value:
    """From queries, keys and values of [tiles, count, width] to [tiles * queries, width].

    A weight of 0 does not stop a NaN, and CUDA's softmax skips one. So a token that has overflowed
    takes part as zeros, and each query that sees it becomes NaN afterwards.
    """
    queries, keys, values = tiles
    zero, nan = np.array(0, np.float32), np.array(np.nan, np.float32)
    hidden = _hidden(graph, positions, graph.indices(keys, axis=1), window)
    spoilt = graph.op("Add", _overflow(graph, keys), _overflow(graph, values))
    is_sound = graph.op("Equal", spoilt, spoilt)
    mixed = graph.op(
        "Attention",
        *(queries, *(graph.op("Where", is_sound, rows, zero) for rows in (keys, values))),
        graph.op("Where", graph.op("Unsqueeze", hidden, [1]), np.array(-np.inf, np.float32), zero),
        q_num_heads=heads,
        kv_num_heads=kv_heads,
        scale=scale,
        softcap=cap,
    )
    flags = (graph.op("Where", x, zero, np.array(1, np.float32)) for x in (hidden, is_sound))
    sees_one = graph.op("Greater", graph.op("MatMul", *flags), zero)
    harm = graph.op("Where", sees_one, nan, _overflow(graph, queries))
    return graph.op("Flatten", graph.op("Add", mixed, harm), axis=2)


def _overflow(graph: Graph, rows: Value) -> Value:
    """0, or NaN for a row that is not finite, or is so long that a product of two may not be."""
    squares = graph.op("ReduceSum", graph.op("Mul", rows, rows), [2])
    return graph.op("Sub", squares, squares)


def _hidden(graph: Graph, query_positions: Value, keys: Value, window: int) -> Value:
    """[tiles, queries, keys]. A key's column is its position, so padding is in the future."""
    queries = graph.op("Unsqueeze", query_positions, [2])
    hidden = graph.op("Greater", keys, queries)
    if not window:
        return hidden
    return graph.op("Or", hidden, graph.op("Greater", graph.op("Sub", queries, [window - 1]), keys))
