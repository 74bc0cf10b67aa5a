// The exponential and the activations, from exactly rounded steps. Each keeps a NaN.
#pragma once

#include "sums.h"

// Adding one of these rounds to an integer, and leaves that integer in the lowest bits.
static const float ROUNDER = 0x1.8p23f;
static const double DOUBLE_ROUNDER = 0x1.8p52;

// Highest power first.
#define POLYNOMIAL(x, ...)                                                                         \
    ({                                                                                             \
        const float terms[] = {__VA_ARGS__};                                                       \
        Floats value = terms[0];                                                                   \
        UNROLLED (size_t i = 1; i < sizeof terms / sizeof *terms; i++)                             \
            value = fused(value, x, terms[i]);                                                     \
        value;                                                                                     \
    })

// For x < 88. Below -64 it is 0, so that no product with it is a slow subnormal.
INLINE Floats exponential(Floats x) {
    Floats rounded = fused(x, 1.44269504f, ROUNDER), n = rounded - ROUNDER;
    Floats r = fused(n, 1.90465430e-9f, fused(n, -0.693147182f, x)); // x - n ln 2
    Floats series = POLYNOMIAL(r, 1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1, 1);
    return x < -64 ? 0 : series * BITS(Floats, (BITS(Words, rounded) + 127) << 23);
}

// For x <= 0, to within 2e-14 of its value.
INLINE RowDoubles double_exponential(RowDoubles x) {
    typedef VECTOR(uint64_t, ROW_LANES) Longs;
    RowDoubles rounded = x * 1.4426950408889634 + DOUBLE_ROUNDER, n = rounded - DOUBLE_ROUNDER;
    RowDoubles r = x - n * 0.6931471803691238 - n * 1.9082149292705877e-10;
    // Taylor's series as a tree. Without fused steps, Horner's chain is too long to overlap.
    RowDoubles r2 = r * r, r4 = r2 * r2;
    RowDoubles low = (1 + r) + r2 * (1. / 2 + r * (1. / 6));
    RowDoubles middle = (1. / 24 + r * (1. / 120)) + r2 * (1. / 720 + r * (1. / 5040));
    RowDoubles high = (1. / 40320 + r * (1. / 362880)) + r2 * (1. / 3628800 + r * (1. / 39916800));
    RowDoubles series = low + r4 * (middle + r4 * high);
    return x < -600 ? 0 : series * BITS(RowDoubles, (BITS(Longs, rounded) + 1023) << 52);
}

INLINE Floats sigmoid(Floats x) {
    Floats small = exponential(-__builtin_elementwise_abs(x));
    return (x < 0 ? small : 1) / (1 + small);
}

// cap * tanh(x / cap). An infinite x gives NaN, or its overflow would pass for a score.
INLINE Floats capped(Floats x, float cap) {
    Floats u = x * (1 / cap), size = __builtin_elementwise_abs(u), square = u * u;
    Floats small = exponential(-2 * size), far = (1 - small) / (1 + small) * cap;
    Floats near = x * POLYNOMIAL(square, 62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1);
    return (size < 0.3f ? near : x < 0 ? -far : far) + (x - x);
}

// log(1 + exp x), by the series of log(1 + y) = 2 atanh(y / (2 + y)).
INLINE Floats softplus(Floats x) {
    Floats y = exponential(-__builtin_elementwise_abs(x)), s = y / (2 + y), square = s * s;
    Floats series =
        POLYNOMIAL(square, 2.f / 15, 2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2);
    return fused(s, series, x < 0 ? 0 : x);
}

// The normal distribution's. Its tail over exp(-x^2 / 2) is smooth in t, and the polynomial
// interpolates that at Chebyshev's nodes from t = 0.22 to 1, to within 2e-7 of its value.
INLINE Floats cumulative_normal(Floats x) {
    Floats t = 1 / fused(__builtin_elementwise_abs(x), 0.3f, 1);
    Floats tail = exponential(-0.5f * x * x) * t *
                  POLYNOMIAL(t, 0.0379224933f, -0.166636889f, 0.222753959f, -0.0689417891f,
                             0.136738147f, 0.0973978364f, 0.121164308f, 0.119601968f);
    return x < 0 ? tail : 1 - tail;
}

typedef enum { IDENTITY, RELU, SILU, GELU, GELU_TANH, SIGMOID } Activation;
static const char *const ACTIVATIONS[] = {"identity",  "relu",    "silu", "gelu",
                                          "gelu_tanh", "sigmoid", NULL};

INLINE Floats activate(Activation activation, Floats x) {
    switch (activation) {
    case IDENTITY: return x;
    case RELU: return x < 0 ? 0 : x;
    case SILU: return x * sigmoid(x);
    case SIGMOID: return sigmoid(x);
    case GELU: return x * cumulative_normal(x);
    case GELU_TANH: // (1 + tanh u) / 2 is the sigmoid of 2u.
        return x * sigmoid(x * fused(x * x, 0.0713548163f, 1.59576912f));
    }
}
