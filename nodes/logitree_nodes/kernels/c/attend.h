// The arithmetic of attention, for a bundle of queries that read the same keys.
//
// A lane is one query of one head, so a key or a value is read where it lies, and no sum crosses
// lanes. Keys come in blocks that start at multiples of KEYS, and one that a query cannot see adds
// an exact zero. So a query's bits do not depend on the others in its bundle.
#pragma once

#include <float.h>

#include "functions.h"

enum { KEYS = 64, SCORE_BLOCK = 32, BUNDLE = SCORE_VECTORS * LANES };

typedef Floats Lanes[SCORE_VECTORS];

typedef struct {
    int64_t head_size;
    float cap;                                      // Or 0.
    Ints first[SCORE_VECTORS], last[SCORE_VECTORS]; // The positions that each lane sees.
    Lanes maximum, sum;                             // Of its scores so far, and of their weights.
    Lanes *queries, *mixed;                         // [head_size]
    Lanes scores[KEYS + SCORE_ROWS];
} Bundle;

typedef struct {
    int64_t position, count;
    bool partly_hidden;
    const float *keys[KEYS + SCORE_ROWS], *values[KEYS]; // The last key is repeated to fill a tile.
} KeyBlock;

typedef Lanes Sums[SCORE_ROWS];

// Adds `lanes` to each row of sums, times that row's own factor.
INLINE void add_outer(Sums sums, const float *const *factors, int64_t at, int rows,
                      const Lanes lanes, int vectors) {
    Lanes held;
    UNROLLED (int v = 0; v < vectors; v++) held[v] = lanes[v];
    UNROLLED (int r = 0; r < rows; r++) {
        Floats factor = factors[r][at];
        UNROLLED (int v = 0; v < vectors; v++)
            sums[r][v] = add_product(sums[r][v], factor, held[v]);
    }
}

INLINE void score(Bundle *b, const KeyBlock *block, int64_t start, int vectors) {
    const float *keys[SCORE_ROWS];
    UNROLLED (int r = 0; r < SCORE_ROWS; r++) keys[r] = block->keys[start + r];
    const Lanes *queries = b->queries;
    for (int64_t first = 0; first < b->head_size; first += SCORE_BLOCK) {
        Sums sums = {};
        for (int64_t i = first, end = least(first + SCORE_BLOCK, b->head_size); i < end; i++)
            add_outer(sums, keys, i, SCORE_ROWS, queries[i], vectors);
        if (first)
            UNROLLED (int r = 0; r < SCORE_ROWS; r++)
                UNROLLED (int v = 0; v < vectors; v++) sums[r][v] += b->scores[start + r][v];
        UNROLLED (int r = 0; r < SCORE_ROWS; r++)
            UNROLLED (int v = 0; v < vectors; v++) b->scores[start + r][v] = sums[r][v];
    }
}

INLINE void hide(Bundle *b, const KeyBlock *block, int vectors) {
    for (int64_t key = 0; key < block->count; key++) {
        Ints position = (int32_t)(block->position + key);
        UNROLLED (int v = 0; v < vectors; v++) {
            Ints hidden = (position < b->first[v]) | (position > b->last[v]);
            b->scores[key][v] = hidden ? -INFINITE : b->scores[key][v];
        }
    }
}

// Turns the scores into weights, and tells by what the earlier blocks' weights have shrunk.
INLINE void weigh(Bundle *b, int64_t count, Lanes shrink, int vectors) {
    Lanes maximum, sum = {};
    UNROLLED (int v = 0; v < vectors; v++) maximum[v] = b->maximum[v];
    for (int64_t key = 0; key < count; key++)
        UNROLLED (int v = 0; v < vectors; v++) maximum[v] = LARGER(b->scores[key][v], maximum[v]);
    for (int64_t key = 0; key < count; key++)
        UNROLLED (int v = 0; v < vectors; v++)
            sum[v] += b->scores[key][v] = exponential(b->scores[key][v] - maximum[v]);
    UNROLLED (int v = 0; v < vectors; v++) {
        shrink[v] = exponential(b->maximum[v] - maximum[v]);
        b->sum[v] = fused(b->sum[v], shrink[v], sum[v]);
        b->maximum[v] = maximum[v];
    }
}

INLINE void mix(Bundle *b, const KeyBlock *block, int64_t start, int rows, const Lanes shrink,
                int vectors) {
    Sums sums = {};
    for (int64_t key = 0, count = block->count; key < count; key++) {
        const float *values[SCORE_ROWS];
        UNROLLED (int r = 0; r < rows; r++) values[r] = block->values[key] + r;
        add_outer(sums, values, start, rows, b->scores[key], vectors);
    }
    Lanes *mixed = b->mixed + start;
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < vectors; v++)
            mixed[r][v] = fused(mixed[r][v], shrink[v], sums[r][v]);
}

INLINE void fetch(const float *head, int64_t size) {
    for (int64_t i = 0; i < size; i += 16) __builtin_prefetch(head + i, 0, 2);
}

// Slots lie anywhere, so the values are fetched during the scores, and `next`'s keys with them.
INLINE void attend_with(Bundle *b, const KeyBlock *block, const KeyBlock *next, int vectors) {
    for (int64_t start = 0; start < block->count; start += SCORE_ROWS) {
        for (int64_t key = start; key < start + SCORE_ROWS; key++) {
            if (key < block->count) fetch(block->values[key], b->head_size);
            if (key < next->count) fetch(next->keys[key], b->head_size);
        }
        score(b, block, start, vectors);
    }
    for (int64_t key = 0; b->cap && key < block->count; key++)
        UNROLLED (int v = 0; v < vectors; v++)
            b->scores[key][v] = capped(b->scores[key][v], b->cap);
    if (block->partly_hidden) hide(b, block, vectors);
    Lanes shrink;
    weigh(b, block->count, shrink, vectors);
    int64_t i = 0;
    for (; i + SCORE_ROWS <= b->head_size; i += SCORE_ROWS)
        mix(b, block, i, SCORE_ROWS, shrink, vectors);
    for (; i < b->head_size; i++) mix(b, block, i, 1, shrink, vectors);
}

static void attend(Bundle *b, const KeyBlock *block, const KeyBlock *next, int64_t lanes) {
    if (lanes <= LANES) attend_with(b, block, next, 1);
    else if (lanes <= 2 * LANES) attend_with(b, block, next, 2);
    else attend_with(b, block, next, 3);
}

// Takes each lane's query. Lanes past the last repeat it, to fill a vector.
static void start_bundle(Bundle *b, const float *const *heads, int64_t lanes, float scale) {
    int64_t size = b->head_size;
    memset(b->mixed, 0, (size_t)size * sizeof(Lanes));
    for (int v = 0; v * LANES < lanes; v++) {
        b->maximum[v] = -FLT_MAX; // Finite, so that a block with nothing to see makes no NaN.
        b->sum[v] = 0;
        for (int64_t start = 0; start < size; start += LANES) {
            Floats square[LANES];
            for (int i = 0; i < LANES; i++)
                square[i] = load_some(heads[least(v * LANES + i, lanes - 1)] + start, size - start);
            transpose(square);
            for (int i = 0; i < least(LANES, size - start); i++)
                b->queries[start + i][v] = square[i] * scale;
        }
    }
}

// Gives each lane's result, unless its head is NULL.
static void end_bundle(const Bundle *b, float *const *heads, int64_t lanes) {
    int64_t size = b->head_size;
    for (int v = 0; v * LANES < lanes; v++)
        for (int64_t start = 0; start < size; start += LANES) {
            Floats square[LANES];
            for (int i = 0; i < LANES; i++)
                square[i] = b->mixed[least(start + i, size - 1)][v] / b->sum[v];
            transpose(square);
            for (int i = 0; i < least(LANES, lanes - v * LANES); i++)
                if (heads[v * LANES + i])
                    store_some(heads[v * LANES + i] + start, square[i], size - start);
        }
}
