"""Store: writes rows to their slots in a pool."""

from onnx_ir import Value

from logitree_nodes.graphs.graph import Graph


def store(graph: Graph, rows: Value, pool: Value, slots: Value) -> Value:
    """An operator of its own only for CUDA, whose ScatterND gives a whole row to one thread."""
    return graph.call("Store", scatter, rows, pool, slots)[0]


def scatter(graph: Graph, rows: Value, pool: Value, slots: Value) -> list[Value]:
    return [graph.op("ScatterND", pool, graph.op("Unsqueeze", slots, [1]), rows)]
