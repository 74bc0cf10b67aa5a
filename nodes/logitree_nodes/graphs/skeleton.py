"""The decoder as a trunk and a head, which share a pool."""

from pathlib import Path

import onnx_ir as ir
from onnx_ir import DataType
from onnx_ir.passes.common import RemoveUnusedNodesPass

from logitree_nodes.graphs.flow import Flow
from logitree_nodes.graphs.graph import Graph
from logitree_nodes.models.decoder import Attention, Decoder, KeysValues, Lookup, Recurrence, bodies


def trunk(flow: Flow) -> Graph:
    """Ids in; all that later tokens need, and what the head goes on from, into the pool."""
    graph, steps, split = flow.graph, flow.decoder.steps, _split(flow.decoder)
    hidden = flow.decoder.embedding.shape[1]
    flow.embed()
    flow.run(steps[:split])
    flow.keep_ahead(steps[split : split + 1], flow.stream)
    flow.store("pool.hidden", flow.stream, hidden)
    if any(bodies(steps[split:], Lookup)):
        flow.store("pool.embedded", flow.embedded, hidden)
        flow.store("pool.ids", graph.op("Unsqueeze", graph.cast(flow.ids, DataType.FLOAT), [1]), 1)
    checksum = graph.op("ReduceSum", graph.op("ReduceSum", flow.stream, [1], keepdims=0))
    graph.output(checksum, "checksum", DataType.FLOAT, 1)
    return graph


def head(flow: Flow) -> Graph:
    """Slots in; the rest of the steps, and what is asked of the logits, out."""
    graph, decoder = flow.graph, flow.decoder
    rest, hidden = decoder.steps[_split(decoder) :], decoder.embedding.shape[1]
    flow.stream = graph.op("Gather", flow.pool("pool.hidden", hidden), flow.slots)
    if any(bodies(rest, Lookup)):
        flow.embedded = graph.op("Gather", flow.pool("pool.embedded", hidden), flow.slots)
        ids = graph.op("Squeeze", graph.op("Gather", flow.pool("pool.ids", 1), flow.slots), [1])
        flow.ids = graph.cast(ids, DataType.INT64)
    for kept in dict.fromkeys(each.kept for each in bodies(rest, Attention)):
        flow.filled[kept] = flow.pools(kept)
    flow.run(rest)
    flow.end(rows := flow.norm(flow.stream, decoder.final_norm))
    graph.output(rows, "hidden", DataType.FLOAT, "tokens", decoder.head.weight.shape[0])
    return graph


def projection(stored: Path) -> ir.Model:
    """Of a head, only its last operator: `hidden` in, and logits out."""
    graph = (model := ir.load(stored)).graph
    rows = graph.outputs.pop()
    graph.inputs.append(given := ir.Value(name=rows.name, type=rows.type, shape=rows.shape))
    graph[-1].replace_input_with(0, given)
    RemoveUnusedNodesPass()(model)
    for unused in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(unused)
    return model


def _split(decoder: Decoder) -> int:
    """The head's first step: the one that makes the last keys, unless a recurrence follows it."""
    split, seen = 0, set[KeysValues]()
    for at, step in enumerate(decoder.steps):
        if fresh := {each.kept for each in bodies([step], Attention)} - seen:
            split, seen = at, seen | fresh
        if any(bodies([step], Recurrence)):
            split = at + 1
    return split
