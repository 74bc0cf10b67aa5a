"""The head, which reduces its logits as it makes them, and writes none that are not asked for.

A block is BN neighbouring ids of one row. `reduce` leaves a few numbers for each block, and
`summarise` joins them. A row's best k ids lie in its best k blocks: `choose` finds those, `look`
computes them again, and `merge` sorts their best. All of these have the same bits of a logit.
"""

import triton
import triton.language as tl

from logitree_nodes.kernels.cuda.functions import (
    INFINITY,
    LAST_KEY,
    LOG2E,
    LOWEST,
    Block,
    Number,
    Pointer,
    capped,
    id_of,
    ordered,
    sort_key,
)
from logitree_nodes.kernels.cuda.multiply import corner, described, finished, gathered, multiply

FIELDS = tl.constexpr(6)
"""Of a block's summary or a row's: its maximum, its sum of exponentials and its best id, and then
the extras, which are its moment, how many ids beat the target, and its sum under the marks."""


@triton.jit
def pick(
    x: Pointer,
    row_scales: Pointer,
    weights: Pointer,
    weight_scales: Pointer,
    bias: Pointer,
    readings: Pointer,  # [entries]: a row of x.
    targets: Pointer,  # [entries]
    out: Pointer,  # [entries]
    entries: Number,
    depth: Number,
    stride: Number,
    TERMS: tl.constexpr,
    CAP: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    """Single logits, as a tile's diagonal, so that they have the bits of the whole product."""
    own = tl.program_id(0) * BM + tl.arange(0, BM)
    rows, ids = tl.load(readings + own, own < entries, 0), tl.load(targets + own, own < entries, 0)
    left, right = gathered(x, rows, stride, TERMS > 1), gathered(weights, ids, stride, TERMS > 2)
    sums = multiply(left, right, None, None, depth, TERMS, BM, BM)
    sums = finished(sums, row_scales, weight_scales, bias, rows, ids)
    logits = tl.sum(tl.where(own[:, None] == own[None, :], sums, 0.0), 1)
    tl.store(out + own, capped(logits, CAP) if CAP > 0 else logits, own < entries)


@triton.jit
def reduce(
    x: Pointer,
    row_scales: Pointer,
    weights: Pointer,
    weight_scales: Pointer,
    bias: Pointer,
    sharpness: Pointer,  # [rows]: log2(e) over the temperature.
    marks: Pointer,  # [width]. This and the next two are None unless extras are wanted.
    targets: Pointer,  # [rows]
    target_logits: Pointer,  # [rows]
    parts: Pointer,  # [FIELDS, blocks, rows]
    rows: Number,
    width: Number,
    depth: Number,
    stride: Number,
    TERMS: tl.constexpr,
    CAP: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    left = described(x, rows, depth, stride, TERMS > 1, BM)
    right = described(weights, width, depth, stride, TERMS > 2, BN)
    plane, columns = tl.cdiv(width, BN) * rows, tl.arange(0, BN)[None, :]
    for tile in range(tl.program_id(0), tl.cdiv(rows, BM) * tl.cdiv(width, BN), tl.num_programs(0)):
        top, side = corner(tile, rows, width, BM, BN)
        sums = multiply(left, right, top, side, depth, TERMS, BM, BN)
        own = top + tl.arange(0, BM)
        live, own = own < rows, tl.minimum(own, rows - 1)
        logits = tile_logits(sums, row_scales, weight_scales, bias, own, side, width, CAP)
        most, at = tl.max(logits, 1), parts + side // BN * rows + own
        best = tl.min(tl.where(logits == most[:, None], columns, BN), 1) % BN + side
        tl.store(at, most, live)
        tl.store(at + 2 * plane, best.to(tl.float32), live)
        if marks is not None:
            ours, theirs = ordered(logits), ordered(tl.load(target_logits + own))[:, None]
            is_lower = columns < (tl.load(targets + own) - side)[:, None]
            beats = tl.where(is_lower, ours >= theirs, ours > theirs)
            tl.store(at + 4 * plane, tl.sum(beats.to(tl.float32), 1), live)
        exponents = (logits - tl.maximum(most, LOWEST)[:, None]) * tl.load(sharpness + own)[:, None]
        terms = tl.exp2(exponents)
        tl.store(at + plane, tl.sum(terms, 1), live)
        if marks is not None:
            tl.store(at + 3 * plane, tl.sum(terms * tl.maximum(exponents, -1000.0), 1), live)
            ids = side + tl.arange(0, BN)
            marked = terms * tl.load(marks + ids, ids < width, 0.0)[None, :]
            tl.store(at + 5 * plane, tl.sum(marked, 1), live)


@triton.jit
def summarise(
    parts: Pointer,
    sharpness: Pointer,
    out: Pointer,  # [rows, FIELDS]
    rows: Number,
    blocks: Number,
    extras: Number,  # 1 or 0. It is no constant, so that the other sums run the same code.
    BM: tl.constexpr,
    BB: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BB)[:, None]
    own, plane = tl.minimum(row, rows - 1)[None, :], blocks * rows
    keys, maxima = tl.full((BB, BM), LAST_KEY, tl.int64), tl.full((BB, BM), -INFINITY, tl.float32)
    for first in range(0, blocks, BB):
        at = parts + tl.minimum(first + lanes, blocks - 1) * rows + own
        keys = tl.maximum(keys, sort_key(tl.load(at), tl.load(at + 2 * plane).to(tl.int32)))
        maxima = tl.maximum(maxima, tl.load(at))
    most, sharp = tl.max(maxima, 0), tl.load(sharpness + own)
    total, moment = tl.zeros((BB, BM), tl.float32), tl.zeros((BB, BM), tl.float32)
    beaten, marked = tl.zeros((BB, BM), tl.float32), tl.zeros((BB, BM), tl.float32)
    for first in range(0, blocks, BB):
        at, live = parts + (first + lanes) * rows + own, first + lanes < blocks
        fall = tl.maximum((tl.load(at, live, -INFINITY) - most[None, :]) * sharp, -1000.0)
        weight, part = tl.exp2(fall), tl.load(at + plane, live, 0.0)
        total = tl.fma(part, weight, total)
        live &= extras > 0
        moment = tl.fma(tl.fma(part, fall, tl.load(at + 3 * plane, live, 0.0)), weight, moment)
        beaten += tl.load(at + 4 * plane, live, 0.0)
        marked = tl.fma(tl.load(at + 5 * plane, live, 0.0), weight, marked)
    summary = out + row * FIELDS
    tl.store(summary, most, row < rows)
    tl.store(summary + 1, tl.sum(total, 0), row < rows)
    tl.store(summary + 2, id_of(tl.max(keys, 0)).to(tl.float32), row < rows)
    tl.store(summary + 3, tl.sum(moment, 0) / LOG2E, row < rows)
    tl.store(summary + 4, tl.sum(beaten, 0), row < rows)
    tl.store(summary + 5, tl.sum(marked, 0), row < rows)


@triton.jit
def choose(
    parts: Pointer,
    places: Pointer,  # [blocks, rows]: a block's place among the row's best `count`, or -1.
    rows: Number,
    blocks: Number,
    count: Number,
    BM: tl.constexpr,
    BB: tl.constexpr,
) -> None:
    row, block = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, BB)[None, :]
    at, live = block * rows + row, (block < blocks) & (row < rows)
    keys = tl.where(live, sort_key(tl.load(parts + at, live, 0.0), block), LAST_KEY)
    chosen = tl.full((BM, BB), -1, tl.int32)
    for place in range(count):
        is_best = keys == tl.max(keys, 1)[:, None]
        chosen, keys = tl.where(is_best, place, chosen), tl.where(is_best, LAST_KEY, keys)
    tl.store(places + at, chosen, live)


@triton.jit
def look(
    x: Pointer,
    row_scales: Pointer,
    weights: Pointer,
    weight_scales: Pointer,
    bias: Pointer,
    places: Pointer,
    seen: Pointer,  # [rows, count, BN]
    rows: Number,
    count: Number,
    width: Number,
    depth: Number,
    stride: Number,
    TERMS: tl.constexpr,
    CAP: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Writes the logits of the blocks that have a place. A tile with none of them is skipped."""
    left = described(x, rows, depth, stride, TERMS > 1, BM)
    right = described(weights, width, depth, stride, TERMS > 2, BN)
    for tile in range(tl.program_id(0), tl.cdiv(rows, BM) * tl.cdiv(width, BN), tl.num_programs(0)):
        top, side = corner(tile, rows, width, BM, BN)
        own = top + tl.arange(0, BM)
        place = tl.load(places + side // BN * rows + own, own < rows, -1)
        if tl.max(place) >= 0:
            sums = multiply(left, right, top, side, depth, TERMS, BM, BN)
            own = tl.minimum(own, rows - 1)
            logits = tile_logits(sums, row_scales, weight_scales, bias, own, side, width, CAP)
            at = seen + (own * count + place)[:, None] * BN + tl.arange(0, BN)[None, :]
            tl.store(at, logits, place[:, None] >= 0)


@triton.jit
def merge(
    parts: Pointer,
    places: Pointer,
    seen: Pointer,
    top_ids: Pointer,  # [rows, top]
    top_logits: Pointer,  # [rows, top]
    rows: Number,
    blocks: Number,
    count: Number,
    top: Number,
    width: Number,
    BM: tl.constexpr,
    BB: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Each block offers its best id that is left, and the one that wins then offers its next."""
    row, block = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, BB)[None, :]
    own, columns = tl.minimum(row, rows - 1), tl.arange(0, BN)[None, :]
    at, live = block * rows + own, block < blocks
    firsts = tl.load(parts + 2 * blocks * rows + at, live, 0.0).to(tl.int32)
    offers = sort_key(tl.load(parts + at, live, 0.0), firsts)
    offers = tl.where(tl.load(places + at, live, -1) >= 0, offers, LAST_KEY)
    for rank in range(top):
        key = tl.max(offers, 1)[:, None]
        best = id_of(key)
        winner = best // BN
        logits = seen + (own * count + tl.maximum(tl.load(places + winner * rows + own), 0)) * BN
        tl.store(top_ids + row * top + rank, best, row < rows)
        tl.store(top_logits + row * top + rank, tl.load(logits + best % BN), row < rows)
        ids = winner * BN + columns
        keys = sort_key(tl.load(logits + columns), ids)
        following = tl.max(tl.where((keys < key) & (ids < width), keys, LAST_KEY), 1)[:, None]
        offers = tl.where(block == winner, following, offers)


@triton.jit
def tile_logits(
    sums: Block,
    row_scales: Pointer,
    weight_scales: Pointer,
    bias: Pointer,
    own: Block,
    side: Number,
    width: Number,
    CAP: tl.constexpr,
) -> Block:
    """Those past the vocabulary are -inf."""
    ids = side + tl.arange(0, sums.shape[1])
    logits = finished(sums, row_scales, weight_scales, bias, own, tl.minimum(ids, width - 1))
    if CAP > 0:
        logits = capped(logits, CAP)
    if side + sums.shape[1] > width:
        logits = tl.where(ids[None, :] < width, logits, -INFINITY)
    return logits
