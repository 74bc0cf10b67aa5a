// Norm: LayerNorm if it has a bias, and RMSNorm if not. A row that is wider than the scale is
// several heads, and each is normed alone.
#include "sums.h"

enum { NORMED_VALUES = 1 << 14 }; // By one task.

typedef struct {
    const float *rows, *scale, *bias;
    float *normed;
    int64_t count, width, per_task;
    double epsilon;
} Norm;

static void norm_rows(void *job, int64_t task, int64_t) {
    const Norm n = *(Norm *)job;
    for (int64_t row = task * n.per_task; row < least((task + 1) * n.per_task, n.count); row++) {
        const float *x = n.rows + row * n.width;
        float *restrict y = n.normed + row * n.width;
        // Doubles have digits to spare for the difference that makes the variance.
        double mean = n.bias ? sum_of(x, n.width) / (double)n.width : 0;
        double variance = dot(x, x, n.width) / (double)n.width - mean * mean;
        double factor = 1 / __builtin_sqrt(LARGER(0, variance) + n.epsilon);
        if (n.bias)
            for (int64_t i = 0; i < n.width; i++)
                y[i] = (float)((x[i] - mean) * factor * n.scale[i] + n.bias[i]);
        else
            for (int64_t i = 0; i < n.width; i++) y[i] = x[i] * (float)factor * n.scale[i];
    }
}

static void norm(Call *call) {
    Tensor rows = input(call, "rows", SHAPE(ANY, ANY)), scale = input(call, "scale", SHAPE(ANY));
    int64_t width = scale.shape[0];
    require(call, width > 0 && rows.shape[1] % width == 0, "has a scale that fits no row");
    Norm n = {
        .rows = rows.data,
        .scale = scale.data,
        .bias = input(call, "bias", SHAPE(width)).data,
        .normed = output(call, 0, SHAPE(rows.shape[0], rows.shape[1])),
        .count = rows.shape[0] * (rows.shape[1] / width),
        .width = width,
        .per_task = pieces(NORMED_VALUES, width),
        .epsilon = real(call, "epsilon"),
    };
    in_parallel(call, pieces(n.count, n.per_task), norm_rows, &n);
}

static const Operator NORM = {
    "Norm",
    norm,
    .inputs = {{"rows", FLOAT}, {"scale", FLOAT}, {"bias", FLOAT, .optional = true}},
    .outputs = {{"normed", FLOAT}},
};
