// Recurrence: the gated delta rule. Each head's state is a matrix that maps keys to values.
//
// Its columns never meet, so a task takes a strip of them through all the tokens, in the first
// cache. A token takes the same steps wherever a segment starts, so its bits do not depend on that.
#include "functions.h"
#include "segments.h"

enum { STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES, GATED_TOKENS = 32 };

typedef Floats Strip[STRIP_VECTORS];

typedef struct {
    float query, key; // What they are to be multiplied by.
    float decay, rate;
} Gates;

typedef struct {
    int64_t key_heads, heads, key_size, value_size, tokens, width;
    const float *rows, *decays, *rates, *speed, *bias;
    Gates *gates;  // [tokens][heads]
    Strip *strips; // [workers][key_size]
    float *recalled;
    Segments segments;
} Recurrence;

INLINE const float *query_of(const Recurrence *r, int64_t token, int64_t head) {
    return r->rows + token * r->width + head / (r->heads / r->key_heads) * r->key_size;
}

static void find_gates(void *job, int64_t task, int64_t) {
    const Recurrence r = *(Recurrence *)job;
    int64_t end = least((task + 1) * GATED_TOKENS, r.tokens) * r.heads, size = r.key_size;
    for (int64_t at = task * GATED_TOKENS * r.heads; at < end; at++) {
        int64_t head = at % r.heads;
        const float *query = query_of(&r, at / r.heads, head), *key = query + r.key_heads * size;
        r.gates[at] = (Gates){
            (float)(1 / __builtin_sqrt((dot(query, query, size) + 1e-6) * (double)size)),
            (float)(1 / __builtin_sqrt(dot(key, key, size) + 1e-6)),
            exponential(-exponential(r.speed[head]) * softplus(r.decays[at] + r.bias[head]))[0],
            sigmoid(r.rates[at])[0],
        };
    }
}

INLINE void load_strip(Strip strip, const float *from, int64_t count) {
    UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
        strip[v] = count > v * LANES ? load_some(from + v * LANES, count - v * LANES) : 0;
}

INLINE void store_strip(float *to, const Strip strip, int64_t count) {
    UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
        if (count > v * LANES) store_some(to + v * LANES, strip[v], count - v * LANES);
}

// Takes a token's values, and leaves what its query recalls.
INLINE void learn(Strip *restrict state, int64_t size, const float *query, const float *key,
                  Gates gates, Strip values) {
    Strip known = {}, surprise, recalled = {};
    for (int64_t i = 0; i < size; i++)
        UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
            known[v] = fused(key[i], state[i][v], known[v]);
    UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
        surprise[v] = (values[v] - known[v] * (gates.key * gates.decay)) * (gates.rate * gates.key);
    for (int64_t i = 0; i < size; i++) {
        Floats own_key = key[i], own_query = query[i];
        UNROLLED (int v = 0; v < STRIP_VECTORS; v++) {
            Floats cell = state[i][v] = fused(own_key, surprise[v], state[i][v] * gates.decay);
            recalled[v] = fused(own_query, cell, recalled[v]);
        }
    }
    UNROLLED (int v = 0; v < STRIP_VECTORS; v++) values[v] = recalled[v] * gates.query;
}

static void run_strip(void *job, int64_t task, int64_t worker) {
    const Recurrence r = *(Recurrence *)job;
    int64_t head = task % r.heads, first = task / r.heads * STRIP, count = r.value_size - first;
    int64_t size = r.key_size, keys = r.key_heads * size, column = head * r.value_size + first;
    Strip *state = r.strips + worker * size, values;
    float *own = r.segments.states + head * size * r.value_size + first;
    for (const Segment *s = r.segments.first; s < r.segments.end; s++) {
        for (int64_t i = 0; i < size; i++)
            load_strip(state[i], own + s->source * r.segments.size + i * r.value_size, count);
        for (int64_t token = s->start; token < s->stop; token++) {
            const float *query = query_of(&r, token, head);
            load_strip(values, r.rows + token * r.width + 2 * keys + column, count);
            learn(state, size, query, query + keys, r.gates[token * r.heads + head], values);
            store_strip(r.recalled + token * r.heads * r.value_size + column, values, count);
        }
        for (int64_t i = 0; s->target && i < size; i++)
            store_strip(own + s->target * r.segments.size + i * r.value_size, state[i], count);
    }
}

static void recurrence(Call *call) {
    Recurrence r = {integer(call, "key_heads"), integer(call, "heads"), integer(call, "key_size"),
                    integer(call, "value_size")};
    int64_t sizes[] = {r.key_heads - 1, r.heads - 1, r.key_size - 1, r.value_size - 1};
    require(call, all_below(sizes, 4, INT16_MAX) && r.heads % r.key_heads == 0,
            "has heads out of range");
    r.width = 2 * r.key_heads * r.key_size + r.heads * r.value_size;
    Tensor rows = input(call, "rows", SHAPE(ANY, r.width));
    r.rows = rows.data, r.tokens = rows.shape[0];
    r.decays = input(call, "decays", SHAPE(r.tokens, r.heads)).data;
    r.rates = input(call, "rates", SHAPE(r.tokens, r.heads)).data;
    r.speed = input(call, "speed", SHAPE(r.heads)).data;
    r.bias = input(call, "bias", SHAPE(r.heads)).data;
    r.recalled = output(call, 0, SHAPE(r.tokens, r.heads * r.value_size));
    r.segments = read_segments(call, r.tokens, r.heads * r.key_size * r.value_size);
    r.gates = scratch(call, r.tokens * r.heads, sizeof(Gates));
    r.strips = scratch(call, workers(call) * r.key_size, sizeof(Strip));
    in_parallel(call, pieces(r.tokens, GATED_TOKENS), find_gates, &r);
    in_parallel(call, r.heads * pieces(r.value_size, STRIP), run_strip, &r);
}

static const Operator RECURRENCE = {
    "Recurrence",
    recurrence,
    .inputs = {{"rows", FLOAT},
               {"decays", FLOAT},
               {"rates", FLOAT},
               {"speed", FLOAT},
               {"bias", FLOAT},
               {"segments", INT64},
               {"states", FLOAT}},
    .outputs = {{"recalled", FLOAT}, {"updated", FLOAT}},
};
