"""The reducer as graphs of its own, for logits that lie on a GPU, as an export's do.

A row is cut into blocks. Each is summed in float32, and only their sums in float64. Only those with
the largest maxima are searched for the top few.
"""

from collections.abc import Container

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.graphs.graph import Graph, Operand
from logitree_nodes.graphs.operators.head import ranks

BLOCK = 128
_LOWEST, _LARGEST = np.array(-np.inf, np.float32), np.finfo(np.float32).max


def take(dtype: str, vocabulary: int) -> Graph:
    graph = Graph()
    rows = graph.input("whole_rows", DataType.INT64, "wholes")
    taken = graph.gather_floats(_logits(graph, dtype, vocabulary), rows)
    graph.output(taken, "taken", DataType.FLOAT, "wholes", "vocabulary")
    return graph


def summarise(
    dtype: str, vocabulary: int, extras: Container[str] = (), *, every_row: bool
) -> Graph:
    """As the head's, but that the top few are in no order. For `every_row`, each row is read once,
    at a temperature of 1."""
    graph = Graph()
    rows = _logits(graph, dtype, vocabulary)
    if every_row:
        rows = graph.cast(rows, DataType.FLOAT)
    else:
        rows = graph.gather_floats(rows, graph.input("reading_rows", DataType.INT64, "readings"))
    places = graph.input("places", DataType.INT64, "entries", 2)
    targets = graph.op("GatherND", rows, places)
    if "target_ranks" in extras:
        graph.output(
            ranks(graph, rows, places, vocabulary), "target_ranks", DataType.FLOAT, "entries"
        )
    if padding := -vocabulary % BLOCK:
        rows = graph.op("Pad", rows, [0, 0, 0, padding], _LOWEST)
    count = (vocabulary + padding) // BLOCK
    blocks = graph.op("Reshape", rows, [0, count, BLOCK])
    maxima = graph.op("ReduceMax", blocks, [2], keepdims=0)
    maximum = graph.op("ReduceMax", maxima, [1])
    shifted = graph.op("Sub", rows, maximum)
    if not every_row:
        shifted = graph.op(
            "Div", shifted, graph.input("temperatures", DataType.FLOAT, "readings", 1)
        )
    exp_sum = _total(graph, terms := graph.op("Exp", shifted), count)
    if "row_moment" in extras:
        finite = graph.op("Max", shifted, np.array(-1000, np.float32))
        moment = _total(graph, graph.op("Mul", terms, finite), count)
        graph.output(moment, "row_moment", DataType.DOUBLE, "readings", 1)
    if "marked_sum" in extras:
        marks = graph.input("marks", DataType.FLOAT, 1, vocabulary)
        marks = graph.op("Pad", marks, [0, 0, 0, padding]) if padding else marks
        marked = _total(graph, graph.op("Mul", terms, marks), count)
        graph.output(marked, "marked_sum", DataType.DOUBLE, "readings", 1)

    ids = np.arange(count * BLOCK, dtype=np.float32).reshape(count, BLOCK)
    best = _top(graph, maxima, ids[:, 0], graph.input("top_blocks", DataType.INT64, 1))
    spread = graph.op("Add", graph.op("Unsqueeze", best, [2]), np.zeros(BLOCK, np.int64))
    candidates = graph.op("Reshape", graph.op("GatherElements", blocks, spread, axis=1), [0, -1])
    their_ids = graph.op("Reshape", graph.op("Gather", ids, best), [0, -1])
    chosen = _top(graph, candidates, their_ids, graph.input("top", DataType.INT64, 1))
    graph.output(maximum, "row_max", DataType.FLOAT, "readings", 1)
    graph.output(exp_sum, "row_exp_sum", DataType.DOUBLE, "readings", 1)
    graph.output(targets, "target_logits", DataType.FLOAT, "entries")
    for name, values in ("top_ids", their_ids), ("top_logits", candidates):
        picked = graph.op("GatherElements", values, chosen, axis=1)
        graph.output(picked, name, DataType.FLOAT, "readings", "best")
    return graph


def _total(graph: Graph, terms: Value, blocks: int) -> Value:
    sums = graph.op("ReduceSum", graph.op("Reshape", terms, [0, blocks, BLOCK]), [2], keepdims=0)
    return graph.op("ReduceSum", graph.cast(sums, DataType.DOUBLE), [1])


def _top(graph: Graph, values: Value, ids: Operand, count: Value) -> Value:
    """Their places, in no order. A device's TopK may break a tie in any way, so it only finds the
    last value, and then chooses among whole numbers that all differ."""
    numbers = graph.op("Where", graph.op("Equal", values, values), values, _LOWEST)
    numbers = graph.op("Clip", numbers, np.array(-_LARGEST), np.array(_LARGEST))
    last = graph.op("ReduceMin", graph.ops("TopK", 2, numbers, count)[0], [1])
    above, below = (
        graph.cast(graph.op(x, numbers, last), DataType.FLOAT) for x in ("Greater", "Less")
    )
    keys = graph.op("Sub", graph.times(graph.op("Sub", above, below), 2.0**23), ids)
    return graph.ops("TopK", 2, keys, count)[1]


def _logits(graph: Graph, dtype: str, vocabulary: int) -> Value:
    logits = graph.input_of_any_rank("logits", DataType.from_numpy(np.dtype(dtype)))
    matrix = graph.op("Reshape", logits, [-1, vocabulary])
    matrix.type = logits.type
    return matrix
