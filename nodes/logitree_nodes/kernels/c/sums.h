// Sums across a row. On every instruction set they take the same lanes, and then the same tree.
#pragma once

#include "vector.h"

enum { ROW_LANES = 16 };
typedef VECTOR(float, ROW_LANES) RowFloats;
typedef VECTOR(double, ROW_LANES) RowDoubles;

#define PLUS(a, b) ((a) + (b))
#define FOLD(combine, lanes)                                                                       \
    ({                                                                                             \
        auto eight = combine((lanes).lo, (lanes).hi);                                              \
        auto four = combine(eight.lo, eight.hi);                                                   \
        auto two = combine(four.lo, four.hi);                                                      \
        combine(two.lo, two.hi);                                                                   \
    })

// The next lanes of a row that has `left` values to go.
INLINE RowFloats next_lanes(const float *from, int64_t left, float padding) {
    if (left >= ROW_LANES) return *(const RowFloats *)from;
    RowFloats x = padding;
    memcpy(&x, from, (size_t)left * sizeof(float));
    return x;
}

INLINE double sum_of(const float *row, int64_t count) {
    RowDoubles sums = 0;
    for (int64_t i = 0; i < count; i += ROW_LANES)
        sums += CONVERT(next_lanes(row + i, count - i, 0), RowDoubles);
    return FOLD(PLUS, sums);
}

INLINE double dot(const float *a, const float *b, int64_t count) {
    RowDoubles sums = 0;
    for (int64_t i = 0; i < count; i += ROW_LANES)
        sums += CONVERT(next_lanes(a + i, count - i, 0), RowDoubles) *
                CONVERT(next_lanes(b + i, count - i, 0), RowDoubles);
    return FOLD(PLUS, sums);
}
