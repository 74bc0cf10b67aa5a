"""AddNorm: adds an update to the residual stream, and gives its norm and the sum, in float32.

The norm is LayerNorm if it has a bias, and RMSNorm if not.
"""

import numpy as np
from onnx_ir import Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators.norm import normalise
from logitree_nodes.graphs.paged.operator import Operator
from logitree_nodes.runtime.arrays import Array


def normed(rows: Array, scale: Array, bias: Array | None, epsilon: float) -> Array:
    if bias is not None:
        return np.asarray(normed(rows - rows.mean(-1, keepdims=True), scale, None, epsilon) + bias)
    return np.asarray(scale * rows / np.sqrt(np.square(rows).mean(-1, keepdims=True) + epsilon))


def _standard(
    graph: Graph, stream: Value, update: Value, *weights: Value, epsilon: float, **_: int
) -> list[Value]:
    total = graph.op("Add", stream, update)
    return [normalise(graph, total, weights[0], weights[1], epsilon), total]


def _skip(graph: Graph, *operands: Value | None, epsilon: float, **_: int) -> list[Value]:
    given = [operand for operand in operands if operand is not None]
    kind = "SkipSimplifiedLayerNormalization" if len(given) == 3 else "SkipLayerNormalization"
    return graph.ops(f"com.microsoft.{kind}", [True, False, False, True], *given, epsilon=epsilon)


def _samples(random: np.random.Generator, *, width: int, **_: float) -> list[Array]:
    shapes = (5, width), (5, width), (width,), (width,)
    return [1 + random.standard_normal(shape, np.float32) for shape in shapes]


def _reference(
    stream: Array, update: Array, scale: Array, bias: Array | None, *, epsilon: float, **_: int
) -> list[Array]:
    return [normed(stream + update, scale, bias, epsilon), stream + update]


add_norm = Operator("AddNorm", _standard, {"SkipLayerNormalization": _skip}, _samples, _reference)
