"""Attention over the pool, which reads each key from its slot.

A stretch is some consecutive tokens of one sequence. Its lanes are its tokens times the query heads
that share a key head, and a program takes BM of those. `placing.py` has the pool's layout.
"""

import triton
import triton.language as tl

from logitree_nodes.kernels.cuda.functions import (
    INFINITY,
    LOG2E,
    LOWEST,
    Block,
    Number,
    Pointer,
    capped,
)
from logitree_nodes.kernels.cuda.placing import HIGH, LOW, halves, terms, turned


@triton.jit
def attend(
    x: Pointer,  # [tokens, stride], which start with the queries.
    gain: Pointer,
    factors: Pointer,
    cosines: Pointer,
    sines: Pointer,
    places: Pointer,
    tiles: Pointer,  # Each has its first lane, and its stretch's token, length, position and path.
    paths: Pointer,
    shifts: Pointer,  # Beside the paths, if these tiles see keys that have moved.
    moving_cosines: Pointer,
    moving_sines: Pointer,
    keys: Pointer,
    values: Pointer,
    out: Pointer,
    stride: Number,
    out_stride: Number,
    scale: Number,
    window: Number,  # Or None.
    HEADS: tl.constexpr,  # Of keys.
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EPSILON: tl.constexpr,
    CAP: tl.constexpr,
    SPLIT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BH: tl.constexpr,
    BV: tl.constexpr,  # A head whose values are wider than this takes several programs.
) -> None:
    PARTS: tl.constexpr = (SIZE + BV - 1) // BV
    tile, kv = tiles + tl.program_id(0) // (HEADS * PARTS) * 5, tl.program_id(0) // PARTS % HEADS
    first_lane, length, position = tl.load(tile), tl.load(tile + 2), tl.load(tile + 3)
    lane = first_lane + tl.arange(0, BM)[:, None]
    token, head = tl.minimum(lane // GROUP, length - 1), kv * GROUP + lane % GROUP
    row, positions = (tl.load(tile + 1) + token).to(tl.int64), position + token
    lowest = position + first_lane // GROUP
    last = position + tl.minimum((first_lane + BM - 1) // GROUP, length - 1)

    a, b = halves(x + row * stride + head * SIZE, gain, SIZE, PAIRS, INTERLEAVED, EPSILON, BH)
    if PAIRS:
        a, b = turned(a, b, cosines, sines, tl.load(places + row), PAIRS)
    if factors is not None:
        a, b = a * tl.load(factors + positions), b * tl.load(factors + positions)
    query = _joined(a, b, keys.dtype.element_ty, SPLIT)
    if SPLIT:
        scale *= HIGH * HIGH

    columns = tl.program_id(0) % PARTS * BV + tl.arange(0, BV)[None, :]
    pools = keys + kv * (SIZE << SPLIT), values + kv * (SIZE << SPLIT), columns
    queries = query, positions, last, tl.load(tile + 4), scale
    most, total = tl.full((BM,), LOWEST, tl.float32), tl.zeros((BM,), tl.float32)
    sums = most, total, tl.zeros((BM, BV), tl.float32)
    # Only the blocks at the window's start and at the diagonal need a mask.
    edge = (lowest + 1) // BN * BN
    bounds = 0, 0, edge, last + 1
    if window is not None:
        inner = tl.minimum(tl.cdiv(tl.maximum(last + 1 - window, 0), BN) * BN, edge)
        bounds = tl.maximum(lowest + 1 - window, 0) // BN * BN, inner, edge, last + 1
    for part in tl.static_range(1 if window is None else 0, 3):
        for first in range(bounds[part], bounds[part + 1], BN):
            sums = _see(
                *(sums, queries, pools, first, paths, shifts, moving_cosines, moving_sines, window),
                *(HEADS, SIZE, PAIRS, CAP, SPLIT, BN, part != 1),
            )
    mixed = sums[2] * (1 / sums[1] * (HIGH if SPLIT else 1.0))[:, None]
    at, inside = out + row * out_stride + head * SIZE + columns, lane // GROUP < length
    tl.store(at, mixed.to(out.dtype.element_ty), inside & (columns < SIZE))


@triton.jit
def _see(
    sums: Block,
    queries: Block,
    pools: Block,
    first: Number,
    paths: Pointer,
    shifts: Pointer,
    cosines: Pointer,
    sines: Pointer,
    window: Number,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    CAP: tl.constexpr,
    SPLIT: tl.constexpr,
    BN: tl.constexpr,
    MASKED: tl.constexpr,
) -> Block:
    """One block of keys. One that a query cannot see leaves its three sums exactly as they were."""
    most, total, mixed = sums
    query, positions, last, path, scale = queries
    keys, values, columns = pools
    seen = first + tl.arange(0, BN)
    steps = path + (tl.minimum(seen, last) if MASKED else seen)
    slots = tl.load(paths + steps).to(tl.int64)[:, None] * (HEADS * SIZE << SPLIT)
    BH: tl.constexpr = query[0].shape[1] // 2
    if shifts is None:
        key = _stored(keys + slots, SIZE, SPLIT, BH)
    else:
        moves = tl.load(shifts + steps)[:, None]
        key = _moved(keys + slots, moves, cosines, sines, SIZE, PAIRS, SPLIT, BH)
    scores = _times(query, (key[0].T, key[1].T), SPLIT)
    if CAP > 0:
        scores, scale = capped(scores * scale, CAP), 1.0
    if MASKED:
        is_seen = seen[None, :] <= positions
        if window is not None:
            is_seen &= seen[None, :] > positions - window
        scores = tl.where(is_seen, scores, -INFINITY)
    higher = tl.maximum(most, tl.max(scores, 1) * (scale * LOG2E))
    weights = tl.exp2(tl.fma(scores, scale * LOG2E, -higher[:, None]))
    shrink = tl.exp2(most - higher)
    total = tl.fma(total, shrink, tl.sum(weights, 1))
    BV: tl.constexpr = columns.shape[1]
    value = _terms_at(values + slots + columns, columns < SIZE, SIZE, SPLIT, SIZE // BV * BV < SIZE)
    weights = terms(weights, keys.dtype.element_ty, SPLIT, 1.0)
    if SPLIT:
        mixed = tl.fma(mixed, shrink[:, None], _times(weights, value, SPLIT))
    else:
        mixed = tl.dot(weights[0], value[0], mixed * shrink[:, None])
    return higher, total, mixed


@triton.jit
def _times(left: Block, right: Block, SPLIT: tl.constexpr) -> Block:
    if SPLIT:
        small = tl.dot(left[0], right[1], tl.dot(left[1], right[0]))
        result = tl.dot(left[0], right[0], small * LOW)
    else:
        result = tl.dot(left[0], right[0])
    return result


@triton.jit
def _joined(a: Block, b: Block, NARROW: tl.constexpr, SPLIT: tl.constexpr) -> Block:
    """The terms of heads, from their halves."""
    first, second = terms(a, NARROW, SPLIT, HIGH), terms(b, NARROW, SPLIT, HIGH)
    shape: tl.constexpr = a.shape[0], 2 * a.shape[1]
    high = tl.reshape(tl.permute(tl.join(first[0], second[0]), 0, 2, 1), shape)
    return high, tl.reshape(tl.permute(tl.join(first[1], second[1]), 0, 2, 1), shape)


@triton.jit
def _terms_at(
    at: Block, inside: Block, SIZE: tl.constexpr, SPLIT: tl.constexpr, PADDED: tl.constexpr
) -> Block:
    high = tl.load(at, inside, 0.0) if PADDED else tl.load(at)
    low = high
    if SPLIT:
        low = tl.load(at + SIZE, inside, 0.0) if PADDED else tl.load(at + SIZE)
    return high, low


@triton.jit
def _stored(heads: Block, SIZE: tl.constexpr, SPLIT: tl.constexpr, BH: tl.constexpr) -> Block:
    """Each half is filled with zeros to BH, as a query's is."""
    HALF: tl.constexpr = (SIZE + 1) // 2
    at = tl.arange(0, 2 * BH)[None, :]
    columns = at - at // BH * (BH - HALF)
    inside = (at % BH < HALF) & (columns < SIZE)
    return _terms_at(heads + columns, inside, SIZE, SPLIT, SIZE < 2 * BH)


@triton.jit
def _moved(
    heads: Block,
    shifts: Block,
    cosines: Pointer,
    sines: Pointer,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    SPLIT: tl.constexpr,
    BH: tl.constexpr,
) -> Block:
    """Keys that are turned on to where their isolated part now stands."""
    a, b = halves(heads, None, SIZE, 0, 0, 0.0, BH)
    if SPLIT:
        low = halves(heads + SIZE, None, SIZE, 0, 0, 0.0, BH)
        a, b = tl.fma(low[0], LOW, a) * HIGH, tl.fma(low[1], LOW, b) * HIGH
    a, b = turned(a, b, cosines, sines, shifts, PAIRS)
    return _joined(a, b, heads.dtype.element_ty, SPLIT)
