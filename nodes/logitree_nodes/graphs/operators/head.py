"""Head: rows times the vocabulary's weights, and the reducer of those logits.

A reading is a row at a temperature, and a place is a reading and the id whose logit is wanted.
"""

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.graphs.decoder import Linear
from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators.panels import Matrix, pack, unpack
from logitree_nodes.graphs.operators.product import multiply


def head(
    graph: Graph, rows: Value, linear: Linear, precision: str, cap: float | None = None
) -> None:
    """Ends a graph, with the logits of its `whole_rows` and the summary of its readings.

    A plain one gives every row's logits, and leaves the rest to `reducer_graphs`.
    """
    depth, vocabulary = linear.weight.shape
    if graph.plain:
        logits = capped(graph, multiply(graph, rows, Matrix(linear.weight, linear.bias)), cap)
        graph.output(logits, "logits", DataType.FLOAT, "tokens", vocabulary)
        return
    asked = (
        graph.input("whole_rows", DataType.INT64, "wholes"),
        graph.input("reading_rows", DataType.INT64, "readings"),
        graph.input("temperatures", DataType.DOUBLE, "readings", 1),
        graph.input("top", DataType.INT64, 1),
        graph.input("places", DataType.INT64, "entries", 2),
    )
    mean = None
    if precision != "float32":
        # Logits may all lie near 1,000, where 16 bits have steps of 0.5. Their mean stays wide.
        mean, centred = linear.weight.about_its_mean()
        linear = Linear(centred, linear.bias)
    weights = *pack([linear], gated=False, quantised=precision == "int16"), mean
    logits, maximum, exp_sum, target_logits, top_ids, top_logits = graph.call(
        "Head",
        _body,
        rows,
        *asked,
        *weights,
        depth=depth,
        vocabulary=vocabulary,
        cap=float(cap or 0),
    )
    graph.output(logits, "logits", DataType.FLOAT, "wholes", vocabulary)
    graph.output(maximum, "row_max", DataType.FLOAT, "readings", 1)
    graph.output(exp_sum, "row_exp_sum", DataType.DOUBLE, "readings", 1)
    graph.output(target_logits, "target_logits", DataType.FLOAT, "entries")
    graph.output(top_ids, "top_ids", DataType.INT64, "readings", "best")
    graph.output(top_logits, "top_logits", DataType.FLOAT, "readings", "best")


def capped(graph: Graph, logits: Value, cap: float | None) -> Value:
    """An infinite logit becomes NaN, or its overflow would pass for a score."""
    if not cap:
        return logits
    squashed = graph.times(graph.op("Tanh", graph.times(logits, 1 / cap)), cap)
    return graph.op("Add", squashed, graph.op("Sub", logits, logits))


def _reduce(graph: Graph, logits: Value, *readings: Value) -> list[Value]:
    """The fields of a `Summary`: the logit at each place, and the rest for each reading."""
    reading_rows, temperatures, top, places = readings
    rows, nan = graph.gather_floats(logits, reading_rows), np.array(np.nan, np.float32)
    is_nan, doubles = graph.op("IsNaN", rows), graph.cast(rows, DataType.DOUBLE)
    ids = graph.cast(graph.indices(rows, axis=1), DataType.DOUBLE)
    keys = without_ties(graph, graph.op("Where", is_nan, np.array(-np.inf), doubles), ids)
    _, top_ids = graph.ops("TopK", 2, keys, top)
    top_logits = graph.op("GatherElements", rows, top_ids, axis=1)
    nan_count = graph.op("ReduceSum", graph.cast(is_nan, DataType.FLOAT), [1])
    has_nan = graph.op("Greater", nan_count, np.array(0, np.float32))
    maximum = graph.op("Where", has_nan, nan, graph.op("Gather", top_logits, [0], axis=1))
    shifted = graph.op("Sub", doubles, graph.cast(maximum, DataType.DOUBLE))
    exp_sum = graph.op("ReduceSum", graph.op("Exp", graph.op("Div", shifted, temperatures)), [1])
    return [maximum, exp_sum, graph.op("GatherND", rows, places), top_ids, top_logits]


def _body(
    graph: Graph, rows: Value, *others: Value, depth: int, vocabulary: int, cap: float
) -> list[Value]:
    *asked, weights, scales, bias, mean = others
    [matrix] = unpack(graph, weights, scales, bias, depth=depth, widths=[vocabulary], gated=False)
    logits = multiply(graph, rows, matrix)
    if mean is not None:
        logits = graph.op("Add", logits, graph.op("MatMul", rows, mean))
    logits = capped(graph, logits, cap)
    return [graph.op("Gather", logits, asked[0]), *_reduce(graph, logits, *asked[1:])]


def without_ties(graph: Graph, logits: Value, ids: Value) -> Value:
    """Float32 values as doubles, each lowered by its id in the bits that float32 does not have.

    That keeps their order for up to 2**22 ids, and puts the lowest id of a tie first, whichever way
    a device's TopK would break it.
    """
    finite = graph.op("Clip", logits, np.array(-(2.0**200)), np.array(2.0**200))
    step = graph.op("Mul", graph.op("Abs", finite), np.array(2.0**-48))
    step = graph.op("Add", step, np.array(2.0**-200))  # For a logit of 0.
    return graph.op("Sub", finite, graph.op("Mul", step, ids))
