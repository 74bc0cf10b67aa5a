"""A layer's product, with its bias, its activation, its gate and its sum onto the stream."""

import triton
import triton.language as tl

from logitree_nodes.kernels.cuda.functions import Block, Number, Pointer, activate
from logitree_nodes.kernels.cuda.multiply import corner, described, finished, multiply


@triton.jit
def product(
    x: Pointer,
    row_scales: Pointer,
    weights: Pointer,  # [matrices * width, depth]
    weight_scales: Pointer,
    bias: Pointer,
    owners: Pointer,  # Of experts: how many tiles of rows are in use, and then each one's matrix.
    out: Pointer,
    rows: Number,
    width: Number,
    depth: Number,
    stride: Number,
    out_stride: Number,
    MATRICES: tl.constexpr,
    TERMS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,  # Each even column, activated, multiplies the next.
    ADDS: tl.constexpr,  # To what `out` holds.
    PIECE: tl.constexpr,  # Columns that the copy engine writes at once, or 0 if threads write.
    FLATTEN: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Each program goes from tile to tile, and fetches the next one's start as it ends one."""
    if owners is not None:
        rows = tl.load(owners) * BM
    left = described(x, rows, depth, stride, TERMS > 1, BM)
    right = described(weights, MATRICES * width, depth, stride, TERMS > 2, BN)
    kept = width // 2 if GATED else width
    if PIECE:
        result = tl.make_tensor_descriptor(out, [rows, kept], [out_stride, 1], [BM, PIECE])
    tiles, programs = tl.cdiv(rows, BM) * tl.cdiv(width, BN), tl.num_programs(0)
    ended = tl.program_id(0) - programs  # A counter of its own lets the two loops overlap.
    for tile in tl.range(tl.program_id(0), tiles, programs, flatten=FLATTEN):
        top, side = corner(tile, rows, width, BM, BN)
        side += _first_column(owners, top, width, BM)
        sums = multiply(left, right, top, side, depth, TERMS, BM, BN)
        ended += programs
        top, side = corner(ended, rows, width, BM, BN)
        own = top + tl.arange(0, BM)
        columns = tl.minimum(side + tl.arange(0, BN), width - 1)
        columns += _first_column(owners, top, width, BM)
        sums = finished(sums, row_scales, weight_scales, bias, tl.minimum(own, rows - 1), columns)
        if GATED:
            gate, up = tl.split(tl.reshape(sums, BM, BN // 2, 2))
            results, side = activate(gate, ACTIVATION) * up, side // 2
        else:
            results = activate(sums, ACTIVATION)
        if PIECE:
            _copy_out(result, top, side, results, ADDS, PIECE)
        else:
            _write_out(out, own, side, results, rows, kept, out_stride, ADDS)


@triton.jit
def _first_column(owners: Pointer, top: Number, width: Number, BM: tl.constexpr) -> Number:
    return 0 if owners is None else tl.load(owners + 1 + top // BM) * width


@triton.jit
def _copy_out(
    result: Block, top: Number, side: Number, x: Block, ADDS: tl.constexpr, PIECE: tl.constexpr
) -> None:
    """In pieces, since each passes through shared memory."""
    if x.shape[1] > PIECE:
        half: tl.constexpr = x.shape[1] // 2
        first, second = tl.split(tl.permute(tl.reshape(x, x.shape[0], 2, half), 0, 2, 1))
        _copy_out(result, top, side, first, ADDS, PIECE)
        _copy_out(result, top, side + half, second, ADDS, PIECE)
    elif ADDS:
        result.atomic_add([top, side], x)
    else:
        result.store([top, side], x.to(result.dtype))


@triton.jit
def _write_out(
    out: Pointer,
    own: Block,
    side: Number,
    x: Block,
    rows: Number,
    width: Number,
    stride: Number,
    ADDS: tl.constexpr,
) -> None:
    columns = side + tl.arange(0, x.shape[1])[None, :]
    at, inside = out + own.to(tl.int64)[:, None] * stride + columns, columns < width
    inside &= own[:, None] < rows
    if ADDS:
        x += tl.load(at, inside)
    tl.store(at, x.to(out.dtype.element_ty), inside)
