"""Head: rows times the vocabulary's weights, and the reducer of those logits.

A reading is a row at a temperature, and a place is a reading and the id whose logit is wanted.
`ranked` lists the places whose rank is wanted too. If `spreads` is 1, each reading gets its moment,
and its sum under `marks` if that has a row.
"""

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators.panels import pack, unpack
from logitree_nodes.graphs.operators.product import multiply
from logitree_nodes.models.decoder import Linear


def head(
    graph: Graph, rows: Value, linear: Linear, precision: str, cap: float | None = None
) -> None:
    """Ends a graph, with the logits of its `whole_rows` and the summary of its readings."""
    depth, vocabulary = linear.weight.shape
    asked = (
        graph.input("whole_rows", DataType.INT64, "wholes"),
        graph.input("reading_rows", DataType.INT64, "readings"),
        graph.input("temperatures", DataType.DOUBLE, "readings", 1),
        graph.input("top", DataType.INT64, 1),
        graph.input("places", DataType.INT64, "entries", 2),
    )
    extras = (
        graph.input("ranked", DataType.INT64, "ranks"),
        graph.input("spreads", DataType.INT64, 1),
        graph.input("marks", DataType.FLOAT, "sets", "marks_width"),
    )
    mean = None
    if precision != "float32":
        # Logits may all lie near 1,000, where 16 bits have steps of 0.5. Their mean stays wide.
        mean, centred = linear.weight.about_its_mean()
        linear = Linear(centred, linear.bias)
    weights = *pack([linear], gated=False, quantised=precision == "int16"), mean
    logits, maximum, exp_sum, target_logits, top_ids, top_logits, *more = graph.call(
        "Head",
        _body,
        rows,
        *asked,
        *weights,
        *extras,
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
    graph.output(more[0], "row_moment", DataType.DOUBLE, "readings", "moments")
    graph.output(more[1], "target_ranks", DataType.INT64, "ranks")
    graph.output(more[2], "marked_sum", DataType.DOUBLE, "readings", "sets")


def capped(graph: Graph, logits: Value, cap: float | None) -> Value:
    """An infinite logit becomes NaN, or its overflow would pass for a score."""
    if not cap:
        return logits
    squashed = graph.times(graph.op("Tanh", graph.times(logits, 1 / cap)), cap)
    return graph.op("Add", squashed, graph.op("Sub", logits, logits))


def ranks(graph: Graph, rows: Value, places: Value, vocabulary: int) -> Value:
    """In float32, which every device has, and which counts exactly up to 2**24."""
    numbers = graph.op("Where", graph.op("Equal", rows, rows), rows, np.array(-np.inf, np.float32))
    own = graph.op("Gather", numbers, graph.op("Gather", places, np.array(0), axis=1))
    targets = graph.op("Gather", places, [1], axis=1)
    theirs = graph.op("GatherElements", own, targets, axis=1)
    ids = graph.cast(graph.op("Range", *map(np.array, (0, vocabulary, 1))), DataType.FLOAT)
    is_lower = graph.op("Less", ids, graph.cast(targets, DataType.FLOAT))
    higher, tied, lower = (
        graph.cast(flags, DataType.FLOAT)
        for flags in (graph.op("Greater", own, theirs), graph.op("Equal", own, theirs), is_lower)
    )
    better = graph.op("Add", higher, graph.op("Mul", tied, lower))
    return graph.op("Add", graph.op("ReduceSum", better, [1], keepdims=0), np.array(1, np.float32))


def _reduce(graph: Graph, logits: Value, vocabulary: int, *readings: Value) -> list[Value]:
    """The fields of a `Summary`: the logit at each place, and the rest for each reading."""
    reading_rows, temperatures, top, places, ranked, spreads, marks = readings
    rows, nan = graph.gather_floats(logits, reading_rows), np.array(np.nan, np.float32)
    is_nan, doubles = graph.op("IsNaN", rows), graph.cast(rows, DataType.DOUBLE)
    ids = graph.cast(graph.indices(rows, axis=1), DataType.DOUBLE)
    keys = _without_ties(graph, graph.op("Where", is_nan, np.array(-np.inf), doubles), ids)
    _, top_ids = graph.ops("TopK", 2, keys, top)
    top_logits = graph.op("GatherElements", rows, top_ids, axis=1)
    nan_count = graph.op("ReduceSum", graph.cast(is_nan, DataType.FLOAT), [1])
    has_nan = graph.op("Greater", nan_count, np.array(0, np.float32))
    maximum = graph.op("Where", has_nan, nan, graph.op("Gather", top_logits, [0], axis=1))
    shifted = graph.op("Sub", doubles, graph.cast(maximum, DataType.DOUBLE))
    terms = graph.op("Exp", exponents := graph.op("Div", shifted, temperatures))
    weighted = graph.op("Mul", terms, graph.op("Max", exponents, np.array(-1000.0)))
    marked = graph.op("Mul", graph.op("Unsqueeze", terms, [1]), graph.cast(marks, DataType.DOUBLE))
    return [
        maximum,
        graph.op("ReduceSum", terms, [1]),
        graph.op("GatherND", rows, places),
        top_ids,
        top_logits,
        graph.op("Slice", graph.op("ReduceSum", weighted, [1]), [0], spreads, [1]),
        graph.cast(
            ranks(graph, rows, graph.op("Gather", places, ranked), vocabulary), DataType.INT64
        ),
        graph.op("ReduceSum", marked, [2], keepdims=0),
    ]


def _body(
    graph: Graph, rows: Value, *others: Value, depth: int, vocabulary: int, cap: float
) -> list[Value]:
    *asked, weights, scales, bias, mean, ranked, spreads, marks = others
    [matrix] = unpack(graph, weights, scales, bias, depth=depth, widths=[vocabulary], gated=False)
    logits = multiply(graph, rows, matrix)
    if mean is not None:
        logits = graph.op("Add", logits, graph.op("MatMul", rows, mean))
    logits = capped(graph, logits, cap)
    summary = _reduce(graph, logits, vocabulary, *asked[1:], ranked, spreads, marks)
    return [graph.op("Gather", logits, asked[0]), *summary]


def _without_ties(graph: Graph, logits: Value, ids: Value) -> Value:
    """Float32 values as doubles, each lowered by its id in the bits that float32 does not have.

    That keeps their order for up to 2**22 ids, and puts the lowest id of a tie first, whichever way
    a device's TopK would break it.
    """
    finite = graph.op("Clip", logits, np.array(-(2.0**200)), np.array(2.0**200))
    step = graph.op("Mul", graph.op("Abs", finite), np.array(2.0**-48))
    step = graph.op("Add", step, np.array(2.0**-200))  # For a logit of 0.
    return graph.op("Sub", finite, graph.op("Mul", step, ids))
