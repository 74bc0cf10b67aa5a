"""DeltaRule: one sequence's tokens through a recurrent layer's state, in float32."""

from typing import Any

import numpy as np
from onnx_ir import Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators import recurrence
from logitree_nodes.graphs.paged.operator import Operator
from logitree_nodes.runtime.arrays import Array

_TRIED_TOKENS = 70  # A device may work in chunks of 64.


def _fused(graph: Graph, *operands: Value, heads: int, key_size: int, **_: int) -> list[Value]:
    rows, decays, rates, speed, bias, state = operands
    matrices = graph.op("Reshape", state, [1, heads, key_size, -1])
    recalled, end = graph.ops(
        "com.microsoft.GatedDeltaNet",
        2,
        *(rows, None, None, None, decays, rates),
        *(graph.op("Transpose", matrices, perm=[0, 1, 3, 2]), speed, bias),
        gate_activation="softplus",
        beta_activation="sigmoid",
        qk_l2_norm=1,
    )
    end = graph.op("Transpose", end, perm=[0, 1, 3, 2])
    return [graph.op("Flatten", recalled), graph.op("Flatten", end)]


def _samples(
    random: np.random.Generator, *, key_heads: int, heads: int, **size: int
) -> list[Array]:
    width = 2 * key_heads * size["key_size"] + heads * size["value_size"]
    shapes: list[Any] = [(_TRIED_TOKENS, x) for x in (width, heads, heads)]
    shapes += [heads, heads, (1, heads * size["key_size"] * size["value_size"])]
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def _reference(
    *operands: Array, key_heads: int, heads: int, key_size: int, **_: int
) -> list[Array]:
    rows, decays, rates, speed, bias, state = operands
    matrices, recalled = state.reshape(heads, key_size, -1), []
    decays = np.exp(-np.exp(speed) * np.logaddexp(0, decays + bias))
    for row, decay, rate in zip(rows, decays, 1 / (1 + np.exp(-rates)), strict=True):
        pair, value = np.split(row, [2 * key_heads * key_size])
        pair = pair.reshape(2, key_heads, 1, key_size).repeat(heads // key_heads, axis=1)
        query, key = pair / np.sqrt(np.square(pair).sum(-1, keepdims=True) + 1e-6)
        matrices = matrices * decay[:, None, None]
        surprise = (value.reshape(heads, 1, -1) - key @ matrices) * rate[:, None, None]
        matrices = matrices + key.swapaxes(1, 2) * surprise
        recalled.append((query @ matrices).ravel() / key_size**0.5)
    return [np.array(recalled), matrices.reshape(1, -1)]


delta_rule = Operator(
    "DeltaRule", recurrence.delta_rule, {"GatedDeltaNet": _fused}, _samples, _reference
)
