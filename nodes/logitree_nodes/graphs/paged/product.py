"""NarrowProduct: rows times a matrix, and a bias, all in 16 bits.

CUDA's GemmFloat8 would give its float32 sums unrounded, but it waits for the GPU at every call.
"""

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.paged.operator import Operator
from logitree_nodes.runtime.arrays import Array

_TRIED_COLUMNS = 1024  # A whole head would take gigabytes.


def _standard(graph: Graph, *operands: Value | None, dtype: int, **_: int) -> list[Value]:
    [wide] = _narrow(graph, *(x and graph.cast(x, DataType.FLOAT) for x in operands))
    return [graph.cast(wide, DataType(dtype))]


def _narrow(graph: Graph, *operands: Value | None, **_: int) -> list[Value]:
    rows, matrix, bias = operands
    result = graph.op("MatMul", rows, matrix)
    return [graph.op("Add", result, bias) if bias else result]


def _samples(
    random: np.random.Generator, *, dtype: int, depth: int, width: int, **_: int
) -> list[Array]:
    width = min(width, _TRIED_COLUMNS + width % _TRIED_COLUMNS)
    shapes = (5, depth), (depth, width), (width,)
    rows, matrix, bias = (random.standard_normal(shape, np.float32) for shape in shapes)
    return [x.astype(DataType(dtype).numpy()) for x in (rows, matrix / depth**0.5, bias)]


def _reference(rows: Array, matrix: Array, bias: Array | None, **_: int) -> list[Array]:
    return [rows @ matrix + (0 if bias is None else bias)]


product = Operator("NarrowProduct", _standard, {"MatMul": _narrow}, _samples, _reference)
