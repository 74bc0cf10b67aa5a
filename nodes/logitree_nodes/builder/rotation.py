"""Rotary position embeddings, in ONNX."""

import numpy as np
from onnx_ir import Value

from logitree_nodes.arrays import Floats
from logitree_nodes.builder.checkpoint import Weight
from logitree_nodes.builder.decoder import Rotary
from logitree_nodes.builder.graph import Graph


class Rotation:
    """Cosines and sines come from tables, which round alike in every pass."""

    def __init__(
        self, graph: Graph, rotary: Rotary, positions: Value, context: int, kv_heads: int
    ) -> None:
        self._graph, self._rotary, self._kv_heads = graph, rotary, kv_heads
        angles = np.outer(np.arange(context, dtype=np.float32), rotary.frequencies)

        def table(wave: np.ufunc) -> Value:
            def load() -> Floats:
                return np.asarray(rotary.amplitude * wave(angles, dtype=np.float64), np.float32)

            return graph.outer(Weight(wave.__name__, angles.shape, load))

        self._tables = table(np.cos), table(np.sin)
        positions = graph.op("Unsqueeze", positions, [0])
        self._waves = [graph.op("Gather", table, positions) for table in self._tables]

    def place(self, rows: Value, heads: int) -> Value:
        """Turns queries or keys [tokens, width] to their positions."""
        graph = self._graph
        turned = self._turn(graph, graph.op("Unsqueeze", rows, [0]), self._waves, heads)
        return graph.op("Squeeze", turned, [0])

    def move_keys(self, body: Graph, keys: Value, shifts: Value) -> Value:
        """An `attention.Turn`."""
        waves = [body.op("Gather", table, shifts) for table in self._tables]
        if self._rotary.amplitude != 1:  # The keys have it already.
            amplitude = np.array(self._rotary.amplitude, np.float32)
            waves = [body.op("Div", wave, amplitude) for wave in waves]
        return self._turn(body, keys, waves, self._kv_heads)

    def _turn(self, graph: Graph, rows: Value, waves: list[Value], heads: int) -> Value:
        return graph.op(
            "RotaryEmbedding",
            rows,
            *waves,
            num_heads=heads,
            rotary_embedding_dim=2 * len(self._rotary.frequencies),
            interleaved=int(self._rotary.interleaved),
        )
