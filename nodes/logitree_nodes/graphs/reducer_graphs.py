"""The reducer as graphs of its own, for logits that an export has left on a GPU."""

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators import head


def take(dtype: str) -> Graph:
    graph = Graph()
    rows = graph.input("whole_rows", DataType.INT64, "wholes")
    taken = graph.gather_floats(_logits(graph, dtype), rows)
    graph.output(taken, "taken", DataType.FLOAT, "wholes", "vocabulary")
    return graph


def summarise(dtype: str) -> Graph:
    graph = Graph()
    logits = _logits(graph, dtype)
    head.summary_outputs(graph, head.reduce(graph, logits, *head.reading_inputs(graph)))
    return graph


def _logits(graph: Graph, dtype: str) -> Value:
    logits = graph.input_of_any_rank("logits", DataType.from_numpy(np.dtype(dtype)))
    matrix = graph.op("Flatten", logits, axis=-1)
    matrix.type = logits.type
    return matrix
