"""Weights as the kernels read them: in panels of 32 columns, [panels, inputs, 32].

Each matrix starts a panel, and zeros fill its last. The panel of a gated product has 16 columns of
the gate, and then the 16 that they multiply. In int16 the weights of two inputs lie side by side,
[panels, inputs / 2, 64], and zeros fill the inputs to a multiple of 64.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from onnx_ir import DataType, Value

from logitree_nodes.graphs.graph import Graph
from logitree_nodes.models.checkpoint import Weight
from logitree_nodes.models.decoder import Linear
from logitree_nodes.runtime.arrays import Array, Floats

PANEL = 32
_SLAB = 32 * PANEL  # Columns that are packed at once, which bounds the copies.

# No block of a column is longer than this, and no block of a row. So their product fits an int32.
_BLOCK, _LONGEST, _LARGEST = 64, 46_300, 32_767


class Panels(NamedTuple):
    weights: Weight
    scales: Weight | None  # Of int16 weights, by column.
    bias: Weight | None


class Matrix(NamedTuple):
    """A `Linear` in a graph."""

    weight: Value | Weight  # [inputs, outputs]
    bias: Value | Weight | None


def pack(linears: Sequence[Linear], *, gated: bool, quantised: bool) -> Panels:
    """In 16 bits if that loses nothing, or if `quantised`."""
    name, depth = linears[0].weight.name, linears[0].weight.shape[0]
    columns, panels = columns_of([linear.weight.shape[1] for linear in linears], gated)

    def slabs() -> Iterator[tuple[Array, Floats]]:
        for linear, places in zip(linears, columns, strict=True):
            matrix = linear.weight.load()
            for start in range(0, len(places), _SLAB):
                yield places[start : start + _SLAB], matrix[:, start : start + _SLAB]

    def by_column(parts: Callable[[], Iterator[tuple[Array, Array]]]) -> Weight:
        def load() -> Floats:
            joined = np.zeros(panels * PANEL, np.float32)
            for places, part in parts():
                joined[places] = part
            return joined

        return Weight(name, (panels * PANEL,), load)

    def biases() -> Iterator[tuple[Array, Array]]:
        return ((at, x.bias.load()) for x, at in zip(linears, columns, strict=True) if x.bias)

    stored = {linear.weight.stored for linear in linears}
    dtype = "int16" if quantised else stored.pop() if len(stored) == 1 else "float32"
    words, pair = (-(-depth // _BLOCK) * _BLOCK // 2, 2) if quantised else (depth, 1)

    def weights() -> Array:
        packed = np.zeros((panels, words, PANEL, pair), dtype)
        for places, slab in slabs():
            values = _quantised(slab) if quantised else slab
            packed[places // PANEL, :, places % PANEL] = values.T.reshape(-1, words, pair)
        return packed.reshape(panels, words, -1)

    return Panels(
        Weight(name, (panels, words, PANEL * pair), weights, dtype),
        by_column(lambda: ((at, _scales(slab)) for at, slab in slabs())) if quantised else None,
        by_column(biases) if any(linear.bias for linear in linears) else None,
    )


def unpack(
    graph: Graph,
    weights: Value,
    scales: Value | None,
    bias: Value | None,
    *,
    depth: int,
    widths: Sequence[int],
    gated: bool,
) -> list[Matrix]:
    """In float32. A runtime does this once, as it loads the graph."""
    if scales is None:
        joined = graph.op("Reshape", graph.op("Transpose", weights, perm=[1, 0, 2]), [depth, -1])
    else:
        pairs = graph.op("Reshape", weights, [0, 0, PANEL, 2])
        rows = graph.op("Transpose", pairs, perm=[1, 3, 0, 2])
        joined = graph.op("Reshape", rows, [-(-depth // _BLOCK) * _BLOCK, -1])
        joined = graph.op("Slice", joined, [0], [depth])

    def matrix(places: Array) -> Matrix:
        def own(value: Value) -> Value:
            if gated:
                return graph.op("Gather", value, places, axis=-1)
            return graph.op("Slice", value, places[:1], places[-1:] + 1, [-1])

        weight = graph.cast(own(joined), DataType.FLOAT)
        if scales is not None:
            weight = graph.op("Mul", weight, own(scales))
        return Matrix(weight, None if bias is None else own(bias))

    return [matrix(places) for places in columns_of(widths, gated)[0]]


def columns_of(widths: Sequence[int], gated: bool) -> tuple[list[Array], int]:
    """Where the columns of each matrix are among those of the panels, and the number of panels."""
    if gated:
        panel, place = np.divmod(np.arange(widths[0]), PANEL // 2)
        gate = panel * PANEL + place
        return [gate, gate + PANEL // 2], int(panel[-1]) + 1
    starts = np.cumsum([0, *(-(-width // PANEL) for width in widths)])
    columns = [start * PANEL + np.arange(n) for start, n in zip(starts, widths, strict=False)]
    return columns, int(starts[-1])


def _scales(matrix: Floats) -> Floats:
    """For each column, the finest scale or the next power of two. NaN if it is not finite.

    At a power of two, most weights that were stored in 16 bits need no rounding at all.
    """
    squares = np.square(matrix, dtype=np.float64)
    longest = np.add.reduceat(squares, np.arange(0, len(matrix), _BLOCK)).max(axis=0)
    finest = np.sqrt(np.maximum(longest / _LONGEST**2, squares.max(axis=0) / _LARGEST**2))
    finest = np.where(np.isfinite(finest), finest.clip(2.0**-60), np.nan).astype(np.float32)
    power = np.ldexp(np.float32(1), np.frexp(finest)[1])

    def error(scales: Floats) -> Array:
        steps = matrix / scales
        return np.asarray(np.linalg.norm(steps - np.rint(steps), axis=0) * scales)

    with np.errstate(invalid="ignore"):
        return np.where(error(power) < error(finest), power, finest)


def _quantised(matrix: Floats) -> Array:
    steps = np.nan_to_num(np.rint(matrix / _scales(matrix)))
    return np.pad(steps.astype(np.int16), [(0, -len(matrix) % _BLOCK), (0, 0)])
