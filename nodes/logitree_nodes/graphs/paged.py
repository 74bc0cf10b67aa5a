"""Migrates the graphs of a 16-bit model in format 5, whose attention read pages, as they load.

A page of one token is a slot, so each of those calls can have today's body. The waves that move a
key were in a third graph. The head gave its logits less a mean for each row.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import onnx_ir as ir
from onnx_ir import DataType, Value

from logitree_nodes.graphs.graph import Graph, function
from logitree_nodes.graphs.operators.attention import TileInputs
from logitree_nodes.graphs.operators.self_attention import (
    AttentionAttributes,
    Operands,
    place_and_attend,
)
from logitree_nodes.runtime.card import HEAD_FILE, TRUNK_FILE

_TURNER_FILE = "turner.onnx"
_OLD_OPERANDS = 13
_NARROW = "rows", "cosines", "sines"


def trunk(folder: Path) -> bytes:
    graph = (model := ir.load(folder / TRUNK_FILE)).graph
    inputs, turns = {value.name: value for value in graph.inputs}, _turns(folder, graph)
    layout = TileInputs.inputs(extra := Graph(), inputs["positions"], movable=bool(turns))
    graph.inputs.extend(extra.model().graph.inputs.pop(0) for _ in extra.inputs)
    for pool in (x for x in (*graph.inputs, *graph.outputs) if x.shape and len(x.shape) == 4):
        *_, heads, size = cast(Sequence[int], pool.shape)
        pool.shape = ir.Shape(["capacity", heads * size])
    for call in [node for node in graph if node.op_type == "PagedAttention"]:
        old: list[Any] = [*call.inputs, *[None] * (_OLD_OPERANDS - len(call.inputs))]
        (rows, keys, values), waves, scales = old[:3], old[-4:-2], old[-2:]
        moving, turning = turns.get(_origin(keys, 1).name, ([None, None], {}))
        operands = [rows, keys, values, inputs["slots"], inputs["positions"], *waves, *moving]
        operands += *scales, None, None, *layout
        attributes = {name: x.value for name, x in call.attributes.items()} | turning
        call.overload = f"of {call.name}"
        key, given = call.op_identifier(), [x is not None for x in operands]
        model.functions[key] = function(key, _attention, given, attributes)
        call.resize_inputs(len(operands))
        for place, operand in enumerate(operands):
            call.replace_input_with(place, operand)
    for unused in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(unused)
    return bytes(ir.to_proto(model).SerializeToString())


def head(folder: Path) -> bytes:
    graph = (model := ir.load(folder / HEAD_FILE)).graph
    less, means = graph.outputs
    less.name, logits = "centred", Value(name="logits", type=less.type, shape=less.shape)
    graph.append(ir.node("Add", [less, means], outputs=[logits]))
    graph.outputs[:] = [logits]
    return bytes(ir.to_proto(model).SerializeToString())


def _attention(
    graph: Graph, *operands: Any, dtype: int, head_size: int, writes: int, **others: Any
) -> list[Value]:
    """A row had keys and values even if the call wrote none."""
    precision = DataType(dtype).numpy().name
    own = AttentionAttributes(
        precision=precision, attends=1, keeps=writes, size=head_size, **others
    )
    x = Operands[Any]._make(operands[: len(Operands._fields)])
    wide = {name: graph.cast(y, DataType.FLOAT) for name in _NARROW if (y := getattr(x, name))}
    wide["rows"] = graph.op("Slice", wide["rows"], [0], [sum(own.widths)], [1])
    x = x._replace(**wide)
    mixed, *pools = place_and_attend(graph, *x, *operands[len(x) :], **own._asdict())
    return [graph.cast(mixed, DataType(dtype)), *pools]


def _turns(folder: Path, graph: ir.Graph) -> dict[str | None, tuple[list[Any], dict[str, int]]]:
    """By a pool's name: the tables that move its keys, which now go into that graph, and how."""
    turns = {}
    for node in (x for x in ir.load(folder / _TURNER_FILE).graph if x.op_type == "RotaryEmbedding"):
        pool, *tables = (_origin(value, 0) for value in node.inputs if value)
        for table in tables:
            if (name := f"moving.{table.name}") not in graph.initializers and table.const_value:
                tensor = ir.tensor(table.const_value.numpy().copy(), name=name)
                graph.register_initializer(Value(name=name, const_value=tensor))
        turning = {
            "pairs": node.attributes.get_int("rotary_embedding_dim", 0) // 2,
            "interleaved": node.attributes.get_int("interleaved", 0),
        }
        turns[pool.name] = [graph.initializers[f"moving.{x.name}"] for x in tables], turning
    return turns


def _origin(value: Value, place: int) -> Value:
    """The input or the weight that it comes from, by way of each node's operand at that place."""
    while (node := value.producer()) and (operand := node.inputs[place]):
        value = operand
    return value
