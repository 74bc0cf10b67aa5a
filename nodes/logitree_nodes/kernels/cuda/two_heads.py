"""Two models' heads, tile by tile, so that their logits meet in registers and are never written."""

import triton
import triton.language as tl

from logitree_nodes.kernels.cuda.functions import LOWEST, Block, Number, Pointer
from logitree_nodes.kernels.cuda.head import tile_logits
from logitree_nodes.kernels.cuda.multiply import corner, described, multiply


@triton.jit
def reduce_both(
    x: Pointer,
    row_scales: Pointer,
    weights: Pointer,
    weight_scales: Pointer,
    bias: Pointer,
    parts: Pointer,  # As `head.reduce` leaves them, with the lead as the sum under the marks.
    depth: Number,
    stride: Number,
    their_x: Pointer,
    their_row_scales: Pointer,
    their_weights: Pointer,
    their_weight_scales: Pointer,
    their_bias: Pointer,
    their_parts: Pointer,
    their_depth: Number,
    their_stride: Number,
    sharpness: Pointer,
    rows: Number,
    width: Number,
    TERMS: tl.constexpr,
    CAP: tl.constexpr,
    THEIR_TERMS: tl.constexpr,
    THEIR_CAP: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    left = described(x, rows, depth, stride, TERMS > 1, BM)
    right = described(weights, width, depth, stride, TERMS > 2, BN)
    their_left = described(their_x, rows, their_depth, their_stride, THEIR_TERMS > 1, BM)
    their_right = described(their_weights, width, their_depth, their_stride, THEIR_TERMS > 2, BN)
    plane = tl.cdiv(width, BN) * rows
    for tile in range(tl.program_id(0), tl.cdiv(rows, BM) * tl.cdiv(width, BN), tl.num_programs(0)):
        top, side = corner(tile, rows, width, BM, BN)
        own = top + tl.arange(0, BM)
        live, own = own < rows, tl.minimum(own, rows - 1)
        at = side // BN * rows + own
        sums = multiply(their_left, their_right, top, side, their_depth, THEIR_TERMS, BM, BN)
        theirs = tile_logits(
            sums, their_row_scales, their_weight_scales, their_bias, own, side, width, THEIR_CAP
        )
        _summarised(theirs, tl.load(sharpness + own), their_parts + at, plane, side, live)
        sums = multiply(left, right, top, side, depth, TERMS, BM, BN)
        ours = tile_logits(sums, row_scales, weight_scales, bias, own, side, width, CAP)
        terms = _summarised(ours, tl.load(sharpness + own), parts + at, plane, side, live)
        leads = tl.where(side + tl.arange(0, BN)[None, :] < width, terms * (ours - theirs), 0.0)
        tl.store(parts + at + 5 * plane, tl.sum(leads, 1), live)


@triton.jit
def _summarised(
    logits: Block, sharpness: Block, at: Block, plane: Number, side: Number, live: Block
) -> Block:
    """Stores a block's maximum, its sum and its best id, and gives the sum's terms."""
    BN: tl.constexpr = logits.shape[1]
    most = tl.max(logits, 1)
    best = tl.min(tl.where(logits == most[:, None], tl.arange(0, BN)[None, :], BN), 1) % BN + side
    terms = tl.exp2((logits - tl.maximum(most, LOWEST)[:, None]) * sharpness[:, None])
    tl.store(at, most, live)
    tl.store(at + plane, tl.sum(terms, 1), live)
    tl.store(at + 2 * plane, best.to(tl.float32), live)
    return terms
