"""The way of a token through a decoder's steps, whatever operators carry them out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, reduce
from typing import Any

from onnx_ir import DataType, Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators.attention import TileInputs
from logitree_nodes.graphs.operators.norm import norm
from logitree_nodes.graphs.operators.recurrence import convolution, recurrence
from logitree_nodes.graphs.operators.rotation import Waves
from logitree_nodes.models.checkpoint import Weight
from logitree_nodes.models.decoder import (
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
    Rotary,
    Step,
    bodies,
)


class Flow(ABC):
    """Writes one graph. Rows are [tokens, width] throughout, and float32."""

    stream: Value
    ids: Value
    embedded: Value
    kept_type = DataType.FLOAT  # Of keys and values.

    def __init__(self, decoder: Decoder, precision: str) -> None:
        self.graph, self.decoder, self.precision = (graph := Graph()), decoder, precision
        self.positions = graph.input("positions", DataType.INT64, "tokens")
        self.layout = TileInputs.inputs(
            graph, self.positions, movable=not decoder.learned_positions
        )
        self.slots = graph.input("slots", DataType.INT64, "tokens")
        self.filled: dict[KeysValues, list[Value]] = {}  # Pools that have these tokens already.
        self.waves = cache(lambda rotary: Waves.of(rotary, decoder.context, decoder.short_context))
        self.moving = cache(self._without_amplitude)

    @abstractmethod
    def product(self, rows: Value, *linears: Linear, **options: Any) -> Value:
        """Of one linear, or of two that are `gated`. It may have an activation and a residual."""

    @abstractmethod
    def attend(self, rows: Value, layer: Attention) -> Value: ...

    @abstractmethod
    def keep(self, rows: Value, layer: Attention) -> None:
        """Its keys and values, and no more."""

    @abstractmethod
    def consult(self, rows: Value, router_rows: Value, layer: Experts, onto: Value | None) -> Value:
        """The router is always in float32, since a slight error there changes the choice."""

    @abstractmethod
    def store(self, name: str, rows: Value, width: int) -> None: ...

    @abstractmethod
    def end(self, rows: Value) -> None:
        """From the last norm to the graph's outputs."""

    def decays_and_rates(self, rows: Value, layer: Recurrence) -> list[Value]:
        return [self.product(rows, linear) for linear in (layer.decay, layer.rate)]

    def norm(self, rows: Value, weights: Norm | None) -> Value:
        return norm(self.graph, rows, weights) if weights else rows

    def norm_heads(self, rows: Value, weights: Norm, heads: int) -> Value:
        return self.norm(rows, weights)

    def pool(self, name: str, width: int, dtype: DataType = DataType.FLOAT) -> Value:
        return self.graph.input(name, dtype, "capacity", width)

    def pools(self, kept: KeysValues) -> list[Value]:
        names = (f"pool.{part}.{self.decoder.kept.index(kept)}" for part in ("keys", "values"))
        return [self.pool(name, kept.key.width, self.kept_type) for name in names]

    def embed(self) -> None:
        graph, decoder = self.graph, self.decoder
        self.ids = graph.input("ids", DataType.INT64, "tokens")
        rows = self._looked_up(decoder.embedding)
        self.stream = self.embedded = graph.times(rows, decoder.embedding_factor)
        if decoder.learned_positions:
            learned = graph.gather_floats(decoder.learned_positions, self._table_rows)
            self.stream = graph.op("Add", self.stream, learned)

    def run(self, steps: Sequence[Step]) -> None:
        # A product may add to the stream in place, and a lookup reads what it was at first.
        may_add = not any(bodies(self.decoder.steps, Lookup))
        for step in steps:
            if isinstance(step, Norm):
                self.stream = self.norm(self.stream, step)
            elif isinstance(step, Weight):
                self.stream = self.graph.op("Mul", self.stream, step)
            elif may_add and not step.after and step.factor == 1:
                self.stream = self._body(self.stream, step, onto=self.stream)
            else:
                self.stream = self.sum(self.stream, self._block(self.stream, step))

    def keep_ahead(self, steps: Sequence[Step], rows: Value) -> None:
        """The keys and values of steps that the head runs."""
        for block in (x for x in steps if isinstance(x, Block) and any(bodies([x], Attention))):
            normed = self.norm(rows, block.before)
            if isinstance(block.body, tuple):
                self.keep_ahead(block.body, normed)
            elif isinstance(block.body, Attention) and block.body.kept not in self.filled:
                self.keep(normed, block.body)

    def sum(self, rows: Value | None, update: Value) -> Value:
        return self.graph.op("Add", rows, update) if rows else update

    @property
    def places(self) -> Value:
        """Each token's row in the tables of waves."""
        return self._table_rows if self.decoder.short_context else self.positions

    @cached_property
    def _table_rows(self) -> Value:
        offsets = self.graph.input("offsets", DataType.INT64, "tokens")
        return self.graph.op("Add", self.positions, offsets)

    @cached_property
    def _segments(self) -> Value:
        return self.graph.input("segments", DataType.INT64, "segments", 5)

    def _without_amplitude(self, rotary: Rotary) -> Waves:
        """A key that is moved has its amplitude already."""
        return self.waves(rotary if rotary.amplitude == 1 else replace(rotary, amplitude=1))

    def _looked_up(self, table: Weight) -> Value:
        is_narrow = self.precision in ("float16", "bfloat16") and table.stored == "float32"
        rounded = table.rounded(self.precision if is_narrow else table.stored)
        return self.graph.gather_floats(rounded, self.ids)

    def _block(self, rows: Value, block: Block) -> Value:
        return self.graph.times(self.norm(self._body(rows, block), block.after), block.factor)

    def _body(self, rows: Value, block: Block, onto: Value | None = None) -> Value:
        rows = self.norm(rows, block.before)
        match body := block.body:
            case Attention():
                inner, last = self._valved(self.attend(rows, body), rows, body.valve), body.output
            case Mlp():
                inner, last = self._valved(self._widened(rows, body), rows, body.valve), body.down
            case Recurrence():
                inner, last = self._recurrence(rows, body), body.output
            case Lookup():
                inner, last = self._lookup(rows, body), body.down
            case Experts():
                normed, routed = (self.norm(rows, x) for x in (body.norm, body.router_norm))
                return self.consult(normed, routed, body, onto)
            case _:
                first, *others = (self._block(rows, x) for x in body)
                return reduce(self.sum, others, self.sum(onto, first))
        return self.product(inner, last, residual=onto)

    def _widened(self, rows: Value, mlp: Mlp) -> Value:
        linears = [mlp.gate, mlp.up] if mlp.gate else [mlp.up]
        return self.product(rows, *linears, activation=mlp.activation, gated=bool(mlp.gate))

    def _valved(self, inner: Value, rows: Value, valve: Linear | None) -> Value:
        if not valve:
            return inner
        return self.graph.op("Mul", inner, self.product(rows, valve, activation="sigmoid"))

    def _recurrence(self, rows: Value, layer: Recurrence) -> Value:
        graph, index = self.graph, self.decoder.recurrences.index(layer)
        tail = (layer.taps.shape[0] - 1) * layer.inputs.width
        tails, states = (
            graph.input(f"states.{name}.{index}", DataType.FLOAT, "states", size)
            for name, size in (("tails", tail), ("matrices", layer.key_size * layer.gate.width))
        )
        inputs = self.product(rows, layer.inputs)
        inputs, updated = convolution(graph, inputs, layer.taps, self._segments, tails)
        graph.update(tails, updated)
        operands = inputs, *self.decays_and_rates(rows, layer)
        recalled, updated = recurrence(graph, layer, operands, self._segments, states)
        graph.update(states, updated)
        gate = self.product(rows, layer.gate, activation="silu")
        return graph.op("Mul", self.norm_heads(recalled, layer.norm, layer.heads), gate)

    def _lookup(self, rows: Value, lookup: Lookup) -> Value:
        graph = self.graph
        own = graph.times(self._looked_up(lookup.table), lookup.table_factor)
        projected = self.norm(
            self.product(self.embedded, lookup.projection), lookup.projection_norm
        )
        gate = self.product(rows, lookup.gate, activation=lookup.activation)
        return graph.op("Mul", gate, graph.op("Add", own, projected))
