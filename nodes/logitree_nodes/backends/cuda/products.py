"""The launches of a product, and what all kernels that multiply have in common."""

from typing import Any

from logitree_nodes.backends.cuda.gpu import MOST_RESIDENT, Gpu
from logitree_nodes.backends.cuda.program import Count, Grid, Program, Tensor, itemsize
from logitree_nodes.backends.cuda.rows import Rows
from logitree_nodes.backends.cuda.tiles import Tile
from logitree_nodes.kernels.cuda import product as kernels

_PIECE_BYTES = 256  # Of a row of results, as the copy engine takes them from shared memory.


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
        "TERMS": 1 + weights.terms,
    }


def tiles_of(gpu: Gpu, weights: Rows) -> tuple[Tile, Tile]:
    """For a product with many rows, and for one with few."""
    return gpu.tiles.products[weights.terms], gpu.tiles.few_rows[weights.terms]


def most_few_rows(gpu: Gpu, weights: Rows) -> int:
    """A large tile does thrice the work of small ones, so they win until it fills a third."""
    large, _ = tiles_of(gpu, weights)
    return gpu.processors // 3 // -(-weights.rows.plus // large.columns) * large.rows


def each_tile(gpu: Gpu, rows: Count, width: int, tile: Tile) -> Grid:
    """Of no more programs than can run at once. Those of a small tile leave room for others."""
    resident = 1 if tile.warps > 4 else MOST_RESIDENT
    across = -(-width // tile.columns)
    return Grid(rows, tile.rows, across, tile.warps, tile.stages, resident * gpu.processors)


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
    gpu, width, size = program.gpu, out.width << gated, itemsize(out.data.dtype)

    def launch(tile: Tile, piece: int, **bounds: Any) -> None:
        program.launch(
            kernels.product,
            each_tile(gpu, x.rows, width, tile)._replace(**bounds),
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
            FLATTEN=bool(piece) and activation != "gelu",  # Whose erf needs the registers.
            BM=tile.rows,
            BN=tile.columns,
        )

    large, small = tiles_of(gpu, weights)
    if few := 0 if owners else most_few_rows(gpu, weights):
        launch(small, 0, most=few)
    is_copied = gpu.tiles.copy_engine and out.stride * size % 16 == 0
    launch(large, is_copied * min(_PIECE_BYTES // size, large.columns >> gated), fewest=few + 1)
    return out
