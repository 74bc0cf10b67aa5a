"""The decoder as the trunk and head graphs that `backends/pooled.py` runs.

A precision, float32 or int16, is the type of the weight products. All else is float32.
"""

from dataclasses import replace
from typing import Any

from onnx_ir import DataType, Value

from logitree_nodes.graphs.decoder import Decoder, Layer, Linear, Norm
from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators.attention import Layout, attention
from logitree_nodes.graphs.operators.head import head as project
from logitree_nodes.graphs.operators.norm import norm
from logitree_nodes.graphs.operators.product import product
from logitree_nodes.graphs.operators.rotation import Waves, rotation


def trunk(decoder: Decoder, precision: str, *, plain: bool) -> Graph:
    """Ids in; every layer's keys and values, and the last layer's input, into the pool."""
    net = _Net(decoder, precision, plain)
    graph = net.graph
    hidden = embed(graph, decoder, precision if plain else decoder.embedding.stored, net.positions)
    for index, layer in enumerate(decoder.layers):
        is_last = layer is decoder.layers[-1]
        linears = [layer.key, layer.value] if is_last else [layer.key, layer.value, layer.query]
        key, value, *query = net.product(norm(graph, hidden, layer.attention_norm), *linears)
        keys, values = net.kv_pools(index)
        key = net.placed(key, layer.key_norm, decoder.kv_heads)
        pools = store(graph, keys, net.slots, key), store(graph, values, net.slots, value)
        if not is_last:
            hidden = net.finish_layer(layer, hidden, query[0], pools)
    store(graph, net.hidden_pool(), net.slots, hidden)
    checksum = graph.op("ReduceSum", graph.op("ReduceSum", hidden, [1], keepdims=0))
    graph.output(checksum, "checksum", DataType.FLOAT, 1)
    return graph


def head(decoder: Decoder, precision: str, *, plain: bool) -> Graph:
    """Slots in; the rest of the last layer, and what is asked of the logits, out."""
    net = _Net(decoder, precision, plain)
    graph, layer = net.graph, decoder.layers[-1]
    hidden = graph.op("Gather", net.hidden_pool(), net.slots)
    [query] = net.product(norm(graph, hidden, layer.attention_norm), layer.query)
    hidden = net.finish_layer(layer, hidden, query, net.kv_pools(len(decoder.layers) - 1))
    project(graph, norm(graph, hidden, decoder.final_norm), decoder.head, precision)
    return graph


def embed(graph: Graph, decoder: Decoder, stored: str, positions: Value) -> Value:
    ids = graph.input("ids", DataType.INT64, "tokens")
    hidden = graph.gather_floats(decoder.embedding.rounded(stored), ids)
    if not decoder.learned_positions:
        return hidden
    places = graph.op("Add", positions, graph.input("offsets", DataType.INT64, "tokens"))
    return graph.op("Add", hidden, graph.gather_floats(decoder.learned_positions, places))


def store(graph: Graph, pool: Value, slots: Value, rows: Value) -> Value:
    updated = graph.op("ScatterND", pool, graph.op("Unsqueeze", slots, [1]), rows)
    graph.output_like(pool, updated, f"{pool.name}.out")
    return updated


class _Net:
    """The parts that both graphs are made of. Activations are [tokens, width] throughout."""

    def __init__(self, decoder: Decoder, precision: str, plain: bool) -> None:
        self._decoder, self._precision = decoder, precision
        self.graph = Graph(plain=plain)
        self._layout = Layout.inputs(self.graph, movable=decoder.rotary is not None)
        self.positions = self._layout.positions
        self.slots = self.graph.input("slots", DataType.INT64, "tokens")
        rotary = decoder.rotary
        self._placing = self._moving = Waves.of(rotary, decoder.context) if rotary else None
        if rotary and rotary.amplitude != 1:  # A key that is moved has its amplitude already.
            self._moving = Waves.of(replace(rotary, amplitude=1), decoder.context)

    def kv_pools(self, index: int) -> tuple[Value, Value]:
        shape = "capacity", self._decoder.layers[index].key.weight.shape[1]
        keys = self.graph.input(f"pool.keys.{index}", DataType.FLOAT, *shape)
        return keys, self.graph.input(f"pool.values.{index}", DataType.FLOAT, *shape)

    def hidden_pool(self) -> Value:
        width = self._decoder.embedding.shape[1]
        return self.graph.input("pool.hidden", DataType.FLOAT, "capacity", width)

    def product(self, rows: Value, *linears: Linear, **options: Any) -> list[Value]:
        return product(self.graph, rows, linears, self._precision, **options)

    def placed(self, rows: Value, head_norm: Norm | None, heads: int) -> Value:
        """Queries or keys, normed and turned to their positions."""
        graph, waves = self.graph, self._placing
        rows = norm(graph, rows, head_norm) if head_norm else rows
        return rotation(graph, rows, self.positions, waves, heads) if waves else rows

    def finish_layer(
        self, layer: Layer, hidden: Value, query: Value, pools: tuple[Value, Value]
    ) -> Value:
        decoder = self._decoder
        mixed = attention(
            self.graph,
            self.placed(query, layer.query_norm, decoder.heads),
            pools,
            self._layout,
            self._moving,
            heads=decoder.heads,
            kv_heads=decoder.kv_heads,
            scale=layer.attention_scale,
            window=layer.window,
        )
        [attended] = self.product(mixed, layer.output, residual=hidden)
        normed = norm(self.graph, hidden if layer.parallel else attended, layer.mlp_norm)
        widening = [layer.gate, layer.up] if layer.gate else [layer.up]
        [inner] = self.product(
            normed, *widening, activation=decoder.activation, gated=layer.gate is not None
        )
        return self.product(inner, layer.down, residual=attended)[0]
