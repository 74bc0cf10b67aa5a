"""Experts: each row through the gated MLPs that its router's logits choose, and their weighted sum.

The weights of all the experts are one tensor for each of an MLP's two products.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators.panels import PANEL, columns_of, pack, unpack
from logitree_nodes.graphs.operators.product import ACTIVATIONS, activate
from logitree_nodes.models.checkpoint import Weight
from logitree_nodes.models.decoder import Experts, Linear, Mlp
from logitree_nodes.runtime.arrays import Array


def experts(graph: Graph, rows: Value, logits: Value, layer: Experts, precision: str) -> Value:
    packing = partial(pack, quantised=precision == "int16")
    operands: list[Weight | None] = []
    for each in (
        [packing(widening(mlp), gated=True) for mlp in layer.mlps],
        [packing([mlp.down], gated=False) for mlp in layer.mlps],
    ):
        scales = [own.scales for own in each if own.scales]
        operands += _joined([own.weights for own in each]), _joined(scales) if scales else None
    operands.append(layer.factors)
    return graph.call("Experts", _body, rows, logits, *operands, **attributes(layer))[0]


def attributes(layer: Experts) -> dict[str, Any]:
    first = layer.mlps[0]
    return {
        "count": len(layer.mlps),
        "top": layer.top,
        "normalised": int(layer.normalised),
        "activation": ACTIVATIONS[first.activation],
        "depth": first.down.width,
        "inner": first.up.width,
    }


def widening(mlp: Mlp) -> list[Linear]:
    return [linear for linear in (mlp.gate, mlp.up) if linear]


def _joined(parts: Sequence[Weight]) -> Weight:
    """Along their first axis, with one of them in memory at a time."""
    first, dtypes = parts[0], {part.dtype for part in parts}
    dtype, shape = dtypes.pop() if len(dtypes) == 1 else "float32", first.shape

    def load() -> Array:
        whole = np.empty((len(parts), *shape), dtype)
        for own, part in zip(whole, parts, strict=True):
            own[:] = part.load()
        return whole.reshape(-1, *shape[1:])

    return Weight(first.name, (len(parts) * shape[0], *shape[1:]), load, dtype)


def _body(
    graph: Graph, rows: Value, logits: Value, *weights: Value, **settings: Any
) -> list[Value]:
    count, depth, inner = (settings[name] for name in ("count", "depth", "inner"))

    def stack(packed: Sequence[Value], inputs: int, width: int, gated: bool) -> list[Value]:
        """[experts, inputs, width], for the gate too if there is one."""
        places, panels = columns_of([width], gated)
        widths = [count * panels * PANEL]
        [whole] = unpack(
            graph, packed[0], packed[1], None, depth=inputs, widths=widths, gated=False
        )
        by_expert = graph.op("Reshape", whole.weight, [inputs, count, -1])
        by_expert = graph.op("Transpose", by_expert, perm=[1, 0, 2])
        return [graph.op("Gather", by_expert, own, axis=2) for own in places]

    gate, up = stack(weights[:2], depth, inner, True)
    [down] = stack(weights[2:4], inner, depth, False)

    def expert(body: Graph, own: Value, index: Value) -> Value:
        def times(left: Value, right: Value) -> Value:
            return body.op("MatMul", left, body.op("Gather", right, index))

        activated = activate(body, times(own, gate), settings["activation"])
        return times(body.op("Mul", activated, times(own, up)), down)

    return [mix(graph, rows, logits, weights[4], expert, **settings)]


def mix(
    graph: Graph,
    rows: Value,
    logits: Value,
    factors: Value | None,
    expert: Callable[[Graph, Value, Value], Value],
    *,
    count: int,
    top: int,
    normalised: int,
    depth: int,
    **_: Any,
) -> Value:
    """A pair is a token and one of its choices. Only experts that have a pair run."""
    finite = graph.op("Where", graph.op("Equal", logits, logits), logits, np.zeros((), np.float32))
    chosen = graph.ops("TopK", 2, finite, [top])[1]
    shares = graph.op("GatherElements", graph.op("Softmax", logits), chosen, axis=1)
    if normalised:
        shares = graph.op(
            "Div", shares, graph.op("MatMul", shares, np.ones((top, top), np.float32))
        )
    if factors is not None:
        shares = graph.op("Mul", shares, graph.op("Gather", factors, chosen))
    pairs = graph.op("Equal", np.arange(count)[:, None], graph.op("Reshape", chosen, [-1]))
    loads = graph.op("ReduceSum", graph.cast(pairs, DataType.FLOAT), [1], keepdims=0)
    used = graph.op("Squeeze", graph.op("NonZero", loads), [0])

    def run(body: Graph, at: Value) -> Value:
        """With a spare row, since a single one takes a matrix kernel that rounds differently."""
        index = body.op("Gather", used, at)
        own = body.op("Squeeze", body.op("NonZero", body.op("Gather", pairs, index)), [0])
        tokens = body.op("Concat", body.op("Div", own, np.array(top)), [0], axis=0)
        return body.op("Slice", expert(body, body.op("Gather", rows, tokens), index), [0], [-1])

    each = graph.collect(graph.size(used), run, onto=graph.sequence())
    results = graph.op("ConcatFromSequence", each, axis=0)
    places = graph.op("Unsqueeze", graph.op("Gather", graph.op("NonZero", pairs), np.array(1)), [1])
    results = graph.op("Reshape", graph.op("ScatterND", results, places, results), [-1, top, depth])
    terms = graph.op("Mul", results, graph.op("Unsqueeze", shares, [2]))
    total, *others = (graph.op("Gather", terms, np.array(at), axis=1) for at in range(top))
    for term in others:  # ReduceSum's order would depend on the number of rows.
        total = graph.op("Add", total, term)
    return total
