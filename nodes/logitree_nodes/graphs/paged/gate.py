"""Gate: the MLP's activation, in 16 bits. If `gated`, it is of a row's first half, and
multiplies the second."""

import math
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators.product import activate
from logitree_nodes.graphs.paged.operator import Operator
from logitree_nodes.runtime.arrays import Array


def _standard(graph: Graph, rows: Value, *, dtype: int, **kind: Any) -> list[Value]:
    [result] = _stepwise(graph, graph.cast(rows, DataType.FLOAT), **kind)
    return [graph.cast(result, DataType(dtype))]


def _stepwise(graph: Graph, rows: Value, *, activation: str, gated: int, **_: int) -> list[Value]:
    if not gated:
        return [activate(graph, rows, activation)]
    first, second = graph.ops("Split", 2, rows, axis=1, num_outputs=2)
    return [graph.op("Mul", activate(graph, first, activation), second)]


def _swiglu(graph: Graph, rows: Value, **_: Any) -> list[Value]:
    return [graph.op("com.microsoft.SwiGLU", rows)]


def _samples(random: np.random.Generator, *, dtype: int, width: int, **_: Any) -> list[Array]:
    return [random.standard_normal((5, width)).astype(DataType(dtype).numpy())]


def reference(rows: Array, *, activation: str, gated: int, **_: int) -> list[Array]:
    x, factor = np.split(rows, 2, axis=1) if gated else (rows, np.ones(1))
    share = {
        "silu": 1 / (1 + np.exp(-x)),
        "relu": x > 0,
        "gelu": (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
        "gelu_tanh": (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    }
    return [x * share[activation] * factor]


gate = Operator("Gate", _standard, {"16-bit steps": _stepwise}, _samples, reference)
silu_gate = gate._replace(name="SiluGate", fused={"SwiGLU": _swiglu, **gate.fused})
