"""PagedAttention: new tokens of several sequences write their keys and values, and then attend.

It follows the operator of that name in ONNX Runtime. A row of the input is a token's queries, keys
and values, before any norm or rotation. The pools are [pages, page, heads, head size], and
`backends/pages.py` lays out the inputs that say who reads what.
"""

from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators.attention import masked_attention
from logitree_nodes.graphs.operators.norm import normalise
from logitree_nodes.graphs.operators.rotation import turn_rows
from logitree_nodes.graphs.paged.norm import normed
from logitree_nodes.graphs.paged.operator import Operator
from logitree_nodes.runtime.arrays import Array

T = TypeVar("T")


class Operands(NamedTuple, Generic[T]):
    rows: T
    keys: T
    values: T
    starts: T  # [sequences + 1], where each one's tokens start among the rows.
    pasts: T  # [sequences], how many tokens each one has before those.
    tables: T  # [sequences, blocks], the page of each block.
    bounds: T  # The most rows, and the most tokens in all, of any sequence.
    positions: T  # [tokens]. This and the next follow from the others.
    places: T  # [tokens, 2], each one's page, and its row there.
    cosines: T | None
    sines: T | None
    query_scale: T | None
    key_scale: T | None


class Shape(NamedTuple):
    dtype: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int  # Or 0.
    pairs: int
    interleaved: int
    epsilon: float
    cap: float  # Or 0.
    writes: (
        int  # If not, an earlier call has written these keys and values, and no pool is given back.
    )

    @property
    def widths(self) -> list[int]:
        return [count * self.head_size for count in (self.heads, self.kv_heads, self.kv_heads)]


def flash_page_tokens(head_size: int) -> int:
    """The fewest with which CUDA's operator takes its Flash kernel."""
    return 256 if head_size <= 64 else 128 if head_size <= 128 else 64


def _standard(graph: Graph, *operands: Any, **attributes: Any) -> list[Value]:
    x, shape = Operands[Value](*operands), Shape(**attributes)
    queries, *new = _placed(graph, x, shape)
    pools = [x.keys, x.values]
    for at, rows in enumerate(new if shape.writes else ()):
        by_head = graph.op("Reshape", rows, [0, shape.kv_heads, shape.head_size])
        narrow = graph.cast(by_head, DataType(shape.dtype))
        pools[at] = graph.op("ScatterND", pools[at], x.places, narrow)
    starts, pasts, tables = (graph.cast(y, DataType.INT64) for y in (x.starts, x.pasts, x.tables))
    page = graph.op("Shape", x.keys, start=1, end=2)

    def attend(body: Graph, at: Value) -> Value:
        """Padded as `backends/tiles.py` pads, so that a CPU's bits do not depend on the batch."""
        first = body.op("Gather", starts, at)
        count = body.op("Sub", body.op("Gather", starts, body.op("Add", at, np.array(1))), first)
        tokens = body.op("Add", first, _padded_range(body, count, 4))
        length = body.op("Add", body.op("Gather", pasts, at), count)
        seen = _padded_range(body, length, 96 if shape.head_size > 128 else 32)
        pages = body.op("Gather", body.op("Gather", tables, at), body.op("Div", seen, page))
        parts = (body.op("Unsqueeze", y, [2]) for y in (pages, body.op("Mod", seen, page)))
        places = body.op("Concat", *parts, axis=2)
        keys, values = (
            body.op(
                "Reshape", body.cast(body.op("GatherND", y, places), DataType.FLOAT), [0, 0, -1]
            )
            for y in pools
        )
        mixed = masked_attention(
            body,
            (body.op("Gather", queries, tokens), keys, values),
            body.op("Gather", x.positions, tokens),
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            scale=shape.scale,
            window=shape.window,
            cap=shape.cap,
        )
        return body.op("Slice", mixed, [0], body.op("Unsqueeze", count, [0]))

    each = graph.collect(graph.op("Size", pasts), attend, onto=graph.sequence())
    mixed = graph.cast(graph.op("ConcatFromSequence", each, axis=0), DataType(shape.dtype))
    return [mixed, *pools] if shape.writes else [mixed]


def _padded_range(graph: Graph, count: Value, step: int) -> Value:
    """One row of the numbers below `count`. The last is repeated up to a multiple of `step`."""
    steps = graph.op("Div", graph.op("Add", count, np.array(step - 1)), np.array(step))
    numbers = graph.op("Range", np.array(0), graph.op("Mul", steps, np.array(step)), np.array(1))
    return graph.op("Unsqueeze", graph.op("Min", numbers, graph.op("Sub", count, np.array(1))), [0])


def _placed(graph: Graph, x: Operands[Value], shape: Shape) -> list[Value]:
    """Queries and keys that are normed and turned to their positions, and values, in float32."""
    parts = graph.ops("Split", 3, graph.cast(x.rows, DataType.FLOAT), shape.widths, axis=1)
    for at, (scale, heads) in enumerate(
        ((x.query_scale, shape.heads), (x.key_scale, shape.kv_heads))
    ):
        if scale is not None:
            by_head = graph.op("Reshape", parts[at], [0, heads, shape.head_size])
            by_head = normalise(graph, by_head, scale, None, shape.epsilon)
            parts[at] = graph.op("Reshape", by_head, [0, -1])
        if x.cosines is not None and x.sines is not None:
            waves = (graph.op("Gather", table, x.positions) for table in (x.cosines, x.sines))
            parts[at] = turn_rows(
                graph,
                parts[at],
                *(graph.cast(wave, DataType.FLOAT) for wave in waves),
                heads=heads,
                pairs=shape.pairs,
                interleaved=shape.interleaved,
            )
    return parts


def _fused(graph: Graph, *operands: Any, **attributes: Any) -> list[Value]:
    x, shape = Operands[Value](*operands), Shape(**attributes)
    scales = (y and graph.cast(y, DataType(shape.dtype)) for y in (x.query_scale, x.key_scale))
    return graph.ops(
        "com.microsoft.PagedAttention",
        3 if shape.writes else 1,
        *(x.rows, None, None, x.keys, x.values, x.starts, x.pasts, x.tables, x.cosines, x.sines),
        *(None, None, *scales, None, None, x.bounds),
        num_heads=shape.heads,
        kv_num_heads=shape.kv_heads,
        scale=shape.scale,
        local_window_size=shape.window or -1,
        do_rotary=int(x.cosines is not None),
        rotary_interleaved=shape.interleaved,
        qk_norm_epsilon=shape.epsilon,
        softcap=shape.cap,
    )


def _after_placing(graph: Graph, *operands: Any, **attributes: Any) -> list[Value]:
    x, shape = Operands[Value](*operands), Shape(**attributes)
    rows = graph.cast(graph.op("Concat", *_placed(graph, x, shape), axis=1), DataType(shape.dtype))
    placed = x._replace(rows=rows, cosines=None, sines=None, query_scale=None, key_scale=None)
    return _fused(graph, *placed, **attributes)


def _samples(random: np.random.Generator, *, page: int, single: int, **kind: Any) -> list[Array]:
    """A sequence goes on from a page that another writes in the same call. A device may have
    another kernel for `single` tokens. The rest of a page may hold anything, and so has NaN."""
    shape = Shape(**kind)
    narrow = DataType(shape.dtype).numpy()
    counts, pasts, tables = [page + 3, 5, 1], [0, page, 0], np.array([[2, 0], [2, 3], [1, 0]])
    if single:
        counts, pasts, tables = [1, 1, 1], [0, 1, 2], tables[[0, 0, 0]]
    positions = np.concatenate([past + np.arange(n) for n, past in zip(counts, pasts, strict=True)])
    pages = tables[np.repeat(range(3), counts), positions // page]
    angles = random.uniform(0, 7, (2 * page, shape.pairs))
    pool = np.full((4, page, shape.kv_heads, shape.head_size), np.nan, narrow)
    layout = np.cumsum([0, *counts]), pasts, tables, [max(counts), positions.max() + 1]
    return [
        random.standard_normal((sum(counts), sum(shape.widths))).astype(narrow),
        *(pool, pool, *(np.array(part, np.int32) for part in layout)),
        *(positions, np.stack([pages, positions % page], axis=1)),
        *(wave(angles).astype(narrow) for wave in (np.cos, np.sin)),
        *random.uniform(0.5, 1.5, (2, shape.head_size)).astype(np.float32),
    ]


def _reference(*operands: Any, **attributes: Any) -> list[Array]:
    x, shape = Operands[Array](*operands), Shape(**attributes)
    by_head = x.rows.reshape(len(x.rows), -1, shape.head_size).copy()
    queries, keys, values = np.split(by_head, [shape.heads, shape.heads + shape.kv_heads], axis=1)
    pairs = np.arange(2 * shape.pairs)
    first, second = pairs.reshape(-1, 2).T if shape.interleaved else pairs.reshape(2, -1)
    for rows, scale in (queries, x.query_scale), (keys, x.key_scale):
        if scale is not None:
            rows[:] = normed(rows, scale, None, shape.epsilon)
        if x.cosines is not None and x.sines is not None:
            turns = (x.cosines + 1j * x.sines)[x.positions, None]
            turned = (rows[..., first] + 1j * rows[..., second]) * turns
            rows[..., first], rows[..., second] = turned.real, turned.imag
    pools = np.stack([x.keys, x.values])
    pools[:, *x.places.T] = keys, values
    mixed = []
    for table, start, stop in zip(x.tables, x.starts, x.starts[1:], strict=False):
        seen = pools[:, table].reshape(2, -1, *keys.shape[1:]).transpose(0, 2, 1, 3)
        seen = seen[:, :, : x.positions[stop - 1] + 1].repeat(shape.heads // shape.kv_heads, axis=1)
        scores = shape.scale * queries[start:stop].swapaxes(0, 1) @ seen[0].swapaxes(1, 2)
        scores = shape.cap * np.tanh(scores / shape.cap) if shape.cap else scores
        ages = x.positions[start:stop, None] - np.arange(seen.shape[2])
        scores[:, (ages < 0) | (ages >= (shape.window or np.inf))] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed.append(np.hstack(weights / weights.sum(-1, keepdims=True) @ seen[1]))
    return [np.concatenate(mixed), *pools][: 3 if shape.writes else 1]


attention = Operator(
    "PagedAttention",
    _standard,
    {"PagedAttention": _fused, "PagedAttention after its norms and rotation": _after_placing},
    _samples,
    _reference,
    in_place=(1, 2),
    cases=({"single": 0}, {"single": 1}),
    on_trial=lambda window, cap, **others: (
        others | {"window": min(window, 7), "cap": min(cap, 2.0)}
    ),
)
