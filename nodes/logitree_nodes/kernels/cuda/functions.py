"""What several kernels compute."""

from typing import TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor  # A tensor's address. It is None for one that a model lacks.
Block: TypeAlias = tl.tensor  # Numbers in registers.
Number: TypeAlias = tl.tensor  # One that is known only at run time.

LOG2E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234e38)  # For a maximum of nothing, where -inf would make a NaN.
LAST_KEY = tl.constexpr(-(1 << 63) + (1 << 31) - 1)  # Below every `sort_key`, with the id 0.


@triton.jit
def sigmoid(x: Block) -> Block:
    return 1 / (1 + tl.exp2(x * -LOG2E))


@triton.jit
def activate(x: Block, ACTIVATION: tl.constexpr) -> Block:
    if ACTIVATION == "silu":
        x = tl.fdiv(x, 1 + tl.exp2(x * -LOG2E))
    elif ACTIVATION == "sigmoid":
        x = sigmoid(x)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # Which keeps a NaN.
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * sigmoid(x * tl.fma(x * x, 0.07135481627260025, 1.5957691216057308))
    return x


@triton.jit
def capped(x: Block, CAP: tl.constexpr) -> Block:
    """CAP * tanh(x / CAP). An infinity becomes NaN, or its overflow would pass for a score."""
    fall = tl.exp2(tl.abs(x) * (-2 * LOG2E / CAP))
    return tl.fma(tl.fdiv(1 - fall, 1 + fall), tl.where(x < 0, -CAP, CAP), x - x)


@triton.jit
def sum_in_pairs(x: Block) -> Block:
    """Of each row, as a column. The order of `tl.sum` follows the compiler's layout, and so may
    differ between two tiles."""
    if x.shape[1] == 1:
        return x
    else:  # noqa: RET505  The compiler needs it, to end the recursion.
        even, odd = tl.split(tl.reshape(x, x.shape[0], x.shape[1] // 2, 2))
        return sum_in_pairs(even + odd)


@triton.jit
def inverse_rms(squares: Block, count: Number, EPSILON: tl.constexpr) -> Block:
    """From their sum. It is NaN, and not 0, if that has overflowed."""
    return tl.rsqrt(squares / count + EPSILON) + (squares - squares)


@triton.jit
def ordered(x: Block) -> Block:
    """NaN comes last, with -inf."""
    return tl.where(x == x, x, -INFINITY)


@triton.jit
def sort_key(x: Block, ids: Block) -> Block:
    """An integer that is larger for a larger x, and of equals for the lower id."""
    bits = (ordered(x) + 0.0).to(tl.int32, bitcast=True)  # The sum makes 0 of -0.
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32 | (0x7FFFFFFF - ids)


@triton.jit
def id_of(key: Block) -> Block:
    return 0x7FFFFFFF - key.to(tl.int32)
