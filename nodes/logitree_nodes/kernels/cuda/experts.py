"""What stands around the experts' two products. A pair is a token and one of its choices.

Each pair gets a row, such that a tile of rows has one expert. Rows between the experts hold
anything, which harms nobody, since no row of a product depends on another.
"""

import triton
import triton.language as tl

from logitree_nodes.kernels.cuda.functions import (
    INFINITY,
    LAST_KEY,
    LOG2E,
    Number,
    Pointer,
    id_of,
    sort_key,
)


@triton.jit
def route(
    logits: Pointer,  # [tokens, EXPERTS]
    factors: Pointer,  # [EXPERTS]
    choices: Pointer,  # [tokens, TOP]
    shares: Pointer,  # [tokens, TOP]
    tokens: Number,
    EXPERTS: tl.constexpr,
    TOP: tl.constexpr,
    NORMALISED: tl.constexpr,
    BM: tl.constexpr,
    BE: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, BE)[None, :]
    x = tl.load(
        logits + tl.minimum(token, tokens - 1) * EXPERTS + expert, expert < EXPERTS, -INFINITY
    )
    keys = tl.where(expert < EXPERTS, sort_key(x, expert), LAST_KEY)
    ranks = tl.full((BM, BE), TOP, tl.int32)
    for rank in range(TOP):
        is_best = expert == id_of(tl.max(keys, 1))[:, None]
        ranks, keys = tl.where(is_best, rank, ranks), tl.where(is_best, LAST_KEY, keys)
    odds = tl.exp2((x - tl.max(x, 1)[:, None]) * LOG2E)
    counted = odds * (ranks < TOP).to(tl.float32) if NORMALISED else odds  # Which keeps a NaN.
    own = odds / tl.sum(counted, 1)[:, None]
    if factors is not None:
        own *= tl.load(factors + expert, expert < EXPERTS, 0.0)
    at, is_chosen = token * TOP + ranks, (ranks < TOP) & (token < tokens)
    tl.store(choices + at, expert, is_chosen)
    tl.store(shares + at, own, is_chosen)


@triton.jit
def count(choices: Pointer, loads: Pointer, pairs: Number, BP: tl.constexpr) -> None:
    """A program for each expert."""
    total = tl.zeros((BP,), tl.int32)
    for first in range(0, pairs, BP):
        at = first + tl.arange(0, BP)
        total += (tl.load(choices + at, at < pairs, -1) == tl.program_id(0)).to(tl.int32)
    tl.store(loads + tl.program_id(0), tl.sum(total))


@triton.jit
def group(
    choices: Pointer,
    loads: Pointer,
    owners: Pointer,  # As `product` takes them.
    places: Pointer,  # [pairs]: each one's row.
    pairs: Number,
    EXPERTS: tl.constexpr,
    BM: tl.constexpr,
    BE: tl.constexpr,
    BP: tl.constexpr,
) -> None:
    """A program for each expert."""
    expert, every = tl.program_id(0), tl.arange(0, BE)
    tiles = tl.cdiv(tl.load(loads + every, every < EXPERTS, 0), BM)
    start = tl.sum(tl.where(every < expert, tiles, 0))
    tl.store(owners, tl.sum(tiles), expert == 0)
    for tile in range(tl.cdiv(tl.load(loads + expert), BM)):
        tl.store(owners + 1 + start + tile, expert)
    row = start * BM
    for first in range(0, pairs, BP):
        at = first + tl.arange(0, BP)
        own = (tl.load(choices + at, at < pairs, -1) == expert).to(tl.int32)
        tl.store(places + at, row + tl.cumsum(own) - 1, own > 0)
        row += tl.sum(own)


@triton.jit
def join(
    results: Pointer,
    places: Pointer,
    shares: Pointer,
    residual: Pointer,
    out: Pointer,
    tokens: Number,
    width: Number,
    stride: Number,
    TOP: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Adds a token's experts, in the order of their ranks."""
    token = (tl.program_id(0) * BM + tl.arange(0, BM)).to(tl.int64)[:, None]
    column = tl.arange(0, BN)[None, :]
    live, total = token < tokens, tl.zeros((BM, BN), tl.float32)
    inside = live & (column < width)
    for rank in tl.static_range(TOP):
        row = tl.load(places + token * TOP + rank, live, 0).to(tl.int64)
        own = tl.load(results + row * stride + column, inside, 0.0).to(tl.float32)
        total = tl.fma(own, tl.load(shares + token * TOP + rank, live, 0.0), total)
    if residual is not None:
        total += tl.load(residual + token * width + column, inside)
    tl.store(out + token * width + column, total, inside)
