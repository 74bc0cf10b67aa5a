"""The graph that copies keys and values between slots and pages, which are rows of one tensor."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators.rotation import turn_rows


def mover(names: Sequence[str], dtype: str, width: int, /, **turning: int) -> Graph:
    """With `turning`, which is as for `turn_rows`, it also turns each key on by its own angles."""
    graph, narrow = Graph(), DataType[dtype.upper()]
    sources, targets = (graph.input(x, DataType.INT64, "rows") for x in ("sources", "targets"))
    waves = [
        graph.input(name, DataType.FLOAT, "rows", turning["pairs"])
        for name in ("cosines", "sines")
        if turning
    ]
    # CUDA's ScatterND gives a whole row to one thread, so each number gets an index of its own.
    cells = graph.op("Add", graph.op("Unsqueeze", targets, [1]), np.zeros(width, np.int64))
    for name in names:
        rows = graph.op("Gather", pool := graph.input(name, narrow, "capacity", width), sources)
        if turning and name.startswith("pool.keys"):
            rows = turn_rows(graph, graph.cast(rows, DataType.FLOAT), *waves, **turning)
            rows = graph.cast(rows, narrow)
        graph.output_like(pool, graph.op("ScatterElements", pool, cells, rows), f"{name}.out")
    return graph
