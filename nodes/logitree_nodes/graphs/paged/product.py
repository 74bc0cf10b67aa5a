"""NarrowProduct: rows times a matrix, both in 16 bits. If it is `wide`, the result is float32."""

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.paged.operator import Operator
from logitree_nodes.runtime.arrays import Array

_TRIED_COLUMNS = 1024  # A whole head would take gigabytes.


def _standard(
    graph: Graph, rows: Value, matrix: Value, bias: Value | None, *, dtype: int, wide: int, **_: int
) -> list[Value]:
    result = graph.op("MatMul", *(graph.cast(x, DataType.FLOAT) for x in (rows, matrix)))
    result = _biased(graph, result, bias)
    return [result if wide else graph.cast(result, DataType(dtype))]


def _narrow(
    graph: Graph, rows: Value, matrix: Value, bias: Value | None, *, dtype: int, wide: int, **_: int
) -> list[Value]:
    result = graph.op("MatMul", rows, matrix)
    if wide:
        return [_biased(graph, graph.cast(result, DataType.FLOAT), bias)]
    return [_biased(graph, result, None if bias is None else graph.cast(bias, DataType(dtype)))]


def _widening(
    graph: Graph, rows: Value, matrix: Value, bias: Value | None, **_: int
) -> list[Value]:
    """For all its name, it takes 16 bits too. It alone hands over its float32 sums unrounded."""
    result = graph.op("com.microsoft.GemmFloat8", rows, matrix, dtype=int(DataType.FLOAT))
    return [_biased(graph, result, bias)]


def _biased(graph: Graph, rows: Value, bias: Value | None) -> Value:
    return rows if bias is None else graph.op("Add", rows, bias)


def _samples(
    random: np.random.Generator, *, dtype: int, depth: int, width: int, **_: int
) -> list[Array]:
    width = min(width, _TRIED_COLUMNS + width % _TRIED_COLUMNS)
    rows, matrix, bias = (
        random.standard_normal(shape, np.float32) for shape in ((5, depth), (depth, width), width)
    )
    narrow = DataType(dtype).numpy()
    return [rows.astype(narrow), (matrix / depth**0.5).astype(narrow), bias]


def _reference(rows: Array, matrix: Array, bias: Array | None, **_: int) -> list[Array]:
    return [rows @ matrix + (0 if bias is None else bias)]


product = Operator("NarrowProduct", _standard, {"MatMul": _narrow}, _samples, _reference)
wide_product = product._replace(
    name="WideProduct", fused={"GemmFloat8": _widening, **product.fused}
)
