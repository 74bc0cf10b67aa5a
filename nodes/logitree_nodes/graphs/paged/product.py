"""NarrowProduct: rows times a matrix, all in 16 bits.

CUDA's GemmFloat8 would give its float32 sums unrounded, but it waits for the GPU at every call.
"""

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.paged.operator import Operator
from logitree_nodes.runtime.arrays import Array

_TRIED_COLUMNS = 1024  # A whole head would take gigabytes.


def _standard(graph: Graph, *factors: Value, dtype: int, **_: int) -> list[Value]:
    wide = graph.op("MatMul", *(graph.cast(x, DataType.FLOAT) for x in factors))
    return [graph.cast(wide, DataType(dtype))]


def _narrow(graph: Graph, *factors: Value, **_: int) -> list[Value]:
    return [graph.op("MatMul", *factors)]


def _samples(
    random: np.random.Generator, *, dtype: int, depth: int, width: int, **_: int
) -> list[Array]:
    width = min(width, _TRIED_COLUMNS + width % _TRIED_COLUMNS)
    rows, matrix = (random.standard_normal(x, np.float32) for x in ((5, depth), (depth, width)))
    return [factor.astype(DataType(dtype).numpy()) for factor in (rows, matrix / depth**0.5)]


def _reference(rows: Array, matrix: Array, **_: int) -> list[Array]:
    return [rows @ matrix]


product = Operator("NarrowProduct", _standard, {"MatMul": _narrow}, _samples, _reference)
