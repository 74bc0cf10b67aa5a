"""NarrowExperts: `Experts` with rows and matrices in 16 bits. Its result is float32."""

from typing import Any

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators.experts import from_matrices
from logitree_nodes.graphs.paged import gate
from logitree_nodes.graphs.paged.operator import Operator
from logitree_nodes.runtime.arrays import Array

_GATED = {"silu": "swiglu", "gelu_tanh": "geglu"}
_TRIED_INNER = 64  # All the experts at their own width would take gigabytes.


def _fused(graph: Graph, *operands: Value, dtype: int, top: int, **kind: Any) -> list[Value]:
    rows, logits, widening, down = operands
    mixed = graph.op(
        "com.microsoft.MoE",
        *(rows, graph.cast(logits, DataType(dtype)), widening, None, down),
        k=top,
        normalize_routing_weights=kind["normalised"],
        activation_type=_GATED.get(kind["activation"], kind["activation"]),
        swiglu_fusion=1,
        activation_alpha=1.0,
        activation_beta=0.0,
    )
    return [graph.cast(mixed, DataType.FLOAT)]


def _samples(
    random: np.random.Generator, *, dtype: int, count: int, depth: int, inner: int, **_: Any
) -> list[Array]:
    """The logits are far enough apart that no rounding changes a choice."""
    rows, widening, down = (
        (random.standard_normal(shape, np.float32) / spread**0.5).astype(DataType(dtype).numpy())
        for shape, spread in (
            ((5, depth), 1),
            ((count, 2 * inner, depth), depth),
            ((count, depth, inner), inner),
        )
    )
    logits = np.array([random.permutation(count) / -8 for _ in rows], np.float32)
    return [rows, logits, widening, down]


def _reference(*operands: Array, top: int, normalised: int, **kind: Any) -> list[Array]:
    rows, logits, widening, down = operands
    mixed = np.zeros_like(rows)
    for total, row, odds in zip(mixed, rows, np.exp(logits), strict=True):
        chosen = np.argsort(-odds, kind="stable")[:top]
        for index in chosen:
            halves = (widening[index] @ row).reshape(-1, 2).T.reshape(1, -1)
            [[inner]] = gate.reference(halves, activation=kind["activation"], gated=1)
            share = odds[index] / (odds[chosen] if normalised else odds).sum()
            total += share * (down[index] @ inner)
    return [mixed]


experts = Operator(
    "NarrowExperts",
    from_matrices,
    {"MoE": _fused},
    _samples,
    _reference,
    on_trial=lambda inner, **others: others | {"inner": min(inner, _TRIED_INNER + inner % 64)},
)
