"""Norm: LayerNorm if it has a bias, and RMSNorm if not."""

from onnx_ir import Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.models.decoder import Norm


def norm(graph: Graph, rows: Value, weights: Norm) -> Value:
    """A row that is wider than the scale is several heads, and each is normed alone."""
    operands = rows, weights.scale, weights.bias
    return graph.call("Norm", normalise_heads, *operands, epsilon=weights.epsilon)[0]


def normalise_heads(
    graph: Graph, rows: Value, scale: Value, bias: Value | None, *, epsilon: float
) -> list[Value]:
    heads = graph.op("Reshape", rows, graph.op("Concat", [0, -1], graph.op("Shape", scale), axis=0))
    if bias is None:
        normed = graph.op("RMSNormalization", heads, scale, epsilon=epsilon)
    else:
        normed = graph.op("LayerNormalization", heads, scale, bias, epsilon=epsilon)
    return [graph.op("Reshape", normed, [0, -1])]
