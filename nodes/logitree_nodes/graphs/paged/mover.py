"""The graph that copies keys and values between slots and pages, which are rows of one tensor."""

from dataclasses import replace
from functools import cache

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.graphs.decoder import Decoder, Rotary
from logitree_nodes.graphs.graph import Graph
from logitree_nodes.graphs.operators.rotation import Waves, rotation


def mover(decoder: Decoder, precision: str, *, turning: bool) -> Graph:
    """With `turning` it also turns each key on by its shift."""
    graph, narrow = Graph(plain=True), DataType[precision.upper()]
    sources, targets = (graph.input(x, DataType.INT64, "rows") for x in ("sources", "targets"))
    shifts = graph.input("shifts", DataType.INT64, "rows") if turning else None

    @cache
    def cells(width: int) -> Value:
        """CUDA's ScatterND gives a whole row to one thread, so each number gets its own index."""
        return graph.op("Add", graph.op("Unsqueeze", targets, [1]), np.zeros(width, np.int64))

    @cache
    def waves(rotary: Rotary) -> Waves:
        return Waves.of(replace(rotary, amplitude=1), decoder.context, decoder.short_context)

    for index, kept in enumerate(decoder.kept):
        for part, rotary in ("keys", kept.rotary), ("values", None):
            pool = graph.input(f"pool.{part}.{index}", narrow, "capacity", width := kept.key.width)
            rows = graph.op("Gather", pool, sources)
            if shifts and rotary:
                wide = graph.cast(rows, DataType.FLOAT)
                rows = graph.cast(rotation(graph, wide, shifts, waves(rotary), kept.heads), narrow)
            graph.update(pool, graph.op("ScatterElements", pool, cells(width), rows))
    return graph
