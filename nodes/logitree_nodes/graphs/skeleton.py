"""The decoder as the trunk and head graphs that `backends/pooled.py` runs.

A precision, float32 or int16, is the type of the weight products. All else is float32.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from onnx_ir import DataType, Value

from logitree_nodes.graphs.checkpoint import Weight
from logitree_nodes.graphs.decoder import (
    Attention,
    Block,
    Decoder,
    Experts,
    KeysValues,
    Linear,
    Lookup,
    Mlp,
    Recurrence,
    Rotary,
    Step,
    bodies,
)
from logitree_nodes.graphs.flow import Flow
from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators.attention import Layout, attention
from logitree_nodes.graphs.operators.experts import experts
from logitree_nodes.graphs.operators.head import head as project
from logitree_nodes.graphs.operators.product import product
from logitree_nodes.graphs.operators.recurrence import recurrence
from logitree_nodes.graphs.operators.rotation import Waves


def trunk(decoder: Decoder, precision: str, *, plain: bool) -> Graph:
    """Ids in; all that later tokens need, and what the head goes on from, into the pool."""
    net, split = _Net(decoder, precision, plain), _split(decoder)
    graph, hidden = net.graph, decoder.embedding.shape[1]
    net.embed()
    net.run(decoder.steps[:split])
    net.keep_ahead(decoder.steps[split : split + 1])
    net.store("pool.hidden", net.slots, stream := net.read(), hidden)
    if any(bodies(decoder.steps[split:], Lookup)):
        net.store("pool.embedded", net.slots, net.embedded, hidden)
        ids = graph.op("Unsqueeze", graph.cast(net.ids, DataType.FLOAT), [1])
        net.store("pool.ids", net.slots, ids, 1)
    checksum = graph.op("ReduceSum", graph.op("ReduceSum", stream, [1], keepdims=0))
    graph.output(checksum, "checksum", DataType.FLOAT, 1)
    return graph


def head(decoder: Decoder, precision: str, *, plain: bool) -> Graph:
    """Slots in; the rest of the steps, and what is asked of the logits, out."""
    net, rest = _Net(decoder, precision, plain), decoder.steps[_split(decoder) :]
    graph, hidden = net.graph, decoder.embedding.shape[1]
    net.stream = graph.op("Gather", net.pool("pool.hidden", hidden), net.slots)
    if any(bodies(rest, Lookup)):
        net.embedded = graph.op("Gather", net.pool("pool.embedded", hidden), net.slots)
        ids = graph.op("Squeeze", graph.op("Gather", net.pool("pool.ids", 1), net.slots), [1])
        net.ids = graph.cast(ids, DataType.INT64)
    for kept in dict.fromkeys(each.kept for each in bodies(rest, Attention)):
        keys, values = (net.pool(name, kept.key.width) for name in net.pool_names(kept))
        net.pools[kept] = keys, values
    net.run(rest)
    project(graph, net.read(decoder.final_norm), decoder.head, precision, decoder.logit_cap)
    return graph


def _split(decoder: Decoder) -> int:
    """The head's first step: the one that makes the last keys, unless a recurrence follows it."""
    split, seen = 0, set[KeysValues]()
    for at, step in enumerate(decoder.steps):
        if fresh := {each.kept for each in bodies([step], Attention)} - seen:
            split, seen = at, seen | fresh
        if any(bodies([step], Recurrence)):
            split = at + 1
    return split


class _Net(Flow):
    adds_in_products = True

    def __init__(self, decoder: Decoder, precision: str, plain: bool) -> None:
        super().__init__(Graph(plain=plain), decoder)
        self._precision, movable = precision, not decoder.learned_positions
        self._layout = Layout.inputs(self.graph, self.positions, movable=movable)
        self._moving = cache(self._without_amplitude)
        self.slots = self.graph.input("slots", DataType.INT64, "tokens")
        self.pools: dict[KeysValues, tuple[Value, Value]] = {}

    def pool(self, name: str, width: int) -> Value:
        return self.graph.input(name, DataType.FLOAT, "capacity", width)

    def pool_names(self, kept: KeysValues) -> list[str]:
        return [f"pool.{part}.{self.decoder.kept.index(kept)}" for part in ("keys", "values")]

    def table(self, weight: Weight) -> Weight:
        return weight if self.graph.plain else weight.rounded(weight.stored)

    def project(
        self, rows: Value, linear: Linear, activation: str | None = None, onto: Value | None = None
    ) -> Value:
        return self._product(rows, linear, activation=activation, residual=onto)[0]

    def widen(self, rows: Value, mlp: Mlp) -> Value:
        linears = [mlp.gate, mlp.up] if mlp.gate else [mlp.up]
        return self._product(rows, *linears, activation=mlp.activation, gated=bool(mlp.gate))[0]

    def attend(self, rows: Value, layer: Attention) -> Value:
        if (kept := layer.kept) in self.pools:
            [queries] = self._product(rows, layer.query)
        else:
            [queries] = self._keep(rows, kept, layer.query)
        return attention(
            self.graph,
            self.placed_queries(queries, layer),
            self.pools[kept],
            self._layout,
            self._moving(kept.rotary) if kept.rotary else None,
            heads=layer.heads,
            kv_heads=kept.heads,
            scale=layer.scale,
            window=layer.window,
            cap=layer.cap,
        )

    def keep_ahead(self, steps: Sequence[Step], rows: Value | None = None) -> None:
        """The keys and values of steps that the head runs."""
        for block in (x for x in steps if isinstance(x, Block) and any(bodies([x], Attention))):
            normed = self.norm(rows, block.before) if rows else self.read(block.before)
            if isinstance(block.body, tuple):
                self.keep_ahead(block.body, normed)
            elif isinstance(block.body, Attention) and block.body.kept not in self.pools:
                self._keep(normed, block.body.kept)

    def recur(self, rows: Value, inputs: Value, layer: Recurrence, states: Value) -> list[Value]:
        decays, rates = self._product(rows, layer.decay, layer.rate)
        return recurrence(self.graph, layer, (inputs, decays, rates), self.segments, states)

    def consult(self, rows: Value, router_rows: Value, layer: Experts) -> Value:
        """The router is never in int16, since a slight error there changes the choice."""
        [logits] = product(self.graph, router_rows, [layer.router], "float32")
        return experts(self.graph, rows, logits, layer, self._precision)

    def _keep(self, rows: Value, kept: KeysValues, *others: Linear) -> list[Value]:
        """The results are those of the other linears, which share the product."""
        keys, values, *results = self._product(rows, kept.key, kept.value, *others)
        named = zip(self.pool_names(kept), self.placed(keys, values, kept), strict=True)
        keys, values = (self.store(name, self.slots, own, kept.key.width) for name, own in named)
        self.pools[kept] = keys, values
        return results

    def _product(self, rows: Value, *linears: Linear, **options: Any) -> list[Value]:
        return product(self.graph, rows, linears, self._precision, **options)

    def _without_amplitude(self, rotary: Rotary) -> Waves:
        """A key that is moved has its amplitude already."""
        return self.waves(rotary if rotary.amplitude == 1 else replace(rotary, amplitude=1))
