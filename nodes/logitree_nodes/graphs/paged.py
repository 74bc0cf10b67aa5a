"""Migrates the graphs of a 16-bit model in format 5, whose attention read pages, as they load.

A page of one token is a slot, so each of those calls can have today's body. The waves that move a
key were in a third graph. The head gave its logits less a mean for each row.
"""

from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir import DataType, Value

from logitree_nodes.graphs.graph import Graph, function
from logitree_nodes.graphs.operators.attention import Layout
from logitree_nodes.graphs.operators.self_attention import Operands, Settings, place_and_attend
from logitree_nodes.runtime.card import HEAD_FILE, TRUNK_FILE

_TURNER_FILE = "turner.onnx"


def trunk(folder: Path) -> bytes:
    model, graph = (model := ir.load(folder / TRUNK_FILE)), model.graph
    inputs, turns = {value.name: value for value in graph.inputs}, _turns(folder, graph)
    layout = Layout.inputs(extra := Graph(), inputs["positions"], movable=bool(turns))
    graph.inputs.extend(extra.model().graph.inputs.pop(0) for _ in extra.inputs)
    for value in (*graph.inputs, *graph.outputs):
        if value.shape and len(value.shape) == 4:
            value.shape = ir.Shape(["capacity", int(value.shape[2]) * int(value.shape[3])])
    for at, call in enumerate(x for x in list(graph) if x.op_type == "PagedAttention"):
        rows, keys, values, *_, cosines, sines, query_scale, key_scale = (
            *call.inputs,
            *[None] * 4,
        )[:13]
        assert keys
        moving, turning = turns.get(_origin(keys, 1).name, ([None, None], {}))
        operands = rows, keys, values, inputs["slots"], inputs["positions"], cosines, sines, *moving
        operands += query_scale, key_scale, None, None, *layout
        attributes = {name: x.value for name, x in call.attributes.items()} | turning
        key, given = ("logitree", "Migrated", str(at)), [x is not None for x in operands]
        model.functions[key] = function(key, _attention, given, attributes)
        new = ir.node(
            key[1], operands, domain=key[0], overload=key[2], num_outputs=len(call.outputs)
        )
        ir.convenience.replace_nodes_and_values(
            graph, call, [call], [new], call.outputs, new.outputs
        )
    for unused in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(unused)
    return bytes(ir.to_proto(model).SerializeToString())


def head(folder: Path) -> bytes:
    model, graph = (model := ir.load(folder / HEAD_FILE)), model.graph
    less, means = graph.outputs
    less.name, logits = "centred", Value(name="logits", type=less.type, shape=less.shape)
    graph.append(ir.node("Add", [less, means], outputs=[logits]))
    graph.outputs[:] = [logits]
    return bytes(ir.to_proto(model).SerializeToString())


def _attention(
    graph: Graph, *operands: Any, dtype: int, head_size: int, writes: int, **others: Any
) -> list[Value]:
    """Its rows and waves had 16 bits, and a row had keys and values even if it wrote none."""
    precision = DataType(dtype).numpy().name
    own = Settings(precision=precision, attends=1, keeps=writes, size=head_size, **others)
    x = Operands._make(operands[: len(Operands._fields)])
    rows, cosines, sines = (
        y and graph.cast(y, DataType.FLOAT) for y in (x.rows, x.cosines, x.sines)
    )
    x = x._replace(
        rows=graph.op("Slice", rows, [0], [sum(own.widths)], [1]), cosines=cosines, sines=sines
    )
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
