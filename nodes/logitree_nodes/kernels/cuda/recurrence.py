"""Convolution and Recurrence, in float32. Each takes its tokens in order.

A chain is the segments of a pass that need each other's states. One program takes all of a chain,
for some columns, and hands states from one segment to the next through the pool.
"""

import triton
import triton.language as tl

from logitree_nodes.kernels.cuda.functions import LOG2E, Block, Number, Pointer, activate, sigmoid


@triton.jit
def convolve(
    x: Pointer,  # [tokens, WIDTH]
    taps: Pointer,  # [SPAN, WIDTH]
    chains: Pointer,  # [chains, 2]: where their segments start and stop.
    segments: Pointer,  # [segments, 4]: the tokens' start and stop, and the two states' rows.
    tails: Pointer,  # [states, SPAN - 1, WIDTH]
    out: Pointer,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (WIDTH + BN - 1) // BN
    chain, lanes = chains + tl.program_id(0) // PARTS * 2, tl.arange(0, BM)[:, None]
    column = tl.program_id(0) % PARTS * BN + tl.arange(0, BN)[None, :]
    for index in range(tl.load(chain), tl.load(chain + 1)):
        start, stop, source, target = _segment(segments, index)
        own = x + start.to(tl.int64) * WIDTH + column
        before = tails + (source + 1) * ((SPAN - 1) * WIDTH) + column
        for first in range(0, stop - start, BM):
            token, total = first + lanes, tl.zeros((BM, BN), tl.float32)
            inside = (token < stop - start) & (column < WIDTH)
            for tap in tl.static_range(SPAN):
                past = _input(own, before, token + tap + 1 - SPAN, inside, WIDTH)
                total = tl.fma(past, tl.load(taps + tap * WIDTH + column, column < WIDTH), total)
            at = out + (start + token).to(tl.int64) * WIDTH + column
            tl.store(at, activate(total, "silu"), inside)
        is_kept = (lanes < SPAN - 1) & (column < WIDTH) & (target > 0)
        tail = _input(own, before, stop - start + lanes + 1 - SPAN, is_kept, WIDTH)
        tl.store(tails + (target * (SPAN - 1) + lanes) * WIDTH + column, tail, is_kept)
        tl.debug_barrier()


@triton.jit
def recur(
    x: Pointer,  # [tokens, width]: queries, keys and values.
    decays: Pointer,  # [tokens, HEADS]
    rates: Pointer,  # [tokens, HEADS]
    speeds: Pointer,
    biases: Pointer,
    chains: Pointer,
    segments: Pointer,
    states: Pointer,  # [states, HEADS, KEY, VALUE]
    out: Pointer,  # [tokens, HEADS, VALUE]
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    """The gated delta rule. Each column of a state goes its own way."""
    PARTS: tl.constexpr = (VALUE + BV - 1) // BV
    KEYS: tl.constexpr = KEY_HEADS * KEY
    chain, head = (
        chains + tl.program_id(0) // (HEADS * PARTS) * 2,
        tl.program_id(0) // PARTS % HEADS,
    )
    along, column = tl.arange(0, BK)[:, None], tl.program_id(0) % PARTS * BV + tl.arange(0, BV)
    cells = states + (head * KEY + along) * VALUE + column[None, :]
    inside = (along < KEY) & (column[None, :] < VALUE)
    speed, bias = tl.exp(tl.load(speeds + head)) * -LOG2E, tl.load(biases + head)
    for index in range(tl.load(chain), tl.load(chain + 1)):
        start, stop, source, target = _segment(segments, index)
        state = tl.load(cells + source * (HEADS * KEY * VALUE), inside, 0.0)
        for token in range(start, stop):
            row = x + tl.cast(token, tl.int64) * (2 * KEYS + HEADS * VALUE)
            at = row + head * KEY_HEADS // HEADS * KEY + along
            query, key = _unit(at, along < KEY), _unit(at + KEYS, along < KEY)
            value = tl.load(row + 2 * KEYS + head * VALUE + column, column < VALUE, 0.0)
            state *= tl.exp2(speed * _softplus(tl.load(decays + token * HEADS + head) + bias))
            rate = sigmoid(tl.load(rates + token * HEADS + head))
            surprise = (value - tl.sum(key * state, 0)) * rate
            state = tl.fma(key, surprise[None, :], state)
            recalled = tl.sum(query * state, 0) * KEY**-0.5
            place = (tl.cast(token, tl.int64) * HEADS + head) * VALUE + column
            tl.store(out + place, recalled, column < VALUE)
        tl.store(cells + target * (HEADS * KEY * VALUE), state, inside & (target > 0))
        tl.debug_barrier()


@triton.jit
def _segment(segments: Pointer, index: Number) -> Block:
    at = segments + index * 4
    return tl.load(at), tl.load(at + 1), tl.load(at + 2).to(tl.int64), tl.load(at + 3).to(tl.int64)


@triton.jit
def _input(own: Block, before: Block, token: Block, inside: Block, WIDTH: tl.constexpr) -> Block:
    """A token before the segment's first comes from the end of its state."""
    return tl.load(tl.where(token < 0, before, own) + token.to(tl.int64) * WIDTH, inside, 0.0)


@triton.jit
def _unit(at: Block, inside: Block) -> Block:
    x = tl.load(at, inside, 0.0)
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit
def _softplus(x: Block) -> Block:
    """Near 0 by its series, since a slow decay multiplies its error by the length of the text."""
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(e < 0.02, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))
