"""Norm: LayerNorm if it has a bias, and RMSNorm if not."""

from onnx_ir import Value

from logitree_nodes.graphs.decoder import Norm
from logitree_nodes.graphs.graph import Graph, Operand


def norm(graph: Graph, rows: Value, weights: Norm) -> Value:
    """A row that is wider than the scale is several heads, and each is normed alone."""
    operands = rows, weights.scale, weights.bias
    return graph.call("Norm", _body, *operands, epsilon=weights.epsilon)[0]


def normalise(graph: Graph, rows: Value, scale: Operand, bias: Operand, epsilon: float) -> Value:
    if bias is None:
        return graph.op("RMSNormalization", rows, scale, epsilon=epsilon)
    return graph.op("LayerNormalization", rows, scale, bias, epsilon=epsilon)


def _body(
    graph: Graph, rows: Value, scale: Value, bias: Value | None, *, epsilon: float
) -> list[Value]:
    heads = graph.op("Reshape", rows, graph.op("Concat", [0, -1], graph.op("Shape", scale), axis=0))
    return [graph.op("Reshape", normalise(graph, heads, scale, bias, epsilon), [0, -1])]
