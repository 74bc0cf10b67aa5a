"""The one decoder skeleton, written as the trunk and head graphs that `engine/model.py` runs.

A precision is the type of the weight products, and of the keys and values in the pool. The residual
stream, norms, rotations, attention and the logits that come out are float32 in any.
"""

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.builder.attention import TiledAttention
from logitree_nodes.builder.decoder import Decoder, Layer, Linear, Norm
from logitree_nodes.builder.graph import Graph
from logitree_nodes.builder.rotation import Rotation


def trunk(decoder: Decoder, precision: str) -> Graph:
    """Ids in; every layer's keys and values, and the last layer's input, into the pool."""
    net = _Net(decoder, precision)
    graph = net.graph
    ids = graph.input("ids", DataType.INT64, "tokens")
    hidden = graph.gather_floats(decoder.embedding.rounded(precision), ids)
    if decoder.learned_positions:
        places = graph.op("Add", net.positions, graph.input("offsets", DataType.INT64, "tokens"))
        hidden = graph.op("Add", hidden, graph.gather_floats(decoder.learned_positions, places))
    for index, layer in enumerate(decoder.layers):
        normed = net.norm(hidden, layer.attention_norm)
        keys, values = net.kv_pools(index)
        key = net.heads(normed, layer.key, layer.key_norm, decoder.kv_heads)
        keys = net.store(keys, net.narrow(key))
        values = net.store(values, net.narrow(net.linear(normed, layer.value)))
        if layer is not decoder.layers[-1]:
            hidden = net.finish_layer(layer, hidden, normed, keys, values)
    net.store(net.hidden_pool(), hidden)
    checksum = graph.op("ReduceSum", graph.op("ReduceSum", hidden, [1], keepdims=0))
    graph.output(checksum, "checksum", DataType.FLOAT, 1)
    return graph


def head(decoder: Decoder, precision: str) -> Graph:
    """Slots in; the rest of the last layer, and the logits, out."""
    net = _Net(decoder, precision)
    graph, layer = net.graph, decoder.layers[-1]
    hidden = graph.op("Gather", net.hidden_pool(), net.slots)
    keys, values = net.kv_pools(len(decoder.layers) - 1)
    hidden = net.finish_layer(layer, hidden, net.norm(hidden, layer.attention_norm), keys, values)
    logits = net.project(net.norm(hidden, decoder.final_norm), decoder.head)
    graph.output(logits, "logits", DataType.FLOAT, "tokens", decoder.head.weight.shape[1])
    return graph


class _Net:
    """The parts that both graphs are made of. Activations are [tokens, width] throughout."""

    def __init__(self, decoder: Decoder, precision: str) -> None:
        self._decoder, self._precision = decoder, precision
        self._narrow = DataType.from_numpy(np.dtype(precision))
        self.graph = Graph()
        self.positions = self.graph.input("positions", DataType.INT64, "tokens")
        self.slots = self.graph.input("slots", DataType.INT64, "tokens")
        windows = [layer.window for layer in decoder.layers]
        self._rotation = decoder.rotary and Rotation(
            self.graph, decoder.rotary, self.positions, decoder.context, decoder.kv_heads
        )
        turn = self._rotation.move_keys if self._rotation else None
        self._attention = TiledAttention(self.graph, self.positions, windows, turn)

    def kv_pools(self, index: int) -> list[Value]:
        width = self._decoder.layers[index].key.weight.shape[1]
        names = f"pool.keys.{index}", f"pool.values.{index}"
        return [self.graph.input(name, self._narrow, "capacity", width) for name in names]

    def hidden_pool(self) -> Value:
        width = self._decoder.embedding.shape[1]
        return self.graph.input("pool.hidden", DataType.FLOAT, "capacity", width)

    def store(self, pool: Value, rows: Value) -> Value:
        updated = self.graph.op(
            "ScatterND", pool, self.graph.op("Unsqueeze", self.slots, [1]), rows
        )
        self.graph.output_like(pool, updated, f"{pool.name}.out")
        return updated

    def finish_layer(
        self, layer: Layer, hidden: Value, normed: Value, keys: Value, values: Value
    ) -> Value:
        mixed = self._attention(
            self.heads(normed, layer.query, layer.query_norm, self._decoder.heads),
            keys,
            values,
            layer.window,
            q_num_heads=self._decoder.heads,
            kv_num_heads=self._decoder.kv_heads,
            scale=layer.attention_scale,
        )
        attended = self.graph.op("Add", hidden, self.linear(mixed, layer.output))
        normed = self.norm(hidden if layer.parallel else attended, layer.mlp_norm)
        inner = self._activate(self.linear(normed, layer.gate or layer.up))
        if layer.gate:
            inner = self.graph.op("Mul", inner, self.linear(normed, layer.up))
        return self.graph.op("Add", attended, self.linear(inner, layer.down))

    def narrow(self, rows: Value) -> Value:
        return rows if self._narrow == DataType.FLOAT else self.graph.cast(rows, self._narrow)

    def linear(self, rows: Value, linear: Linear) -> Value:
        product = self.graph.op("MatMul", self.narrow(rows), linear.weight.rounded(self._precision))
        if self._narrow != DataType.FLOAT:
            product = self.graph.cast(product, DataType.FLOAT)
        return self.graph.op("Add", product, linear.bias) if linear.bias else product

    def project(self, rows: Value, head: Linear) -> Value:
        """Logits may all lie near 1,000, where float16 has steps of 0.5. Their mean stays wide."""
        if self._narrow == DataType.FLOAT:
            return self.linear(rows, head)
        mean, centred = head.weight.about_its_mean()
        shared = self.graph.op("MatMul", rows, mean)
        return self.graph.op("Add", self.linear(rows, Linear(centred, head.bias)), shared)

    def norm(self, rows: Value, norm: Norm) -> Value:
        if norm.bias:
            return self.graph.op(
                "LayerNormalization", rows, norm.scale, norm.bias, epsilon=norm.epsilon
            )
        return self.graph.op("RMSNormalization", rows, norm.scale, epsilon=norm.epsilon)

    def heads(self, rows: Value, linear: Linear, norm: Norm | None, count: int) -> Value:
        """Queries or keys, turned to their positions."""
        graph, rows = self.graph, self.linear(rows, linear)
        if norm:
            apart = graph.op("Reshape", rows, [0, count, -1])
            rows = graph.op("Reshape", self.norm(apart, norm), [0, -1])
        return self._rotation.place(rows, count) if self._rotation else rows

    def _activate(self, rows: Value) -> Value:
        match self._decoder.activation:
            case "silu" | "swish":
                return self.graph.op("Mul", rows, self.graph.op("Sigmoid", rows))
            case "relu":
                return self.graph.op("Relu", rows)
            case "gelu":
                return self.graph.op("Gelu", rows)
            case "gelu_fast" | "gelu_new" | "gelu_pytorch_tanh":
                return self.graph.op("Gelu", rows, approximate="tanh")
