"""Matrices on the GPU, in the forms that kernels hand to each other, and their products."""

from typing import Any, NamedTuple

import numpy as np

from logitree_nodes.backends.cuda.driver import Buffer
from logitree_nodes.backends.cuda.gpu import Gpu
from logitree_nodes.backends.cuda.program import (
    Count,
    Direct,
    Grid,
    Program,
    Tensor,
    power_of_two,
)
from logitree_nodes.backends.cuda.tiles import Tile
from logitree_nodes.kernels.cuda import product as product_kernel
from logitree_nodes.kernels.cuda import rows as row_kernels
from logitree_nodes.runtime.arrays import Array

ONE_TERM, TWO_TERMS = "one term", "two terms"
"""Forms beside float32, float16 and bfloat16: a row is a scale times float16 terms."""

_TERMS = {ONE_TERM: 1, TWO_TERMS: 2}
_ROW_NUMBERS = 1024  # That a program takes at least, of kernels that take whole rows.
_PIECE_BYTES = 256  # Of a row of results, as the copy engine takes them from shared memory.


class Rows(NamedTuple):
    data: Tensor
    rows: Count
    width: int
    form: str = "float32"
    scales: Tensor | None = None

    @staticmethod
    def new(program: Program, rows: Count, width: int, form: str = "float32") -> "Rows":
        terms, stride = _TERMS.get(form, 0), _stride(width, form)
        data = program.new(rows, stride * max(terms, 1), "float16" if terms else form)
        return Rows(data, rows, width, form, program.new(rows, 1) if terms else None)

    @property
    def stride(self) -> int:
        return _stride(self.width, self.form)


def factor_form(precision: str) -> str:
    """That in which a product takes its rows."""
    return TWO_TERMS if precision == "float32" else precision


def whole_rows(width: int) -> tuple[int, dict[str, int]]:
    """The warps and the tile of a kernel that takes them."""
    columns = power_of_two(width)
    return min(max(columns // 512, 4), 16), {"BM": max(_ROW_NUMBERS // columns, 1), "BN": columns}


def move(
    program: Program, source: Rows, target: Rows, rows: Count | None = None, **steps: Any
) -> Rows:
    """The source's rows lie with no gaps. `steps` are further arguments of the kernel."""
    (warps, tile), rows = whole_rows(source.width), rows or target.rows
    program.launch(
        *(row_kernels.move, Grid(rows, per=tile["BM"]), warps),
        source=source.data,
        out=target.data,
        scales=target.scales,
        rows=rows,
        width=source.width,
        stride=target.stride,
        TERMS=_TERMS.get(target.form, 0),
        **{"REPEAT": 1} | tile | steps,
    )
    return target


def converted(program: Program, rows: Rows, form: str) -> Rows:
    if rows.form == form:
        return rows
    return move(program, rows, Rows.new(program, rows.rows, rows.width, form))


def uploaded(gpu: Gpu, matrix: Array, precision: str) -> Rows:
    """Weights for products. For float32, those that were stored in 16 bits need a single term."""
    (height, width), dtype = matrix.shape, matrix.dtype.name
    if precision != "float32":
        gap = _stride(width, dtype) - width
        padded = np.pad(matrix, [(0, 0), (0, gap)]) if gap else matrix
        return Rows(Tensor(Buffer.of(gpu, padded), dtype), Count(height), width, dtype)
    form = TWO_TERMS if dtype == "float32" else ONE_TERM
    data, scales = (
        Buffer(gpu, 2 * height * _stride(width, form) * _TERMS[form]),
        Buffer(gpu, 4 * height),
    )
    target = Rows(Tensor(data, "float16"), Count(height), width, form, Tensor(scales))
    source = Rows(Tensor(Buffer.of(gpu, matrix), dtype), Count(height), width)
    return move(Direct(gpu, data), source, target)


def factors(x: Rows, weights: Rows, bias: Tensor | None) -> dict[str, Any]:
    """The arguments that all kernels with a product have."""
    return {
        "x": x.data,
        "row_scales": x.scales,
        "weights": weights.data,
        "weight_scales": weights.scales,
        "bias": bias,
        "depth": x.width,
        "stride": x.stride,
        "TERMS": 1 + _TERMS.get(weights.form, 0),
    }


def tiles_of(gpu: Gpu, weights: Rows) -> tuple[Tile, Tile]:
    """For a product with many rows, and for one with few."""
    terms = _TERMS.get(weights.form, 0)
    return gpu.tiles.products[terms], gpu.tiles.few_rows[terms]


def most_few_rows(gpu: Gpu, weights: Rows) -> int:
    """A large tile does thrice the work of small ones, so they win until it fills a third."""
    large, _ = tiles_of(gpu, weights)
    return gpu.processors // 3 // -(-weights.rows.plus // large.columns) * large.rows


def each_tile(gpu: Gpu, rows: Count, width: int, tile: Tile) -> tuple[Grid, int, int]:
    """With a program for each processor at most, and its warps and stages."""
    return Grid(rows, tile.rows, -(-width // tile.columns), gpu.processors), tile.warps, tile.stages


def product(
    program: Program,
    x: Rows,
    weights: Rows,
    out: Rows,
    *,
    bias: Tensor | None = None,
    activation: str = "identity",
    gated: bool = False,
    adds: bool = False,
    owners: Tensor | None = None,
) -> Rows:
    """With `owners`, the weights are those of several experts, and the rows in large tiles."""
    gpu, width = program.gpu, out.width << gated
    large, small = tiles_of(gpu, weights)
    few = 0 if owners else most_few_rows(gpu, weights)
    size = 4 if out.form == "float32" else 2
    is_copied = gpu.tiles.copy_engine and out.stride * size % 16 == 0
    for tile, bounds in (large, {"fewest": few + 1}), (small, {"most": few}):
        grid, *options = each_tile(gpu, x.rows, width, tile)
        piece = (
            min(_PIECE_BYTES // size, tile.columns >> gated) if tile is large and is_copied else 0
        )
        if tile is large or few:
            program.launch(
                *(product_kernel.product, grid._replace(**bounds), *options),
                **factors(x, weights, bias),
                owners=owners,
                out=out.data,
                rows=x.rows,
                width=width,
                out_stride=out.stride,
                MATRICES=weights.rows.plus // width,
                ACTIVATION=activation,
                GATED=gated,
                ADDS=adds,
                PIECE=piece,
                FLATTEN=bool(piece) and not x.scales,
                BM=tile.rows,
                BN=tile.columns,
            )
    return out


def _stride(width: int, form: str) -> int:
    """Of a term. ONNX Runtime's own operators read float32, so that has no gaps."""
    return width if form == "float32" else width + -width % 16
