"""The products of a build for a GPU. Its weights lie as checkpoints store them, [width, depth].

A kernel rounds the rows to the operator's `precision`, which these bodies do not.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators import experts
from logitree_nodes.graphs.operators.head import capped
from logitree_nodes.graphs.operators.product import ACTIVATIONS, activate
from logitree_nodes.models.checkpoint import Stack, Weight
from logitree_nodes.models.decoder import Experts, Linear


def matrix_product(
    graph: Graph,
    rows: Value,
    linears: Sequence[Linear],
    precision: str,
    *,
    activation: str | None = None,
    gated: bool = False,
    residual: Value | None = None,
) -> Value:
    """The results side by side. If `gated` there is one: the first, activated, times the second.

    A kernel adds to the residual in place, so all that reads it must come before this.
    """
    groups = [linears] if gated else [[linear] for linear in linears]
    operands = rows, _stack(groups, precision), _biases(groups), residual
    settings = {"precision": precision, "activation": ACTIVATIONS[activation], "gated": int(gated)}
    return graph.call("MatrixProduct", activated_product, *operands, **settings)[0]


def logits(graph: Graph, rows: Value, linear: Linear, precision: str, cap: float | None) -> None:
    """Ends a graph. Normed rows are small, so bfloat16 too takes float16's finer steps here."""
    precision = "float16" if precision == "bfloat16" else precision
    operands = rows, _stack([[linear]], precision), linear.bias
    [result] = graph.call(
        "Logits", capped_product, *operands, precision=precision, cap=float(cap or 0)
    )
    graph.output(result, "logits", DataType.FLOAT, "tokens", linear.width)


def matrix_experts(
    graph: Graph, rows: Value, logits: Value, layer: Experts, precision: str, residual: Value | None
) -> Value:
    widening = _stack([experts.widening(mlp) for mlp in layer.mlps], precision)
    down = _stack([[mlp.down] for mlp in layer.mlps], precision)
    operands = rows, logits, widening, down, layer.factors, residual
    settings = experts.attributes(layer)
    return graph.call("MatrixExperts", mixed_experts, *operands, precision=precision, **settings)[0]


def _narrowest(weights: Sequence[Weight], precision: str) -> str:
    """The type that they are stored in. For float32 it has 16 bits if that loses nothing."""
    stored = {weight.stored for weight in weights}
    return stored.pop() if precision == "float32" and len(stored) == 1 else precision


def _stack(groups: Sequence[Sequence[Linear]], precision: str) -> Weight:
    matrices = [[linear.weight.transposed() for linear in group] for group in groups]
    return Stack.of(matrices, _narrowest([x for group in matrices for x in group], precision))


def _biases(groups: Sequence[Sequence[Linear]]) -> Weight | None:
    linears = [linear for group in groups for linear in group]
    if not any(linear.bias for linear in linears):
        return None

    def load() -> np.ndarray:
        each = ([x.bias.load() if x.bias else np.zeros(x.width) for x in own] for own in groups)
        return np.concatenate([np.stack(group, axis=1).ravel() for group in each])

    return Weight(linears[0].weight.name, (sum(linear.width for linear in linears),), load)


def _times(graph: Graph, rows: Value, weights: Value, bias: Value | None = None) -> Value:
    result = graph.op("MatMul", rows, graph.cast(graph.op("Transpose", weights), DataType.FLOAT))
    return result if bias is None else graph.op("Add", result, bias)


def _gated(graph: Graph, both: Value, activation: str) -> Value:
    gate, up = (graph.op("Slice", both, [at], [1 << 31], [1], [2]) for at in (0, 1))
    return graph.op("Mul", activate(graph, gate, activation), up)


def activated_product(
    graph: Graph, *operands: Any, activation: str, gated: int, **_: str
) -> list[Value]:
    rows, weights, bias, residual = operands
    result = (_gated if gated else activate)(graph, _times(graph, rows, weights, bias), activation)
    return [result if residual is None else graph.op("Add", residual, result)]


def capped_product(graph: Graph, *operands: Any, cap: float, **_: str) -> list[Value]:
    return [capped(graph, _times(graph, *operands), cap)]


def mixed_experts(graph: Graph, *operands: Any, **settings: Any) -> list[Value]:
    rows, logits, *stacks, factors, residual = operands
    widening, down = (
        graph.op("Reshape", stack, [settings["count"], -1, settings[depth]])
        for stack, depth in zip(stacks, ("depth", "inner"), strict=True)
    )

    def expert(body: Graph, own: Value, index: Value) -> Value:
        def times(left: Value, stack: Value) -> Value:
            matrix = body.cast(body.op("Gather", stack, index), DataType.FLOAT)
            return body.op("Gemm", left, matrix, transB=1)

        return times(_gated(body, times(own, widening), settings["activation"]), down)

    mixed = experts.mix(graph, rows, logits, factors, expert, **settings)
    return [mixed if residual is None else graph.op("Add", residual, mixed)]
