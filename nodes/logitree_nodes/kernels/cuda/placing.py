"""Norms and turns the heads of queries and keys, and writes keys and values to their slots.

A head is handled as two halves, in which the dimensions that turn together face each other. A key
is stored in that order too: a score does not care, so long as its query has the same one.

A float32 pool holds two float16 terms of each head, one after the other. Since the scale is fixed,
they reach to 4 million, and are exact to 22 bits or 1e-9. A number past that is an overflow.
"""

import triton
import triton.language as tl

from logitree_nodes.kernels.cuda.functions import Block, Number, Pointer, inverse_rms, sum_in_pairs

HIGH = tl.constexpr(64.0)  # What a high term counts.
LOW = tl.constexpr(1 / 2048)  # What a low term counts, in high ones. So it is rarely subnormal.


@triton.jit
def place(
    x: Pointer,  # [tokens, stride], with the keys from `start` on, and then the values.
    key_gain: Pointer,
    value_gain: Pointer,
    cosines: Pointer,
    sines: Pointer,
    places: Pointer,
    slots: Pointer,
    keys: Pointer,
    values: Pointer,
    tokens: Number,
    start: Number,
    stride: Number,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EPSILON: tl.constexpr,
    SPLIT: tl.constexpr,
    BM: tl.constexpr,
    BH: tl.constexpr,
) -> None:
    """A weight of 0 does not stop a NaN. So a head that has overflowed gets zeros for its value,
    and NaN for its key, which then spoils only the queries that see it."""
    lane = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    token, head = tl.minimum(lane // HEADS, tokens - 1).to(tl.int64), lane % HEADS
    own, live = x + token * stride + start + head * SIZE, lane // HEADS < tokens
    a, b = halves(own, key_gain, SIZE, PAIRS, INTERLEAVED, EPSILON, BH)
    if PAIRS:
        a, b = turned(a, b, cosines, sines, tl.load(places + token), PAIRS)
    c, d = halves(own + HEADS * SIZE, value_gain, SIZE, 0, 0, EPSILON, BH)
    narrow: tl.constexpr = keys.dtype.element_ty
    harm = _harm(a, narrow, SPLIT) + _harm(b, narrow, SPLIT)
    harm = tl.sum(harm + _harm(c, narrow, SPLIT) + _harm(d, narrow, SPLIT), 1)[:, None]
    at = (tl.load(slots + token) * HEADS + head) * (SIZE << SPLIT)
    _put(keys + at, a + harm, b + harm, live, SIZE, SPLIT)
    _put(values + at, tl.where(harm == 0, c, 0.0), tl.where(harm == 0, d, 0.0), live, SIZE, SPLIT)


@triton.jit
def halves(
    heads: Block,  # [heads, 1]: their addresses.
    gain: Pointer,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EPSILON: tl.constexpr,
    BH: tl.constexpr,
) -> Block:
    """In float32, normed if there is a gain, and filled with zeros to BH."""
    at = tl.arange(0, BH)[None, :]
    HALF: tl.constexpr = (SIZE + 1) // 2
    if INTERLEAVED:
        first, second = 2 * at, 2 * at + 1
    elif PAIRS == 0 or PAIRS == HALF:
        first, second = at, at + HALF
    else:
        first, second = at + tl.where(at < PAIRS, 0, PAIRS), at + tl.where(at < PAIRS, PAIRS, HALF)
    a = tl.load(heads + first, at < HALF, 0.0).to(tl.float32)
    b = tl.load(heads + second, at < SIZE // 2, 0.0).to(tl.float32)
    if gain is not None:
        scale = inverse_rms(sum_in_pairs(tl.fma(a, a, b * b)), SIZE, EPSILON)
        a = a * scale * tl.load(gain + first, at < HALF, 0.0)
        b = b * scale * tl.load(gain + second, at < SIZE // 2, 0.0)
    return a, b


@triton.jit
def turned(
    a: Block, b: Block, cosines: Pointer, sines: Pointer, places: Block, PAIRS: tl.constexpr
) -> Block:
    pair = tl.arange(0, a.shape[1])[None, :]
    cos = tl.load(cosines + places * PAIRS + pair, pair < PAIRS, 1.0)
    sin = tl.load(sines + places * PAIRS + pair, pair < PAIRS, 0.0)
    return tl.fma(a, cos, -(b * sin)), tl.fma(b, cos, a * sin)


@triton.jit
def terms(x: Block, NARROW: tl.constexpr, SPLIT: tl.constexpr, UNIT: tl.constexpr) -> Block:
    """The high and the low one, with the high one counting UNIT. Unless SPLIT, x twice."""
    if SPLIT:
        x *= 1 / UNIT
        high = x.to(NARROW)
        low = ((x - high.to(tl.float32)) * (1 / LOW)).to(NARROW)
    else:
        high = x.to(NARROW)
        low = high
    return high, low


@triton.jit
def _harm(x: Block, NARROW: tl.constexpr, SPLIT: tl.constexpr) -> Block:
    """0, or NaN for a number that the pool cannot hold."""
    high = terms(x, NARROW, SPLIT, HIGH)[0].to(tl.float32)
    return high - high


@triton.jit
def _put(
    heads: Block, a: Block, b: Block, live: Block, SIZE: tl.constexpr, SPLIT: tl.constexpr
) -> None:
    at = tl.arange(0, a.shape[1])[None, :]
    HALF: tl.constexpr = (SIZE + 1) // 2
    first = terms(a, heads.dtype.element_ty, SPLIT, HIGH)
    second = terms(b, heads.dtype.element_ty, SPLIT, HIGH)
    for term in tl.static_range(1 + SPLIT):
        tl.store(heads + term * SIZE + at, first[term], live & (at < HALF))
        tl.store(heads + term * SIZE + HALF + at, second[term], live & (at < SIZE // 2))
