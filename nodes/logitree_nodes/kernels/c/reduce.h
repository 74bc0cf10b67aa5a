// The reducer: a row of logits is summed chunk by chunk, and its best are kept in a heap.
#pragma once

#include "functions.h"

enum { CHUNK = 256 }; // The bits of a sum depend on this.

typedef struct {
    float maximum; // Of the logits that are not NaN.
    double sum;    // Of exp((logit - maximum) / temperature), and so NaN if any logit is.
} Partial;

INLINE RowDoubles weights_of(RowFloats logits, float maximum, double temperature) {
    RowDoubles below = CONVERT(logits, RowDoubles) - (double)maximum;
    return double_exponential(temperature == 1 ? below : below / temperature);
}

static Partial reduce_chunk(const float *logits, int64_t count, double temperature) {
    RowFloats maxima = -INFINITE;
    for (int64_t i = 0; i < count; i += ROW_LANES) {
        RowFloats x = next_lanes(logits + i, count - i, -INFINITE);
        maxima = LARGER(x, maxima);
    }
    float maximum = FOLD(LARGER, maxima);
    // An infinite one must make no NaN, which would be taken for a logit's.
    float finite = __builtin_isinf(maximum) ? __builtin_copysignf(__FLT_MAX__, maximum) : maximum;
    RowDoubles sums = 0;
    for (int64_t i = 0; i < count; i += ROW_LANES) {
        RowFloats x = next_lanes(logits + i, count - i, -INFINITE);
        sums += weights_of(x > finite ? finite : x, finite, temperature);
    }
    return (Partial){maximum, FOLD(PLUS, sums)};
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
        total += sums * weights_of(maxima, maximum, temperature);
    }
    return (Partial){maximum, FOLD(PLUS, total)};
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
