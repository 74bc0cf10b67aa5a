// Rotary positions: turns the first pairs of a head's dimensions, by angles from two tables.
#pragma once

#include "vector.h"

typedef struct {
    const float *cosines, *sines; // [positions][pairs]
    int64_t positions, pairs, head_size;
    bool interleaved; // A pair is two neighbours, and not one from each half.
} Waves;

static Waves read_waves(Call *call, int64_t head_size) {
    Tensor cosines = input(call, "cosines", SHAPE(ANY, ANY));
    Tensor sines = input(call, "sines", SHAPE(cosines.shape[0], cosines.shape[1]));
    require(call, cosines.given && sines.given, "needs cosines and sines");
    require(call, cosines.shape[1] <= head_size / 2, "turns more than a head");
    bool interleaved = integer(call, "interleaved");
    return (Waves){cosines.data,     sines.data, cosines.shape[0],
                   cosines.shape[1], head_size,  interleaved};
}

INLINE void turn(const Waves *waves, int64_t position, const float *head, float *restrict turned) {
    int64_t pairs = waves->pairs;
    const float *cosines = waves->cosines + position * pairs;
    const float *sines = waves->sines + position * pairs;
    if (waves->interleaved)
        for (int64_t i = 0; i < pairs; i++) {
            turned[2 * i] = head[2 * i] * cosines[i] - head[2 * i + 1] * sines[i];
            turned[2 * i + 1] = head[2 * i + 1] * cosines[i] + head[2 * i] * sines[i];
        }
    else
        for (int64_t i = 0; i < pairs; i += LANES) {
            int64_t left = pairs - i;
            Floats x = load_some(head + i, left), y = load_some(head + pairs + i, left);
            Floats cosine = load_some(cosines + i, left), sine = load_some(sines + i, left);
            store_some(turned + i, x * cosine - y * sine, left);
            store_some(turned + pairs + i, y * cosine + x * sine, left);
        }
    for (int64_t i = 2 * pairs; i < waves->head_size; i++) turned[i] = head[i];
}
