"""Convolution and Recurrence, which carry a state from one token to the next.

`backends/onnx/segments.py` lays out which tokens go on from which row of a pool of states.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx_ir import Value

from logitree_nodes.graphs.graph import Graph, Operand
from logitree_nodes.graphs.operators.product import activate
from logitree_nodes.models.checkpoint import Weight
from logitree_nodes.models.decoder import Recurrence

Stepping = Callable[..., list[Value]]
"""From a graph, a state and one segment of each input, to its results and the state after it."""


def convolution(
    graph: Graph, rows: Value, taps: Weight, segments: Value, tails: Value
) -> list[Value]:
    """Of each column with its own past, through SiLU. A state is the last rows that went in."""
    return graph.call("Convolution", convolve, rows, taps, segments, tails, span=taps.shape[0])


def recurrence(
    graph: Graph, layer: Recurrence, inputs: tuple[Value, ...], segments: Value, states: Value
) -> list[Value]:
    """The inputs are as for `_delta_rule`."""
    others = layer.decay_speed, layer.decay_bias, segments, states
    sizes = {x: getattr(layer, x) for x in ("key_heads", "heads", "key_size", "value_size")}
    return graph.call("Recurrence", recur, *inputs, *others, **sizes)


def recur(graph: Graph, *operands: Value, **sizes: Any) -> list[Value]:
    *inputs, speed, bias, segments, states = operands

    def step(body: Graph, state: Value, *own: Value) -> list[Value]:
        return _delta_rule(body, *own, speed, bias, state, **sizes)

    return _by_segment(graph, segments, states, step, *inputs)


def _delta_rule(
    graph: Graph,
    rows: Value,
    decays: Value,
    rates: Value,
    *others: Operand,
    key_heads: int,
    heads: int,
    key_size: int,
    value_size: int,
) -> list[Value]:
    """Of one sequence. Its state is a matrix for each head, [key size, value size], in one row."""
    speed, bias, state = others
    widths = [key_heads * key_size] * 2 + [heads * value_size]
    *pair, values = graph.ops("Split", 3, rows, widths, axis=1)
    for at, part in enumerate(pair):  # To length 1, and the queries on to 1 / sqrt(key_size).
        scale = np.full(key_size, key_size ** [-1, -0.5][at], np.float32)
        by_head = graph.op("Reshape", part, [0, key_heads, 1, key_size])
        unit = graph.op("RMSNormalization", by_head, scale, epsilon=1e-6 / key_size)
        pair[at] = graph.op("Gather", unit, np.arange(heads) * key_heads // heads, axis=1)
    softened = graph.op("Softplus", graph.op("Add", decays, bias))
    decays = graph.op("Exp", graph.op("Mul", softened, graph.op("Neg", graph.op("Exp", speed))))
    rest = values, decays, graph.op("Sigmoid", rates)
    by_token = [*pair, *(graph.op("Reshape", part, [0, heads, 1, -1]) for part in rest)]

    def token(body: Graph, at: Value, matrices: Value) -> list[Value]:
        query, key, value, decay, rate = (body.op("Gather", x, at) for x in by_token)
        matrices = body.op("Mul", matrices, decay)
        surprise = body.op("Mul", body.op("Sub", value, body.op("MatMul", key, matrices)), rate)
        column = body.op("Reshape", key, [heads, key_size, 1])
        matrices = body.op("Add", matrices, body.op("Mul", column, surprise))
        return [matrices, body.op("MatMul", query, matrices)]

    start = graph.op("Reshape", state, [heads, key_size, value_size])
    end, recalled = graph.loop(graph.size(rows), token, start)
    return [
        graph.op("Reshape", recalled, [-1, heads * value_size]),
        graph.op("Reshape", end, [1, -1]),
    ]


def convolve(graph: Graph, *operands: Value, span: int) -> list[Value]:
    rows, taps, segments, tails = operands

    def step(body: Graph, tail: Value, own: Value) -> list[Value]:
        whole = body.op("Concat", body.op("Reshape", tail, [span - 1, -1]), own, axis=0)
        total = body.op("Mul", own, body.op("Gather", taps, [span - 1]))
        for tap in range(span - 1):
            past = body.op("Slice", whole, [tap], [tap + 1 - span])
            total = body.op("Add", total, body.op("Mul", past, body.op("Gather", taps, [tap])))
        last = body.op("Slice", whole, [1 - span], [1 << 31])
        return [activate(body, total, "silu"), body.op("Reshape", last, [1, -1])]

    return _by_segment(graph, segments, tails, step, rows)


def _by_segment(
    graph: Graph, segments: Value, pool: Value, step: Stepping, *inputs: Value
) -> list[Value]:
    """A loop would copy the pool at each write, so new states wait in a list, after a zero one."""

    def run(body: Graph, at: Value, results: Value, ends: Value) -> list[Value]:
        columns = body.ops("Split", 5, body.op("Gather", segments, at), num_outputs=5)
        start, stop, source, target, after = columns
        stored = body.op(
            "Gather", pool, body.op("Where", body.op("Equal", after, [0]), source, [0])
        )
        state = body.op("Add", stored, body.op("SequenceAt", ends, body.op("Squeeze", after)))
        rows, end = step(body, state, *(body.op("Slice", x, start, stop) for x in inputs))
        kept = body.op("Slice", end, [0], target)
        return [body.op("SequenceInsert", results, rows), body.op("SequenceInsert", ends, kept)]

    zeros = graph.sequence(graph.op("Gather", pool, [0]))
    lists = graph.loop(graph.size(segments), run, graph.sequence(), zeros)
    results, ends = (graph.op("ConcatFromSequence", each, axis=0) for each in lists)
    targets = graph.op("Gather", segments, np.array(3), axis=1)
    saved = graph.op("Gather", targets, graph.op("NonZero", targets))
    places = graph.op("Transpose", graph.op("Concat", np.zeros((1, 1), np.int64), saved, axis=1))
    return [results, graph.op("ScatterND", pool, places, ends)]
