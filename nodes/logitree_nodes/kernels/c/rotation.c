// Rotation: turns each head of each row to that row's position.
#include "turn.h"

enum { TURNED_ROWS = 32 }; // By one task.

typedef struct {
    Waves waves;
    const float *rows;
    const int64_t *positions;
    float *turned;
    int64_t count, width;
} Rotation;

static void turn_rows(void *job, int64_t task, int64_t) {
    const Rotation r = *(Rotation *)job;
    for (int64_t row = task * TURNED_ROWS; row < least((task + 1) * TURNED_ROWS, r.count); row++)
        for (int64_t at = row * r.width; at < (row + 1) * r.width; at += r.waves.head_size)
            turn(&r.waves, r.positions[row], r.rows + at, r.turned + at);
}

static void rotation(Call *call) {
    Tensor rows = input(call, "rows", SHAPE(ANY, ANY));
    int64_t count = rows.shape[0], width = rows.shape[1], heads = integer(call, "heads");
    require(call, heads > 0 && width % heads == 0, "has heads that do not divide a row");
    Rotation r = {
        .waves = read_waves(call, width / heads),
        .rows = rows.data,
        .positions = input(call, "positions", SHAPE(count)).data,
        .turned = output(call, 0, SHAPE(count, width)),
        .count = count,
        .width = width,
    };
    require(call, all_below(r.positions, count, r.waves.positions), "has a position out of range");
    in_parallel(call, pieces(count, TURNED_ROWS), turn_rows, &r);
}

static const Operator ROTATION = {
    "Rotation",
    rotation,
    .inputs = {{"rows", FLOAT}, {"positions", INT64}, {"cosines", FLOAT}, {"sines", FLOAT}},
    .outputs = {{"turned", FLOAT}},
};
