// Tokens that follow each other in a sequence, and the states that they go on from and leave.
//
// `backends/onnx/segments.py` describes them.
#pragma once

#include "vector.h"

typedef struct {
    int64_t start, stop, source, target, after;
} Segment;

typedef struct {
    const Segment *first, *end;
    float *states; // [states][size]
    int64_t size;
} Segments;

// The second output is the pool of states, which a caller binds to the input's own memory.
static Segments read_segments(Call *call, int64_t tokens, int64_t size) {
    Tensor list = input(call, "segments", SHAPE(ANY, 5));
    Tensor pool = input(call, "states", SHAPE(ANY, size));
    Segments all = {list.data, list.data, output(call, 1, SHAPE(pool.shape[0], size)), size};
    if (all.states != pool.data)
        memcpy(all.states, pool.data, (size_t)(pool.shape[0] * size) * sizeof(float));
    int64_t done = 0;
    for (; all.end < all.first + list.shape[0]; done = all.end++->stop) {
        Segment s = *all.end;
        require(call, s.start == done && s.start < s.stop, "has segments out of order");
        require(call,
                all_below(&s.source, 1, pool.shape[0]) && all_below(&s.target, 1, pool.shape[0]) &&
                    (!s.target || s.target != s.source),
                "has a state out of range");
    }
    require(call, done == tokens, "has tokens in no segment");
    return all;
}
