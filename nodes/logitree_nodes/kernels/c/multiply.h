// Rows times weights, one patch of totals at a time, for the product and the head to finish.
//
// A total is the sum of its blocks in order, and a block is the sum of its products in order. So
// its bits depend on no tile, patch, thread or other row.
#pragma once

#include "functions.h"
#include "tile.h"

enum { MOST_ROWS = 192, PACKED_ROWS = 24 }; // Of a patch, and of a task that packs.

enum { CACHED_ROWS = 48 }; // So few that they need no fetching.

typedef struct {
    _Alignas(64) float totals[MOST_ROWS][TOTALS_STRIDE];
    float widened[BLOCK * PANEL];
} Workspace;

typedef struct {
    int64_t rows, depth, words, panels;
    int64_t patch_rows;
    Type type;
    const float *source;        // [rows][depth]
    const int64_t *order;       // If not NULL, where each row is in the source.
    float *packed;              // [words / BLOCK][rows][BLOCK]
    float *row_scales;          // [words / SCALED_WORDS][rows]
    const char *weights;        // [panels][words][PANEL]
    const float *scales, *bias; // [panels * PANEL], or NULL
    Workspace *workspaces;      // [workers]
} Factors;

typedef struct {
    int64_t row, rows, panel, panels;
} Patch;

// Scales 64 values so that none passes 32,767 and their length does not pass 46,300. The weights
// are scaled likewise, so by Cauchy-Schwarz no sum of products leaves an int32.
INLINE float quantise(const float *values, int64_t count, float *words) {
    typedef VECTOR(uint32_t, ROW_LANES) RowWords;
    typedef VECTOR(uint16_t, ROW_LANES) RowHalves;
    RowFloats x[4], squares = 0, largest = 0;
    UNROLLED (int i = 0; i < 4; i++) {
        x[i] = count > i * ROW_LANES ? next_lanes(values + i * ROW_LANES, count - i * ROW_LANES, 0)
                                     : 0;
        squares += x[i] * x[i];
        largest = LARGER(largest, x[i] * x[i]);
    }
    float by_value = FOLD(LARGER, largest) * (1 / 32767.f / 32767.f);
    float by_length = FOLD(PLUS, squares) * (1 / 46300.f / 46300.f);
    float scale = __builtin_sqrtf(LARGER(LARGER(by_value, 0x1p-120f), by_length)); // Keeps a NaN.
    float inverse = 1 / scale;
    UNROLLED (int i = 0; i < 4; i++)
        ((RowHalves *)words)[i] = CONVERT(BITS(RowWords, x[i] * inverse + ROUNDER), RowHalves);
    return scale < INFINITE ? scale : NOT_A_NUMBER;
}

static void pack(void *job, int64_t task, int64_t) {
    const Factors f = *(Factors *)job;
    for (int64_t row = task * PACKED_ROWS; row < least((task + 1) * PACKED_ROWS, f.rows); row++) {
        const float *values = f.source + (f.order ? f.order[row] : row) * f.depth;
        for (int64_t word = 0; word < f.words; word += f.type == INT16 ? SCALED_WORDS : LANES) {
            float *to = f.packed + (word / BLOCK * f.rows + row) * BLOCK + word % BLOCK;
            if (f.type == INT16)
                f.row_scales[word / SCALED_WORDS * f.rows + row] =
                    quantise(values + 2 * word, f.depth - 2 * word, to);
            else store(to, load_some(values + word, f.depth - word));
        }
    }
}

static Factors read_weights(Call *call, const char *weights, const char *scales, int64_t depth,
                            int64_t panels) {
    Type type = input(call, weights, SHAPE(ANY, ANY, ANY)).type;
    require(call, type == FLOAT || type == BFLOAT16 || type == FLOAT16 || type == INT16,
            "has weights of an unknown type");
    require(call, depth > 0, "has rows of no width");
    Factors f = {.depth = depth, .panels = panels, .type = type};
    f.words = type == INT16 ? pieces(depth, 2 * SCALED_WORDS) * SCALED_WORDS : depth;
    f.weights = input(call, weights, SHAPE(panels, f.words, PANEL << (type == INT16))).data;
    f.scales = input(call, scales, SHAPE(panels * PANEL)).data;
    require(call, (type == INT16) == (f.scales != NULL), "takes scales with int16 weights alone");
    return f;
}

static void set_rows(Factors *f, int64_t rows) {
    int64_t even_share = pieces(most(rows, 1), most(pieces(rows, MOST_ROWS), 1));
    f->rows = rows;
    f->patch_rows = pieces(even_share, TILE_ROWS) * TILE_ROWS;
}

static void make_room(Call *call, Factors *f, int64_t rows) {
    set_rows(f, rows);
    f->workspaces = scratch(call, workers(call), sizeof(Workspace));
    f->packed = scratch(call, pieces(f->words, BLOCK) * rows, BLOCK * sizeof(float));
    f->row_scales = scratch(call, f->words / SCALED_WORDS * rows, sizeof(float));
}

// Checks the inputs that the product and the head have in common, and packs the rows.
static Factors read_factors(Call *call, int64_t panels) {
    Tensor rows = input(call, "rows", SHAPE(ANY, ANY));
    Factors f = read_weights(call, "weights", "scales", rows.shape[1], panels);
    f.bias = input(call, "bias", SHAPE(panels * PANEL)).data;
    f.source = rows.data;
    make_room(call, &f, rows.shape[0]);
    in_parallel(call, pieces(f.rows, PACKED_ROWS), pack, &f);
    return f;
}

// The tile at the top of a patch, at one of its columns.
INLINE Tile tile_at(const Factors *f, Patch patch, int64_t column, int64_t word, Workspace *space) {
    int64_t size = word_bytes(f->type), panel = patch.panel + column / PANEL;
    return (Tile){
        .rows = f->packed + (word / BLOCK * f->rows + patch.row) * BLOCK,
        .scales = f->row_scales + word / SCALED_WORDS * f->rows + patch.row,
        .weights = f->weights + ((panel * f->words + word) * PANEL + column % PANEL) * size,
        .totals = &space->totals[0][column],
        .widened = space->widened,
        .words = least(BLOCK, f->words - word),
        .scales_stride = f->rows,
        .panel_bytes = f->words * PANEL * size,
    };
}

// One tile high, and so bound by memory: each weight is read once, in the order that they lie.
static void multiply_few(const Factors *f, Patch patch, Workspace *space) {
    int64_t narrow = TILE_VECTORS * LANES, columns = patch.panels * PANEL;
    for (int64_t column = 0; column < columns;) {
        bool wide = patch.rows <= FEW_ROWS && column + 2 * narrow <= columns;
        for (int64_t word = 0; word < f->words; word += BLOCK) {
            Tile tile = tile_at(f, patch, column, word, space);
            tile.ahead_step = PANEL * word_bytes(f->type);
            tile.ahead = tile.weights + 32 * tile.ahead_step;
            run_tile(&tile, f->type, patch.rows, wide);
        }
        column += narrow << wide;
    }
}

// One block of one panel stays in the first cache while all the rows pass it, and `next` arrives.
// Many rows must be fetched too, and leave `next` so much time that it can come between tiles.
static void multiply_block(Type type, Tile block, int64_t rows, const char *next) {
    int64_t tiles = pieces(rows, TILE_ROWS) * PANEL / (TILE_VECTORS * LANES);
    int64_t share = pieces(BLOCK * PANEL * word_bytes(type), tiles);
    for (int64_t row = 0; row < rows; row += TILE_ROWS) {
        for (int64_t column = 0; column < PANEL; column += TILE_VECTORS * LANES, next += share) {
            Tile tile = block;
            tile.rows += row * BLOCK;
            tile.scales += row;
            tile.weights += column * word_bytes(type);
            tile.totals += row * TOTALS_STRIDE + column;
            tile.widened += column;
            if (rows <= CACHED_ROWS) tile.ahead = next, tile.ahead_step = pieces(share, BLOCK);
            else {
                for (int64_t at = 0; at < share; at += 64) __builtin_prefetch(next + at, 0, 2);
                tile.ahead = (const char *)(tile.rows + TILE_ROWS * BLOCK);
                tile.ahead_step = TILE_ROWS * sizeof(float);
            }
            run_tile(&tile, type, least(TILE_ROWS, rows - row), false);
        }
        if (word_bytes(type) == 2) type = FLOAT, block.weights = (const char *)block.widened;
    }
}

static void multiply_many(const Factors *f, Patch patch, Workspace *space) {
    for (int64_t word = 0; word < f->words; word += BLOCK)
        for (int64_t i = 0; i < patch.panels; i++) {
            Tile block = tile_at(f, patch, i * PANEL, word, space);
            const char *next = block.weights + block.panel_bytes;
            if (i + 1 == patch.panels)
                next += BLOCK * PANEL * word_bytes(f->type) - patch.panels * block.panel_bytes;
            multiply_block(f->type, block, patch.rows, next);
        }
}

// Leaves the patch's sums in the workspace's totals.
static void multiply(const Factors *f, Patch patch, Workspace *space) {
    for (int64_t row = 0; row < patch.rows; row++)
        memset(space->totals[row], 0, (size_t)patch.panels * PANEL * sizeof(float));
    if (patch.rows <= TILE_ROWS) multiply_few(f, patch, space);
    else multiply_many(f, patch, space);
}

// The products of some columns, from their totals.
INLINE Floats with_bias(const Factors *f, const float *totals, int64_t column) {
    Floats x = load(totals);
    if (f->scales) x *= load(f->scales + column);
    return f->bias ? x + load(f->bias + column) : x;
}
