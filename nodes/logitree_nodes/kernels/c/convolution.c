// Convolution: each column with its own last few rows, through SiLU. A state is those rows.
#include "functions.h"
#include "segments.h"

enum { CONVOLVED_COLUMNS = 512 }; // By one task.

typedef struct {
    const float *rows, *taps;
    float *results;
    int64_t width, span;
    Segments segments;
} Convolution;

INLINE const float *row_of(const Convolution *c, const Segment *s, int64_t token) {
    if (token >= s->start) return c->rows + token * c->width;
    return c->segments.states + ((s->source + 1) * (c->span - 1) + token - s->start) * c->width;
}

static void convolve(void *job, int64_t task, int64_t) {
    const Convolution c = *(Convolution *)job;
    int64_t first = task * CONVOLVED_COLUMNS, end = least(first + CONVOLVED_COLUMNS, c.width);
    for (const Segment *s = c.segments.first; s < c.segments.end; s++) {
        for (int64_t token = s->start; token < s->stop; token++)
            for (int64_t i = first; i < end; i += LANES) {
                Floats sum = 0;
                for (int64_t tap = 0; tap < c.span; tap++)
                    sum = fused(load_some(row_of(&c, s, token + 1 - c.span + tap) + i, end - i),
                                load_some(c.taps + tap * c.width + i, end - i), sum);
                store_some(c.results + token * c.width + i, activate(SILU, sum), end - i);
            }
        for (int64_t row = 0; s->target && row < c.span - 1; row++)
            memcpy(c.segments.states + s->target * c.segments.size + row * c.width + first,
                   row_of(&c, s, s->stop + 1 - c.span + row) + first,
                   (size_t)(end - first) * sizeof(float));
    }
}

static void convolution(Call *call) {
    Tensor rows = input(call, "rows", SHAPE(ANY, ANY));
    Tensor taps = input(call, "taps", SHAPE(ANY, rows.shape[1]));
    Convolution c = {rows.data, taps.data, output(call, 0, SHAPE(rows.shape[0], rows.shape[1])),
                     rows.shape[1], taps.shape[0]};
    require(call, c.span > 1, "needs two taps or more");
    c.segments = read_segments(call, rows.shape[0], (c.span - 1) * c.width);
    in_parallel(call, pieces(c.width, CONVOLVED_COLUMNS), convolve, &c);
}

static const Operator CONVOLUTION = {
    "Convolution",
    convolution,
    .inputs = {{"rows", FLOAT}, {"taps", FLOAT}, {"segments", INT64}, {"states", FLOAT}},
    .outputs = {{"results", FLOAT}, {"updated", FLOAT}},
};
