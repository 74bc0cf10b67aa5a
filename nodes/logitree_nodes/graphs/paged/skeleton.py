"""The decoder as the trunk and head graphs that `backends/paged.py` runs.

Weights, the factors of products, keys and values have 16 bits. The residual stream, its norms and
the logits are float32.
"""

from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.graphs.checkpoint import Weight
from logitree_nodes.graphs.decoder import Decoder, Layer, Linear, Norm
from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators.norm import normalise
from logitree_nodes.graphs.operators.product import ACTIVATIONS
from logitree_nodes.graphs.operators.rotation import Waves
from logitree_nodes.graphs.paged.attention import Shape, attention
from logitree_nodes.graphs.paged.gate import gate, silu_gate
from logitree_nodes.graphs.paged.norm import add_norm
from logitree_nodes.graphs.paged.product import product, wide_product
from logitree_nodes.graphs.skeleton import embed, store

_LARGEST_PAGE = 256  # The fused operator wants a rotation for each row of a sequence's pages.


def trunk(decoder: Decoder, precision: str) -> Graph:
    """Ids in; every layer's keys and values into pages, and the last norm into slots."""
    net = _Trunk(decoder, precision)
    graph, norm = net.graph, decoder.layers[0].attention_norm
    stream = embed(graph, decoder, precision, net.positions)
    normed = normalise(graph, stream, norm.scale, norm.bias, norm.epsilon)
    next_norms = [*(layer.attention_norm for layer in decoder.layers[1:]), decoder.final_norm]
    for index, (layer, next_norm) in enumerate(zip(decoder.layers, next_norms, strict=True)):
        update = net.attend(index, layer, normed)
        if layer.parallel:
            norm = layer.mlp_norm
            normed = normalise(graph, stream, norm.scale, norm.bias, norm.epsilon)
            update = graph.op("Add", update, net.mlp(layer, normed))
        else:
            normed, stream = net.add_norm(stream, update, layer.mlp_norm)
            update = net.mlp(layer, normed)
        normed, stream = net.add_norm(stream, update, next_norm)
    store(graph, net.hidden_pool(), graph.input("slots", DataType.INT64, "tokens"), normed)
    graph.output(graph.op("ReduceSum", normed, [1]), "checksum", DataType.FLOAT, "tokens", 1)
    return graph


def head(decoder: Decoder, precision: str) -> Graph:
    """Slots in; their logits out, less the `means` of their rows.

    Logits may all lie near 1,000, where 16 bits have steps of 0.5 or 4.
    """
    net = _Net(decoder, precision)
    graph, (mean, centred) = net.graph, decoder.head.weight.about_its_mean()
    rows = graph.op("Gather", net.hidden_pool(), graph.input("slots", DataType.INT64, "rows"))
    logits = net.product(net.narrow(rows), [Linear(centred, decoder.head.bias)], wide=True)
    graph.output(logits, "logits", DataType.FLOAT, "rows", centred.shape[1])
    graph.output(graph.op("MatMul", rows, mean), "means", DataType.FLOAT, "rows", 1)
    return graph


class _Net:
    def __init__(self, decoder: Decoder, precision: str) -> None:
        self.graph, self._decoder, self._precision = Graph(), decoder, precision
        self._dtype, self._width = DataType[precision.upper()], decoder.embedding.shape[1]

    def hidden_pool(self) -> Value:
        return self.graph.input("pool.hidden", DataType.FLOAT, "capacity", self._width)

    def narrow(self, rows: Value) -> Value:
        return self.graph.cast(rows, self._dtype)

    def product(self, rows: Value, linears: Sequence[Linear], *, wide: bool = False) -> Value:
        """The results side by side."""
        matrix = Weight.joined([linear.weight.rounded(self._precision) for linear in linears])
        biases = [linear.bias for linear in linears if linear.bias]
        return (wide_product if wide else product)(
            self.graph,
            *(rows, matrix, Weight.joined(biases) if biases else None),
            dtype=int(self._dtype),
            wide=int(wide),
            depth=matrix.shape[0],
            width=matrix.shape[1],
        )[0]


class _Trunk(_Net):
    def __init__(self, decoder: Decoder, precision: str) -> None:
        super().__init__(decoder, precision)
        graph, rotary = self.graph, decoder.rotary
        self.positions = graph.input("positions", DataType.INT64, "tokens")
        self._layout = (
            graph.input("starts", DataType.INT32, "edges"),
            graph.input("pasts", DataType.INT32, "sequences"),
            graph.input("tables", DataType.INT32, "sequences", "blocks"),
            graph.input("bounds", DataType.INT32, 2),
            self.positions,
            graph.input("places", DataType.INT64, "tokens", 2),
        )
        self._waves: list[Weight | None] = [None, None]
        if rotary:
            waves = Waves.of(rotary, decoder.context + -decoder.context % _LARGEST_PAGE)
            self._waves = [waves.cosines.rounded(precision), waves.sines.rounded(precision)]

    def add_norm(self, stream: Value, update: Value, norm: Norm) -> list[Value]:
        operands, dtype = (stream, update, norm.scale, norm.bias), int(self._dtype)
        return add_norm(self.graph, *operands, dtype=dtype, epsilon=norm.epsilon, width=self._width)

    def mlp(self, layer: Layer, normed: Value) -> Value:
        widening = [layer.gate, layer.up] if layer.gate else [layer.up]
        activation = ACTIVATIONS[self._decoder.activation]
        [inner] = (silu_gate if layer.gate and activation == "silu" else gate)(
            self.graph,
            self.product(self.narrow(normed), widening),
            dtype=int(self._dtype),
            activation=activation,
            gated=len(widening) - 1,
            width=len(widening) * layer.up.weight.shape[1],
        )
        return self.product(inner, [layer.down], wide=True)

    def attend(self, index: int, layer: Layer, normed: Value) -> Value:
        graph, shape = self.graph, self._shape(layer)
        rows = self.product(self.narrow(normed), [layer.query, layer.key, layer.value])
        if self._dtype == DataType.FLOAT16 and not layer.key_norm:
            # An infinite key may just get a weight of 0. Like a norm, this makes NaN of it.
            zeros = np.zeros((sum(shape.widths), 1), np.float16)
            rows = graph.op("Add", rows, graph.op("MatMul", rows, zeros))
        sizes = "pages", "page", shape.kv_heads, shape.head_size
        pools = [graph.input(f"pool.{x}.{index}", self._dtype, *sizes) for x in ("keys", "values")]
        scales = (norm.scale if norm else None for norm in (layer.query_norm, layer.key_norm))
        operands = rows, *pools, *self._layout, *self._waves, *scales
        mixed, *updated = attention(graph, *operands, **shape._asdict())
        for pool, value in zip(pools, updated, strict=True):
            graph.output_like(pool, value, f"{pool.name}.out")
        return self.product(mixed, [layer.output], wide=True)

    def _shape(self, layer: Layer) -> Shape:
        decoder, rotary = self._decoder, self._decoder.rotary
        return Shape(
            dtype=int(self._dtype),
            heads=decoder.heads,
            kv_heads=decoder.kv_heads,
            head_size=layer.query.weight.shape[1] // decoder.heads,
            scale=layer.attention_scale,
            window=layer.window or 0,
            pairs=len(rotary.frequencies) if rotary else 0,
            interleaved=int(bool(rotary and rotary.interleaved)),
            epsilon=(layer.key_norm or layer.attention_norm).epsilon,
        )
