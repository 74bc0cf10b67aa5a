"""Whole rows: gathered, normed, narrowed and scattered, each step only if it is asked for."""

import triton
import triton.language as tl

from logitree_nodes.kernels.cuda.functions import Number, Pointer, inverse_rms


@triton.jit
def move(
    source: Pointer,  # [rows, width]
    picks: Pointer,  # [rows]: which row of the source. Without it, each is taken REPEAT times.
    gain: Pointer,  # [width], for RMSNorm, or with the bias for LayerNorm.
    bias: Pointer,
    places: Pointer,  # [rows]: which row of the results.
    out: Pointer,  # [rows, stride], or with two TERMS [rows, 2, stride].
    scales: Pointer,  # [rows], if there are TERMS.
    rows: Number,
    width: Number,
    stride: Number,
    EPSILON: tl.constexpr,
    REPEAT: tl.constexpr,
    TERMS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """With TERMS, a row becomes a power of two times the sum of that many rows of float16.

    That scale puts its largest number just below 2**15. Two terms then keep 22 bits of every number
    down to 2**-17 of the largest, and of the others all that a sum in float32 would notice.
    """
    row = (tl.program_id(0) * BM + tl.arange(0, BM)).to(tl.int64)[:, None]
    column = tl.arange(0, BN)[None, :]
    live, within = row < rows, column < width
    picked = row // REPEAT if picks is None else tl.load(picks + row, live, 0).to(tl.int64)
    x = tl.load(source + picked * width + column, live & within, 0.0).to(tl.float32)
    if bias is not None:
        x = tl.where(within, x - tl.sum(x, 1)[:, None] / width, 0.0)
    if gain is not None:
        x *= inverse_rms(tl.sum(x * x, 1), width, EPSILON)[:, None]
        x *= tl.load(gain + column, within, 0.0)
    if bias is not None:
        x += tl.load(bias + column, within, 0.0)
    if places is not None:
        row = tl.load(places + row, live, 0).to(tl.int64)
    if TERMS:
        largest = tl.max(tl.abs(x), 1)[:, None].to(tl.int32, bitcast=True)
        exponent = tl.maximum((largest >> 23 & 255) - 14, 1)
        tl.store(scales + row, (exponent << 23).to(tl.float32, bitcast=True), live)
        x *= (254 - exponent << 23).to(tl.float32, bitcast=True)
    at = out + row * stride * max(TERMS, 1) + column
    high = x.to(out.dtype.element_ty)
    tl.store(at, high, live & within)
    if TERMS == 2:
        tl.store(at + stride, (x - high.to(tl.float32)).to(tl.float16), live & within)
