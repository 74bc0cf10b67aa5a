"""Rotation: rotary position embeddings."""

from typing import NamedTuple

import numpy as np
from onnx_ir import Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.models.checkpoint import Weight
from logitree_nodes.models.decoder import Rotary
from logitree_nodes.runtime.arrays import Floats


class Waves(NamedTuple):
    """Tables of [positions, pairs], which round alike in every pass and on every processor."""

    cosines: Weight
    sines: Weight
    interleaved: bool

    @staticmethod
    def of(rotary: Rotary, context: int, short_context: int = 0) -> "Waves":
        """The rows of a sequence that is longer than `short_context` start at that number."""
        parts = [(short_context or context, rotary.frequencies)]
        if short_context and rotary.long_frequencies is not None:
            parts.append((context, rotary.long_frequencies))

        def table(wave: np.ufunc) -> Weight:
            def load() -> Floats:
                angles = np.vstack([np.outer(np.arange(n, dtype=np.float32), x) for n, x in parts])
                return np.asarray(rotary.amplitude * wave(angles, dtype=np.float64), np.float32)

            return Weight(wave.__name__, (short_context + context, len(rotary.frequencies)), load)

        return Waves(table(np.cos), table(np.sin), rotary.interleaved)

    @property
    def attributes(self) -> dict[str, int]:
        return {"pairs": self.cosines.shape[1], "interleaved": int(self.interleaved)}


def rotation(graph: Graph, rows: Value, positions: Value, waves: Waves, heads: int) -> Value:
    """Turns queries or keys [tokens, width] to their positions."""
    operands = rows, positions, waves.cosines, waves.sines
    return graph.call("Rotation", turn_to, *operands, heads=heads, **waves.attributes)[0]


def turn(
    graph: Graph, rows: Value, *waves: Value, heads: int, pairs: int, interleaved: int
) -> Value:
    """Of [tiles, tokens, width], by cosines and sines of [tiles, tokens, pairs]."""
    shape = {"num_heads": heads, "rotary_embedding_dim": 2 * pairs, "interleaved": interleaved}
    return graph.op("RotaryEmbedding", rows, *waves, **shape)


def turn_to(graph: Graph, rows: Value, *others: Value | None, **shape: int) -> list[Value]:
    positions, *tables = others
    waves = (graph.op("Gather", table, positions) for table in tables)
    tile, *its_waves = (graph.op("Unsqueeze", value, [0]) for value in (rows, *waves))
    return [graph.op("Squeeze", turn(graph, tile, *its_waves, **shape), [0])]
