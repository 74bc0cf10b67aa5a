// The reducer: a row of logits is summed chunk by chunk, and its best are kept in a heap.
#pragma once

#include "functions.h"

enum { CHUNK = 256 }; // The bits of a sum depend on this.

typedef struct {
    float maximum; // Of the logits that are not NaN.
    double sum;    // Of exp((logit - maximum) / temperature), and so NaN if any logit is.
} Partial;

INLINE RowDoubles exponents_of(RowFloats logits, float maximum, double temperature) {
    RowDoubles below = CONVERT(logits, RowDoubles) - (double)maximum;
    return temperature == 1 ? below : below / temperature;
}

// Where the exponential is 0 its exponent may be infinite, and their product must be 0.
INLINE RowDoubles bounded(RowDoubles exponents) { return exponents < -1000 ? -1000 : exponents; }

INLINE Partial reduce_lanes(const float *logits, int64_t count, double temperature,
                            const float *marks, Spread *spread) {
    RowFloats maxima = -INFINITE;
    for (int64_t i = 0; i < count; i += ROW_LANES) {
        RowFloats x = next_lanes(logits + i, count - i, -INFINITE);
        maxima = LARGER(x, maxima);
    }
    float maximum = FOLD(LARGER, maxima);
    // An infinite one must make no NaN, which would be taken for a logit's.
    float finite = __builtin_isinf(maximum) ? __builtin_copysignf(__FLT_MAX__, maximum) : maximum;
    RowDoubles sums = 0, moments = 0, marked = 0;
    for (int64_t i = 0; i < count; i += ROW_LANES) {
        RowFloats x = next_lanes(logits + i, count - i, -INFINITE);
        RowDoubles exponents = exponents_of(x > finite ? finite : x, finite, temperature);
        RowDoubles terms = double_exponential(exponents);
        sums += terms;
        if (spread) moments += terms * bounded(exponents);
        if (marks) marked += terms * CONVERT(next_lanes(marks + i, count - i, 0), RowDoubles);
    }
    if (spread) *spread = (Spread){FOLD(PLUS, moments), FOLD(PLUS, marked)};
    return (Partial){maximum, FOLD(PLUS, sums)};
}

// `spread` and `marks` may be NULL. Each case is compiled alone, and pays only for what it wants.
static Partial reduce_chunk(const float *logits, int64_t count, double temperature,
                            const float *marks, Spread *spread) {
    if (!spread) return reduce_lanes(logits, count, temperature, NULL, NULL);
    if (!marks) return reduce_lanes(logits, count, temperature, NULL, spread);
    return reduce_lanes(logits, count, temperature, marks, spread);
}

// Of a whole row, from its chunks in order. A NaN makes both NaN, and an infinite maximum the sum.
static Partial join(const Partial *chunks, int64_t count, double temperature) {
    float maximum = -INFINITE;
    for (int64_t i = 0; i < count; i++) {
        if (chunks[i].sum != chunks[i].sum) return (Partial){NOT_A_NUMBER, NOT_A_NUMBER};
        maximum = LARGER(chunks[i].maximum, maximum);
    }
    if (__builtin_isinf(maximum)) return (Partial){maximum, NOT_A_NUMBER};
    RowDoubles total = 0;
    for (int64_t start = 0; start < count; start += ROW_LANES) {
        RowFloats maxima = -INFINITE;
        RowDoubles sums = 0;
        for (int i = 0; i < least(ROW_LANES, count - start); i++) {
            maxima[i] = chunks[start + i].maximum;
            sums[i] = chunks[start + i].sum;
        }
        total += sums * double_exponential(exponents_of(maxima, maximum, temperature));
    }
    return (Partial){maximum, FOLD(PLUS, total)};
}

// Of a whole row, whose chunks have been joined. It is NaN if the row's sum is.
static Spread join_spreads(const Partial *chunks, const Spread *spreads, int64_t count, Partial row,
                           double temperature) {
    if (row.sum != row.sum) return (Spread){NOT_A_NUMBER, NOT_A_NUMBER};
    RowDoubles moment = 0, marked = 0;
    for (int64_t start = 0; start < count; start += ROW_LANES) {
        RowFloats maxima = -INFINITE;
        RowDoubles sums = 0, moments = 0, marks = 0;
        for (int i = 0; i < least(ROW_LANES, count - start); i++) {
            maxima[i] = chunks[start + i].maximum, sums[i] = chunks[start + i].sum;
            moments[i] = spreads[start + i].moment, marks[i] = spreads[start + i].marked;
        }
        RowDoubles exponents = exponents_of(maxima, row.maximum, temperature);
        RowDoubles weights = double_exponential(exponents);
        moment += (moments + sums * bounded(exponents)) * weights;
        marked += marks * weights;
    }
    return (Spread){FOLD(PLUS, moment), FOLD(PLUS, marked)};
}

// How many of these come before a target, as the heap orders them. `place` is its id among them.
static int64_t count_better(const float *logits, int64_t count, float target, int64_t place) {
    int64_t lower = least(most(place, 0), count);
    int32_t better = 0;
    if (target > -INFINITE)
        for (int64_t i = 0; i < lower; i++) better += logits[i] >= target;
    else better = (int32_t)lower, target = -INFINITE;
    for (int64_t i = lower; i < count; i++) better += logits[i] > target;
    return better;
}

// A logit and its id, as a number that is larger for the better: the higher logit, and then the
// lower id. A NaN ranks as minus infinity, and is noted in the last bit.
typedef uint64_t Rank;

INLINE Rank rank_of(float logit, int64_t id) {
    uint32_t is_nan = logit != logit, bits = BITS(uint32_t, is_nan ? -INFINITE : logit + 0.f);
    return (Rank)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~(uint32_t)id << 1 | is_nan;
}

INLINE int64_t id_of(Rank rank) { return ~(uint32_t)rank >> 1; }

INLINE float logit_of(Rank rank) {
    uint32_t bits = (uint32_t)(rank >> 32);
    return rank & 1 ? NOT_A_NUMBER : BITS(float, bits >> 31 ? bits ^ 1u << 31 : ~bits);
}

// A heap has its worst first, and starts as zeros, which rank below any logit.
static void replace_worst(Rank *heap, int64_t size, Rank rank) {
    int64_t at = 0;
    for (int64_t child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (rank <= heap[child]) break;
        heap[at] = heap[child];
    }
    heap[at] = rank;
}

INLINE void keep_if_better(Rank *heap, int64_t size, Rank rank) {
    if (rank > heap[0]) replace_worst(heap, size, rank);
}

static void keep_best(Rank *heap, int64_t size, const float *logits, int64_t count,
                      int64_t first_id, float maximum) {
    if (rank_of(maximum, first_id) < heap[0]) return;
    float floor = size == 1 ? maximum : heap[0] ? logit_of(heap[0]) : -INFINITE;
    for (int64_t i = 0; i < count; i++)
        if (!(logits[i] < floor)) keep_if_better(heap, size, rank_of(logits[i], first_id + i));
}
