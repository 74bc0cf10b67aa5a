"""Product: rows times one or more matrices, with the bias, activation, gate and residual."""

from collections.abc import Sequence

from onnx_ir import Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators.panels import Matrix, pack, unpack
from logitree_nodes.models.decoder import Linear

ACTIVATIONS = {
    None: "identity",
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "sigmoid": "sigmoid",
    "silu": "silu",
    "swish": "silu",
}


def product(
    graph: Graph,
    rows: Value,
    linears: Sequence[Linear],
    precision: str,
    *,
    activation: str | None = None,
    gated: bool = False,
    residual: Value | None = None,
) -> list[Value]:
    """A result for each linear. If `gated` there is one: the first, activated, times the second."""
    return graph.call(
        "Product",
        _body,
        rows,
        *pack(linears, gated=gated, quantised=precision == "int16"),
        residual,
        depth=linears[0].weight.shape[0],
        widths=[linear.weight.shape[1] for linear in (linears[:1] if gated else linears)],
        activation=ACTIVATIONS[activation],
        gated=int(gated),
    )


def multiply(graph: Graph, rows: Value, matrix: Matrix) -> Value:
    weight, bias = matrix
    result = graph.op("MatMul", rows, weight)
    return result if bias is None else graph.op("Add", result, bias)


def _body(
    graph: Graph,
    rows: Value,
    weights: Value,
    scales: Value | None,
    bias: Value | None,
    residual: Value | None,
    *,
    depth: int,
    widths: list[int],
    activation: str,
    gated: bool,
) -> list[Value]:
    """With int16 weights the kernel also rounds the rows to int16, which this does not."""
    matrices = unpack(graph, weights, scales, bias, depth=depth, widths=widths, gated=gated)
    results = [multiply(graph, rows, matrix) for matrix in matrices]
    if gated:
        results = [graph.op("Mul", activate(graph, results[0], activation), results[1])]
    else:
        results = [activate(graph, result, activation) for result in results]
    return results if residual is None else [graph.op("Add", residual, *results)]


def activate(graph: Graph, rows: Value, activation: str) -> Value:
    match activation:
        case "silu":
            return graph.op("Mul", rows, graph.op("Sigmoid", rows))
        case "sigmoid":
            return graph.op("Sigmoid", rows)
        case "relu":
            return graph.op("Relu", rows)
        case "gelu":
            return graph.op("Gelu", rows)
        case "gelu_tanh":
            return graph.op("Gelu", rows, approximate="tanh")
    return rows
