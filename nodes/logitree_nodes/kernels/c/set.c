// All the kernels as one unit, which is compiled once for each instruction set, named by SET.
#include <stdlib.h>

#include "attention.c"
#include "convolution.c"
#include "experts.c"
#include "head.c"
#include "norm.c"
#include "product.c"
#include "recurrence.c"
#include "rotation.c"

// The head's own sum, for logits that have left it. `marks` and `spread` may be NULL.
static double exp_sum(const float *logits, int64_t count, double temperature, const float *marks,
                      Spread *spread) {
    int64_t chunks = pieces(count, CHUNK);
    Partial *partials = malloc((size_t)chunks * (sizeof(Partial) + sizeof(Spread)));
    if (!partials) return NOT_A_NUMBER;
    Spread *spreads = (Spread *)(partials + chunks);
    for (int64_t i = 0; i < chunks; i++)
        partials[i] = reduce_chunk(logits + i * CHUNK, least(CHUNK, count - i * CHUNK), temperature,
                                   marks ? marks + i * CHUNK : NULL, spread ? spreads + i : NULL);
    Partial row = join(partials, chunks, temperature);
    if (spread) *spread = join_spreads(partials, spreads, chunks, row, temperature);
    free(partials);
    return row.sum;
}

// Multiply-adds in registers alone, to time the processor's limit. Tells how many it has done.
static double multiply_add(int64_t times) {
    enum { SUMS = TILE_ROWS * TILE_VECTORS };
    volatile Floats unknown = 0.5f;
    Floats sums[SUMS], factor = unknown;
    UNROLLED (int i = 0; i < SUMS; i++) sums[i] = unknown;
    for (int64_t time = 0; time < times; time++)
        UNROLLED (int i = 0; i < SUMS; i++) sums[i] = fused(factor, factor, sums[i]);
    UNROLLED (int i = 0; i < SUMS; i++) unknown = sums[i];
    return (double)times * SUMS * LANES;
}

#define QUOTED(name) #name
#define NAME(name) QUOTED(name)

const InstructionSet SET = {
    NAME(SET),
    {&ATTENTION, &CONVOLUTION, &EXPERTS, &HEAD, &NORM, &PRODUCT, &RECURRENCE, &ROTATION},
    exp_sum,
    multiply_add};
