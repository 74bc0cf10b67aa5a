// The innermost loops of a product: a tile of sums that stays in registers for one block of inputs.
#pragma once

#include "vector.h"

// A word is one float32 or two int16. The weights' layout and the bits depend on these three.
enum {
    PANEL = 32,        // Columns whose weights lie together.
    BLOCK = 128,       // Words that are summed before their sum joins the total.
    SCALED_WORDS = 32, // Words of int16 that have one scale.
};

enum {
    MOST_PANELS = 8,                          // Of one task.
    TOTALS_STRIDE = MOST_PANELS * PANEL + 16, // No power of two, which would crowd a cache set.
    FEW_ROWS = TILE_ROWS / 3,                 // So few that a tile can be twice as wide.
};

typedef struct {
    const float *rows;   // [rows][BLOCK]
    const float *scales; // [BLOCK / SCALED_WORDS][scales_stride], of int16 rows.
    const char *weights; // [words][PANEL], at the tile's first column.
    float *totals;       // [rows][TOTALS_STRIDE]
    float *widened; // [words][PANEL]: where a full tile leaves 16-bit weights for those below it.
    const char *ahead; // What is fetched for later tiles, at `ahead_step` bytes to a word.
    int64_t words, scales_stride, panel_bytes, ahead_step;
} Tile;

INLINE int64_t word_bytes(Type type) { return type == FLOAT16 || type == BFLOAT16 ? 2 : 4; }

// Pairs of int16 travel in the bits of floats, and so do their sums.
INLINE Floats load_weights(Type type, const char *from) {
    if (word_bytes(type) == 4) return load((const float *)from);
    return type == BFLOAT16 ? widen_bfloat16(from) : widen_float16(from);
}

INLINE const char *weights_at(const Tile *tile, Type type, int64_t word, int vector) {
    int column = vector * LANES;
    return tile->weights + column / PANEL * tile->panel_bytes +
           (word * PANEL + column % PANEL) * word_bytes(type);
}

// A tile that is not full may be alone, and then it waits for its own weights too.
INLINE void look_ahead(const Tile *tile, Type type, int rows, int vectors, int64_t word) {
    __builtin_prefetch(tile->ahead + word * tile->ahead_step);
    if (rows == TILE_ROWS) return;
    UNROLLED (int v = 0; v < vectors; v++)
        if (v * LANES * word_bytes(type) % 64 == 0)
            __builtin_prefetch(weights_at(tile, type, word + 32, v));
}

INLINE void fetch_totals(const Tile *tile, int rows, int vectors) {
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int column = 0; column < vectors * LANES; column += 16)
            __builtin_prefetch(tile->totals + r * TOTALS_STRIDE + column, 1);
}

typedef Floats TileSums[TILE_ROWS][2 * TILE_VECTORS];

INLINE void add_word(const Tile *tile, Type type, int rows, int vectors, int64_t word,
                     TileSums sums) {
    Floats weights[2 * TILE_VECTORS];
    UNROLLED (int v = 0; v < vectors; v++)
        weights[v] = load_weights(type, weights_at(tile, type, word, v));
    if (word_bytes(type) == 2 && rows == TILE_ROWS)
        UNROLLED (int v = 0; v < vectors; v++)
            store(tile->widened + word * PANEL + v * LANES, weights[v]);
    UNROLLED (int r = 0; r < rows; r++) {
        Floats factor = tile->rows[r * BLOCK + word];
        UNROLLED (int v = 0; v < vectors; v++)
            sums[r][v] = (type == INT16 ? add_pairs : add_product)(sums[r][v], factor, weights[v]);
    }
}

INLINE void add_words(const Tile *tile, Type type, int rows, int vectors, int64_t word, int64_t end,
                      TileSums sums) {
    int steps = rows == TILE_ROWS ? TILE_STEPS : 1;
    ROLLED (; word + steps <= end; word += steps)
        UNROLLED (int i = 0; i < steps; i++) {
            if (i % 2 == 0) look_ahead(tile, type, rows, vectors, word + i);
            add_word(tile, type, rows, vectors, word + i, sums);
        }
    ROLLED (; word < end; word++) add_word(tile, type, rows, vectors, word, sums);
}

INLINE void float_tile(const Tile *tile, Type type, int rows, int vectors) {
    TileSums sums = {};
    add_words(tile, type, rows, vectors, 0, tile->words, sums);
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < vectors; v++)
            *(Floats *)(tile->totals + r * TOTALS_STRIDE + v * LANES) += sums[r][v];
}

INLINE void integer_tile(const Tile *tile, int rows, int vectors) {
    for (int64_t start = 0; start < tile->words; start += SCALED_WORDS) {
        TileSums sums = {};
        add_words(tile, INT16, rows, vectors, start, start + SCALED_WORDS, sums);
        const float *scales = tile->scales + start / SCALED_WORDS * tile->scales_stride;
        UNROLLED (int r = 0; r < rows; r++) {
            Floats scale = scales[r];
            UNROLLED (int v = 0; v < vectors; v++) {
                float *total = tile->totals + r * TOTALS_STRIDE + v * LANES;
                store(total, fused(CONVERT(BITS(Ints, sums[r][v]), Floats), scale, load(total)));
            }
        }
    }
}

INLINE void tile_of_shape(const Tile *shared, Type type, int rows, int vectors) {
    const Tile own = *shared, *tile = &own; // Or each store might have changed it.
    fetch_totals(tile, rows, vectors);
    if (type == INT16) integer_tile(tile, rows, vectors);
    else if (type == FLOAT) float_tile(tile, FLOAT, rows, vectors);
    else if (type == BFLOAT16) float_tile(tile, BFLOAT16, rows, vectors);
    else float_tile(tile, FLOAT16, rows, vectors);
}

// Adds one block's sums to the totals. Each shape is compiled apart, so that its loops unroll.
static void run_tile(const Tile *tile, Type type, int64_t rows, bool wide) {
#define ROWS(count)                                                                                \
    case count:                                                                                    \
        if (count <= FEW_ROWS && wide) tile_of_shape(tile, type, count, 2 * TILE_VECTORS);         \
        else if (count <= TILE_ROWS) tile_of_shape(tile, type, count, TILE_VECTORS);               \
        break
    switch (rows) {
        ROWS(1);
        ROWS(2);
        ROWS(3);
        ROWS(4);
        ROWS(5);
        ROWS(6);
        ROWS(7);
        ROWS(8);
        ROWS(9);
        ROWS(10);
        ROWS(11);
        ROWS(12);
    }
}
