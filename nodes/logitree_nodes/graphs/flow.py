"""The way of a token through a decoder's steps, whatever operators carry them out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, cached_property, reduce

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
    Norm,
    Recurrence,
    Step,
)
from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators.norm import norm
from logitree_nodes.graphs.operators.recurrence import convolution
from logitree_nodes.graphs.operators.rotation import Waves, rotation


class Flow(ABC):
    """Rows are [tokens, width] throughout."""

    stream: Value
    ids: Value
    embedded: Value
    adds_in_products = False  # If not, a sum waits for the norm that follows it.

    def __init__(self, graph: Graph, decoder: Decoder) -> None:
        self.graph, self.decoder = graph, decoder
        self.positions = graph.input("positions", DataType.INT64, "tokens")
        self.waves = cache(lambda rotary: Waves.of(rotary, decoder.context, decoder.short_context))
        self._update: Value | None = None

    @abstractmethod
    def project(
        self, rows: Value, linear: Linear, activation: str | None = None, onto: Value | None = None
    ) -> Value:
        """In float32."""

    @abstractmethod
    def widen(self, rows: Value, mlp: Mlp) -> Value: ...

    @abstractmethod
    def attend(self, rows: Value, layer: Attention) -> Value: ...

    @abstractmethod
    def recur(self, rows: Value, inputs: Value, layer: Recurrence, states: Value) -> list[Value]:
        """From the convolved inputs to the results and the pool of states."""

    @abstractmethod
    def consult(self, rows: Value, router_rows: Value, layer: Experts) -> Value: ...

    @abstractmethod
    def table(self, weight: Weight) -> Weight:
        """As it is to be stored."""

    def scaled(self, rows: Value, factors: Value) -> Value:
        """For what `widen` and `attend` give, which may be narrow."""
        return self.graph.op("Mul", rows, factors)

    def add_norm(self, stream: Value, update: Value, weights: Norm) -> list[Value]:
        total = self.graph.op("Add", stream, update)
        return [self.norm(total, weights), total]

    def norm(self, rows: Value, weights: Norm | None) -> Value:
        return norm(self.graph, rows, weights) if weights else rows

    def embed(self) -> None:
        graph, decoder = self.graph, self.decoder
        self.ids = graph.input("ids", DataType.INT64, "tokens")
        rows = graph.gather_floats(self.table(decoder.embedding), self.ids)
        self.stream = self.embedded = graph.times(rows, decoder.embedding_factor)
        if decoder.learned_positions:
            learned = graph.gather_floats(decoder.learned_positions, self._table_rows)
            self.stream = graph.op("Add", self.stream, learned)

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Norm):
                self.stream = self.read(step)
            elif isinstance(step, Weight):
                self.stream = self.graph.op("Mul", self.read(), step)
            elif self.adds_in_products and not step.after and step.factor == 1:
                rows = self.read(step.before)
                self.stream = self._body(rows, step, onto=self.stream)
            else:
                self._update = self._block(self.read(step.before), step)

    def read(self, weights: Norm | None = None) -> Value:
        """The stream, through a norm."""
        update, self._update = self._update, None
        if update and weights:
            normed, self.stream = self.add_norm(self.stream, update, weights)
            return normed
        self.stream = self._sum(self.stream, update) if update else self.stream
        return self.norm(self.stream, weights)

    def placed_queries(self, rows: Value, attention: Attention) -> Value:
        rows = self._turned(self.norm(rows, attention.query_norm), attention.kept, attention.heads)
        if not attention.query_factors:
            return rows
        factors = self.graph.op("Gather", attention.query_factors, self.positions)
        return self.graph.op("Mul", rows, factors)

    def placed(self, keys: Value, values: Value, kept: KeysValues) -> tuple[Value, Value]:
        keys = self._turned(self.norm(keys, kept.key_norm), kept, kept.heads)
        return keys, self.norm(values, kept.value_norm)

    def store(self, name: str, slots: Value, rows: Value, width: int) -> Value:
        pool = self.graph.input(name, DataType.FLOAT, "capacity", width)
        updated = self.graph.op("ScatterND", pool, self.graph.op("Unsqueeze", slots, [1]), rows)
        return self.graph.update(pool, updated)

    @cached_property
    def segments(self) -> Value:
        return self.graph.input("segments", DataType.INT64, "segments", 5)

    @cached_property
    def _table_rows(self) -> Value:
        offsets = self.graph.input("offsets", DataType.INT64, "tokens")
        return self.graph.op("Add", self.positions, offsets)

    def _turned(self, rows: Value, kept: KeysValues, heads: int) -> Value:
        if not kept.rotary:
            return rows
        places = self._table_rows if self.decoder.short_context else self.positions
        return rotation(self.graph, rows, places, self.waves(kept.rotary), heads)

    def _sum(self, rows: Value | None, update: Value) -> Value:
        return self.graph.op("Add", rows, update) if rows else update

    def _block(self, rows: Value, block: Block) -> Value:
        return self.graph.times(self.norm(self._body(rows, block), block.after), block.factor)

    def _body(self, rows: Value, block: Block, onto: Value | None = None) -> Value:
        match body := block.body:
            case Attention():
                inner, last = self._valved(self.attend(rows, body), rows, body.valve), body.output
            case Mlp():
                inner, last = self._valved(self.widen(rows, body), rows, body.valve), body.down
            case Recurrence():
                inner, last = self._recurrence(rows, body), body.output
            case Lookup():
                inner, last = self._lookup(rows, body), body.down
            case Experts():
                normed, routed = (self.norm(rows, x) for x in (body.norm, body.router_norm))
                return self._sum(onto, self.consult(normed, routed, body))
            case _:
                first, *others = (self._block(self.norm(rows, x.before), x) for x in body)
                return reduce(self._sum, others, self._sum(onto, first))
        return self.project(inner, last, onto=onto)

    def _valved(self, inner: Value, rows: Value, valve: Linear | None) -> Value:
        return self.scaled(inner, self.project(rows, valve, "sigmoid")) if valve else inner

    def _recurrence(self, rows: Value, layer: Recurrence) -> Value:
        graph, index = self.graph, self.decoder.recurrences.index(layer)
        tail = (layer.taps.shape[0] - 1) * layer.inputs.width
        tails, states = (
            graph.input(f"states.{name}.{index}", DataType.FLOAT, "states", size)
            for name, size in (("tails", tail), ("matrices", layer.key_size * layer.gate.width))
        )
        inputs = self.project(rows, layer.inputs)
        inputs, updated = convolution(graph, inputs, layer.taps, self.segments, tails)
        graph.update(tails, updated)
        recalled, updated = self.recur(rows, inputs, layer, states)
        graph.update(states, updated)
        gate = self.project(rows, layer.gate, "silu")
        return graph.op("Mul", self.norm(recalled, layer.norm), gate)

    def _lookup(self, rows: Value, lookup: Lookup) -> Value:
        graph = self.graph
        own = graph.times(
            graph.gather_floats(self.table(lookup.table), self.ids), lookup.table_factor
        )
        projected = self.norm(
            self.project(self.embedded, lookup.projection), lookup.projection_norm
        )
        gate = self.project(rows, lookup.gate, lookup.activation)
        return graph.op("Mul", gate, graph.op("Add", own, projected))
