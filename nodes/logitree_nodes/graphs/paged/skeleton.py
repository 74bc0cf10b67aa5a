"""The decoder as the trunk and head graphs that `backends/paged.py` runs.

Weights, products, keys and values have 16 bits. The residual stream, its norms and the reducer are
float32.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.graphs.checkpoint import Weight
from logitree_nodes.graphs.decoder import (
    Attention,
    Decoder,
    Experts,
    KeysValues,
    Linear,
    Mlp,
    Norm,
    Recurrence,
    Rotary,
    bodies,
)
from logitree_nodes.graphs.flow import Flow
from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators import experts as plain_experts
from logitree_nodes.graphs.operators.head import capped
from logitree_nodes.graphs.operators.norm import normalise
from logitree_nodes.graphs.operators.product import ACTIVATIONS, activate
from logitree_nodes.graphs.operators.recurrence import in_segments, sizes
from logitree_nodes.graphs.operators.rotation import Waves
from logitree_nodes.graphs.paged.attention import Shape, attention
from logitree_nodes.graphs.paged.delta_rule import delta_rule
from logitree_nodes.graphs.paged.experts import experts
from logitree_nodes.graphs.paged.gate import gate, silu_gate
from logitree_nodes.graphs.paged.norm import add_norm
from logitree_nodes.graphs.paged.product import product

_LARGEST_PAGE = 256  # The fused operator wants a rotation for each row of a sequence's pages.


def trunk(decoder: Decoder, precision: str) -> Graph:
    """Ids in; every layer's keys and values into pages, and the last norm into slots."""
    net = _Trunk(decoder, precision)
    graph = net.graph
    net.embed()
    net.run(decoder.steps)
    normed, slots = net.read(decoder.final_norm), graph.input("slots", DataType.INT64, "tokens")
    net.store("pool.hidden", slots, normed, decoder.embedding.shape[1])
    graph.output(graph.op("ReduceSum", normed, [1]), "checksum", DataType.FLOAT, "tokens", 1)
    return graph


def head(decoder: Decoder) -> Graph:
    """Slots in; their logits out, less the `means` of their rows.

    Logits may all lie near 1,000, where 16 bits have steps of 0.5 or 4. What is left of them is
    small, as normed rows are, so this product takes float16's finer steps in either precision.
    """
    graph, (mean, centred) = Graph(), decoder.head.weight.about_its_mean()
    pool = graph.input("pool.hidden", DataType.FLOAT, "capacity", centred.shape[0])
    rows = graph.op("Gather", pool, graph.input("slots", DataType.INT64, "rows"))
    narrow = graph.cast(rows, DataType.FLOAT16)
    logits = _product(graph, narrow, [Linear(centred, decoder.head.bias)], "float16", wide=True)
    means = graph.op("MatMul", rows, mean)
    if decoder.logit_cap:
        logits = capped(graph, graph.op("Add", logits, means), decoder.logit_cap)
        means = graph.op("Sub", means, means)
    graph.output(logits, "logits", DataType.FLOAT, "rows", centred.shape[1])
    graph.output(means, "means", DataType.FLOAT, "rows", 1)
    return graph


def _product(
    graph: Graph, rows: Value, linears: Sequence[Linear], precision: str, *, wide: bool
) -> Value:
    """The results side by side, in float32 if `wide`."""
    matrix = Weight.joined([linear.weight.rounded(precision) for linear in linears])
    dtype, (depth, width) = int(DataType[precision.upper()]), matrix.shape
    biases = [linear.bias for linear in linears if linear.bias]
    bias = Weight.joined(biases) if biases else None
    inside = bias.rounded(precision) if bias and not wide else None
    [result] = product(graph, rows, matrix, inside, dtype=dtype, depth=depth, width=width)
    if not wide:
        return result
    result = graph.cast(result, DataType.FLOAT)
    return graph.op("Add", result, bias) if bias else result


class _Trunk(Flow):
    def __init__(self, decoder: Decoder, precision: str) -> None:
        super().__init__(graph := Graph(), decoder)
        self._precision, self._dtype = precision, DataType[precision.upper()]
        self._layout = (
            graph.input("starts", DataType.INT32, "edges"),
            graph.input("pasts", DataType.INT32, "sequences"),
            graph.input("tables", DataType.INT32, "sequences", "blocks"),
            graph.input("bounds", DataType.INT32, 2),
            self.positions,
            graph.input("places", DataType.INT64, "tokens", 2),
        )
        self._narrowed: dict[Value, Value] = {}
        self._narrow_waves = cache(self._fused_waves)
        self._placed: dict[KeysValues, tuple[Value, Value]] = {}
        self._pools: dict[KeysValues, list[Value]] = {}

    def table(self, weight: Weight) -> Weight:
        return weight.rounded(self._precision)

    def norm(self, rows: Value, weights: Norm | None) -> Value:
        if not weights:
            return rows
        by_head = self.graph.op("Reshape", rows, [0, -1, *weights.scale.shape])
        normed = normalise(self.graph, by_head, weights.scale, weights.bias, weights.epsilon)
        return self.graph.op("Reshape", normed, [0, -1])

    def add_norm(self, stream: Value, update: Value, weights: Norm) -> list[Value]:
        operands, [width] = (stream, update, weights.scale, weights.bias), weights.scale.shape
        settings = {"dtype": int(self._dtype), "epsilon": weights.epsilon, "width": width}
        return add_norm(self.graph, *operands, **settings)

    def project(
        self, rows: Value, linear: Linear, activation: str | None = None, onto: Value | None = None
    ) -> Value:
        return activate(self.graph, self._product(rows, linear, wide=True), ACTIVATIONS[activation])

    def scaled(self, rows: Value, factors: Value) -> Value:
        return super().scaled(self.graph.cast(rows, DataType.FLOAT), factors)

    def widen(self, rows: Value, mlp: Mlp) -> Value:
        linears = [mlp.gate, mlp.up] if mlp.gate else [mlp.up]
        activation = ACTIVATIONS[mlp.activation]
        [inner] = (silu_gate if mlp.gate and activation == "silu" else gate)(
            self.graph,
            self._product(rows, *linears),
            dtype=int(self._dtype),
            activation=activation,
            gated=len(linears) - 1,
            width=len(linears) * mlp.up.width,
        )
        return self._is_narrow(inner)

    def recur(self, rows: Value, inputs: Value, layer: Recurrence, states: Value) -> list[Value]:
        gates = (self.project(rows, linear) for linear in (layer.decay, layer.rate))
        weights = map(self.graph.value, (layer.decay_speed, layer.decay_bias))
        operands = inputs, *gates, *weights, self.segments, states
        return in_segments(delta_rule.__call__)(
            self.graph, *operands, dtype=int(self._dtype), **sizes(layer)
        )

    def consult(self, rows: Value, router_rows: Value, layer: Experts) -> Value:
        logits = self.graph.op("MatMul", router_rows, layer.router.weight)
        weights = plain_experts.matrices(layer, self._precision)
        settings = plain_experts.attributes(layer) | {"dtype": int(self._dtype)}
        return experts(self.graph, self._narrow(rows), logits, *weights, **settings)[0]

    def attend(self, rows: Value, layer: Attention) -> Value:
        graph, kept, fusing = self.graph, layer.kept, self._fuses_placing(layer)
        rotary = kept.rotary if fusing else None
        norms = (layer.query_norm, kept.key_norm) if fusing else (None, None)
        joined = (
            self._product(rows, layer.query, kept.key, kept.value)
            if fusing
            else self._place(rows, layer)
        )
        shape = self._shape(layer, rotary)
        if self._dtype == DataType.FLOAT16 and not norms[1]:
            # An infinite key may just get a weight of 0. Like a norm, this makes NaN of it.
            zeros = np.zeros((sum(shape.widths), 1), np.float16)
            joined = graph.op("Add", joined, graph.op("MatMul", joined, zeros))
        pools = self._pools.get(kept) or self._new_pools(kept)
        waves = self._narrow_waves(rotary) if rotary else (None, None)
        weights = *waves, *(norm.scale if norm else None for norm in norms)
        mixed, *updated = attention(
            graph, joined, *pools, *self._layout, *weights, **shape._asdict()
        )
        if updated:
            self._pools[kept] = list(map(graph.update, pools, updated))
        return self._is_narrow(mixed)

    def _fuses_placing(self, layer: Attention) -> bool:
        """Whether the operator's own norms and rotation are all that this layer needs."""
        kept, layers = layer.kept, bodies(self.decoder.steps, Attention)
        widths = {norm and norm.scale.shape[0] for norm in (layer.query_norm, kept.key_norm)}
        is_shared = sum(other.kept is kept for other in layers) > 1
        extras = is_shared, kept.value_norm, layer.query_factors, self.decoder.short_context
        return widths in ({None}, {kept.head_size}) and not any(extras)

    def _place(self, rows: Value, layer: Attention) -> Value:
        if (kept := layer.kept) not in self._placed:
            keys, values = (self.project(rows, linear) for linear in (kept.key, kept.value))
            self._placed[kept] = self.placed(keys, values, kept)
        queries = self.placed_queries(self.project(rows, layer.query), layer)
        return self._narrow(self.graph.op("Concat", queries, *self._placed[kept], axis=1))

    def _shape(self, layer: Attention, rotary: Rotary | None) -> Shape:
        kept = layer.kept
        return Shape(
            dtype=int(self._dtype),
            heads=layer.heads,
            kv_heads=kept.heads,
            head_size=kept.head_size,
            scale=layer.scale,
            window=layer.window or 0,
            pairs=len(rotary.frequencies) if rotary else 0,
            interleaved=int(bool(rotary and rotary.interleaved)),
            epsilon=(kept.key_norm or self.decoder.final_norm).epsilon,
            cap=float(layer.cap or 0),
            writes=int(kept not in self._pools),
        )

    def _new_pools(self, kept: KeysValues) -> list[Value]:
        index, shape = self.decoder.kept.index(kept), ("pages", "page", kept.heads, kept.head_size)
        return [
            self.graph.input(f"pool.{x}.{index}", self._dtype, *shape) for x in ("keys", "values")
        ]

    def _fused_waves(self, rotary: Rotary) -> tuple[Weight, Weight]:
        waves = Waves.of(rotary, self.decoder.context + -self.decoder.context % _LARGEST_PAGE)
        return waves.cosines.rounded(self._precision), waves.sines.rounded(self._precision)

    def _product(self, rows: Value, *linears: Linear, wide: bool = False) -> Value:
        return _product(self.graph, self._narrow(rows), linears, self._precision, wide=wide)

    def _narrow(self, rows: Value) -> Value:
        if rows not in self._narrowed:
            self._narrowed[rows] = self.graph.cast(rows, self._dtype)
        return self._narrowed[rows]

    def _is_narrow(self, rows: Value) -> Value:
        return self._narrowed.setdefault(rows, rows)
