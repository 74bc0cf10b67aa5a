"""One tile of a product on the tensor cores, for the layers and for the head.

The rows are [rows, depth] and the weights [width, depth], each with a stride of its own. TERMS
counts the products of 16-bit numbers that make one: 1 in float16 and bfloat16; for float32, 2 if
the rows have two terms and the weights one, and 3 if both have two.
"""

import triton
import triton.language as tl

from logitree_nodes.kernels.cuda.functions import Block, Number, Pointer

BK = tl.constexpr(64)  # Every tile takes the same steps along the depth, and so has the same bits.
_BAND = tl.constexpr(8)


@triton.jit
def corner(tile: Number, rows: Number, width: Number, BM: tl.constexpr, BN: tl.constexpr) -> Block:
    """Tiles that run together lie in a band of rows, so they share the second-level cache."""
    in_band = tl.cdiv(width, BN) * _BAND
    first = tile // in_band * _BAND
    height = tl.minimum(tl.cdiv(rows, BM) - first, _BAND)
    return (first + tile % in_band % height) * BM, tile % in_band // height * BN


@triton.jit
def described(
    matrix: Pointer,
    rows: Number,
    depth: Number,
    stride: Number,
    SPLIT: tl.constexpr,
    BM: tl.constexpr,
) -> Block:
    """Its high and its low term, for the copy engine, which reads zeros past their edges."""
    step = 2 * stride if SPLIT else stride
    high = tl.make_tensor_descriptor(matrix, [rows, depth], [step, 1], [BM, BK])
    low = high
    if SPLIT:
        low = tl.make_tensor_descriptor(matrix + stride, [rows, depth], [step, 1], [BM, BK])
    return high, low


@triton.jit
def gathered(matrix: Pointer, rows: Block, stride: Number, SPLIT: tl.constexpr) -> Block:
    """As `described`, of the given rows."""
    step = 2 * stride if SPLIT else stride
    high = matrix + rows.to(tl.int64)[:, None] * step + tl.arange(0, BK)[None, :]
    return high, high + stride


@triton.jit
def multiply(
    left: Block,
    right: Block,
    top: Number,
    side: Number,
    depth: Number,
    TERMS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> Block:
    """`top` and `side` are None for operands that were `gathered`."""
    sums = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(depth, BK)):
        at = step * BK
        x, weights = _step(left[0], top, at, depth), _step(right[0], side, at, depth).T
        if TERMS == 1:
            sums = tl.dot(x, weights, sums)
        else:
            # Tensor cores cut their sums where float32 would round. So the small terms go first,
            # and each step is added outside them.
            small = tl.dot(_step(left[1], top, at, depth), weights)
            if TERMS == 3:
                small = tl.dot(x, _step(right[1], side, at, depth).T, small)
            sums += tl.dot(x, weights, small)
    return sums


@triton.jit
def finished(
    sums: Block,
    row_scales: Pointer,
    weight_scales: Pointer,
    bias: Pointer,
    rows: Block,
    columns: Block,
) -> Block:
    """With the scales of terms, and the bias. No row or column may be past the end."""
    if row_scales is not None:
        sums *= tl.load(row_scales + rows)[:, None]
        sums *= tl.load(weight_scales + columns)[None, :]
    if bias is not None:
        sums += tl.load(bias + columns)[None, :]
    return sums


@triton.jit
def _step(matrix: Block, first: Number, at: Number, depth: Number) -> Block:
    if first is None:
        found = tl.load(matrix + at, tl.arange(0, BK)[None, :] < depth - at, 0.0)
    else:
        found = matrix.load([first, at])
    return found
