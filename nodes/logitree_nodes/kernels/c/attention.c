// Attention: each token's queries over its sequence's keys and values, which lie in the pool.
//
// `backends/onnx/tiles.py` describes the inputs that say which tokens read which slots.
#include "attend.h"
#include "turn.h"

typedef struct {
    int64_t tiles, first_query, end_query, first_key, end_key;
} Group;

// Up to BUNDLE of a tile's lanes, for one head of keys. Lanes count queries, then their heads.
typedef struct {
    int64_t first_query, first_lane, lanes;
    const int64_t *slots, *shifts; // By position. Only keys that have moved have shifts.
} Errand;

typedef struct {
    const float *queries, *keys, *values;
    const int64_t *positions, *query_tokens, *token_rows;
    float *mixed;
    int64_t heads, kv_heads, head_size, window;
    float scale, cap;
    Waves waves;
    Errand *errands;
    int64_t errand_count;
    Lanes *lanes;  // [workers][2][head_size]
    float *turned; // [workers][2][KEYS][head_size]
} Attention;

typedef struct {
    int64_t first, last;         // The positions that any lane sees.
    int64_t all_from, all_until; // Those that all of them see.
    const float *queries[BUNDLE];
    float *results[BUNDLE]; // NULL for padding.
} Sight;

static Sight look(const Attention *a, const Errand *errand, int64_t kv_head, Bundle *b) {
    Sight sight = {.first = INT64_MAX, .all_until = INT64_MAX};
    int64_t sharing = a->heads / a->kv_heads;
    int64_t query = errand->first_query + errand->first_lane / sharing;
    for (int64_t lane = 0, head = errand->first_lane % sharing; lane < errand->lanes; lane++) {
        int64_t token = a->query_tokens[query];
        int64_t place = (token * a->heads + kv_head * sharing + head) * a->head_size;
        fetch(sight.queries[lane] = a->queries + place, a->head_size);
        fetch(a->mixed + place, a->head_size);
        sight.results[lane] = a->token_rows[token] == query ? a->mixed + place : NULL;
        int64_t last = a->positions[token], first = a->window ? most(last - a->window + 1, 0) : 0;
        ((int32_t *)b->first)[lane] = (int32_t)first;
        ((int32_t *)b->last)[lane] = (int32_t)last;
        sight.first = least(sight.first, first);
        sight.last = most(sight.last, last);
        sight.all_from = most(sight.all_from, first);
        sight.all_until = least(sight.all_until, last);
        if (++head == sharing) head = 0, query++;
    }
    return sight;
}

// The keys from `position` to the end of its block, or of what is seen.
static void find_keys(const Attention *a, const Errand *errand, int64_t kv_head, const Sight *sight,
                      int64_t position, float *turned, KeyBlock *block) {
    int64_t end = least(position / KEYS * KEYS + KEYS, sight->last + 1), count = end - position;
    block->position = position;
    block->count = count;
    block->partly_hidden = position < sight->all_from || end - 1 > sight->all_until;
    for (int64_t i = 0; i < count; i++) {
        int64_t place = (errand->slots[position + i] * a->kv_heads + kv_head) * a->head_size;
        block->keys[i] = a->keys + place;
        block->values[i] = a->values + place;
        if (errand->shifts && errand->shifts[position + i]) {
            turn(&a->waves, errand->shifts[position + i], block->keys[i],
                 turned + i * a->head_size);
            block->keys[i] = turned + i * a->head_size;
        }
    }
    for (int64_t i = count; i % SCORE_ROWS; i++) block->keys[i] = block->keys[count - 1];
}

static void run_errand(void *job, int64_t task, int64_t worker) {
    const Attention *a = job;
    // Head by head, so that a shared prefix stays in the cache. A sequence's longest errand is
    // first.
    const Errand *errand = &a->errands[a->errand_count - 1 - task % a->errand_count];
    int64_t kv_head = task / a->errand_count, size = a->head_size;
    _Alignas(64) Bundle b;
    b.head_size = size;
    b.cap = a->cap;
    b.queries = a->lanes + worker * 2 * size;
    b.mixed = b.queries + size;
    for (int v = 0; v < SCORE_VECTORS; v++) b.first[v] = b.last[v] = 0;
    Sight sight = look(a, errand, kv_head, &b);
    start_bundle(&b, sight.queries, errand->lanes, a->scale);

    KeyBlock blocks[2];
    float *turned = a->turned + worker * 2 * KEYS * size;
    find_keys(a, errand, kv_head, &sight, sight.first, turned, &blocks[0]);
    for (int now = 0; blocks[now].count; now = !now) {
        int64_t end = blocks[now].position + blocks[now].count;
        find_keys(a, errand, kv_head, &sight, end, turned + !now * KEYS * size, &blocks[!now]);
        attend(&b, &blocks[now], &blocks[!now], errand->lanes);
    }
    end_bundle(&b, sight.results, errand->lanes);
}

// Checks some groups, which must take the queries in order from `query`, and tells where they end.
static int64_t add_errands(Call *call, Attention *a, Tensor bounds, int64_t query, int64_t queries,
                           Tensor slots, Tensor shifts) {
    int64_t known_keys = shifts.given ? least(slots.shape[0], shifts.shape[0]) : slots.shape[0];
    for (int64_t i = 0; i < bounds.shape[0]; i++) {
        Group g = ((const Group *)bounds.data)[i];
        require(call,
                g.tiles > 0 && g.first_query == query && query < g.end_query &&
                    g.end_query <= queries && (g.end_query - query) % g.tiles == 0 &&
                    0 <= g.first_key && g.first_key < g.end_key && g.end_key <= known_keys &&
                    (g.end_key - g.first_key) % g.tiles == 0,
                "has bounds out of range");
        int64_t length = (g.end_query - query) / g.tiles,
                keys = (g.end_key - g.first_key) / g.tiles;
        int64_t lanes = length * (a->heads / a->kv_heads);
        for (int64_t key = g.first_key; key < g.end_key; key += keys, query += length) {
            for (int64_t at = query; at < query + length; at++)
                require(call,
                        all_below(&a->positions[a->query_tokens[at]], 1, least(keys, INT32_MAX)),
                        "has a position past its keys");
            for (int64_t lane = 0; lane < lanes; lane += BUNDLE)
                a->errands[a->errand_count++] = (Errand){
                    query, lane, least(BUNDLE, lanes - lane), (const int64_t *)slots.data + key,
                    shifts.given ? (const int64_t *)shifts.data + key : NULL};
        }
    }
    return query;
}

static void plan_errands(Call *call, Attention *a, int64_t tokens, int64_t capacity) {
    Tensor query_tokens = input(call, "query_tokens", SHAPE(ANY));
    Tensor slots = input(call, "key_slots", SHAPE(ANY));
    int64_t queries = query_tokens.shape[0], done = 0;
    a->query_tokens = query_tokens.data;
    a->positions = input(call, "positions", SHAPE(tokens)).data;
    a->token_rows = input(call, "token_rows", SHAPE(tokens)).data;
    require(call, all_below(slots.data, slots.shape[0], capacity), "has a slot out of range");
    require(call, all_below(a->query_tokens, queries, tokens), "has a token out of range");
    require(call, all_below(a->token_rows, tokens, queries), "has a row out of range");
    for (int64_t token = 0; token < tokens; token++)
        require(call, a->query_tokens[a->token_rows[token]] == token, "has a token in no row");

    a->errands = scratch(call, queries * pieces(a->heads / a->kv_heads, BUNDLE), sizeof(Errand));
    Tensor moved = input(call, "moved_bounds", SHAPE(ANY, 5));
    if (moved.given) {
        Tensor shifts = {}; // A layer that turns no keys has no use for them.
        if (input(call, "cosines", SHAPE(ANY, ANY)).given) {
            shifts = input(call, "key_shifts", SHAPE(ANY));
            a->waves = read_waves(call, a->head_size);
            require(call,
                    shifts.given && all_below(shifts.data, shifts.shape[0], a->waves.positions),
                    "has a shift out of range");
        }
        done = add_errands(call, a, moved, done, queries, slots, shifts);
    }
    Tensor bounds = input(call, "group_bounds", SHAPE(ANY, 5));
    done = add_errands(call, a, bounds, done, queries, slots, (Tensor){});
    require(call, done == queries, "has queries in no group");
}

static void attention(Call *call) {
    Tensor queries = input(call, "queries", SHAPE(ANY, ANY));
    int64_t tokens = queries.shape[0], width = queries.shape[1];
    Attention a = {
        .queries = queries.data,
        .heads = integer(call, "heads"),
        .kv_heads = integer(call, "kv_heads"),
        .window = integer(call, "window"),
        .scale = real(call, "scale"),
        .cap = real_or_zero(call, "cap"),
    };
    require(call,
            width > 0 && a.heads > 0 && a.kv_heads > 0 && width % a.heads == 0 &&
                a.heads % a.kv_heads == 0,
            "has heads that do not divide a row");
    require(call, a.window >= 0, "has a negative window");
    a.head_size = width / a.heads;
    Tensor keys = input(call, "keys", SHAPE(ANY, a.kv_heads * a.head_size));
    a.keys = keys.data;
    a.values = input(call, "values", SHAPE(keys.shape[0], keys.shape[1])).data;
    plan_errands(call, &a, tokens, keys.shape[0]);
    a.mixed = output(call, 0, SHAPE(tokens, width));
    a.lanes = scratch(call, workers(call) * 2 * a.head_size, sizeof(Lanes));
    a.turned = scratch(call, workers(call) * 2 * KEYS * a.head_size, sizeof(float));
    in_parallel(call, a.errand_count * a.kv_heads, run_errand, &a);
}

static const Operator ATTENTION = {
    "Attention",
    attention,
    .inputs = {{"queries", FLOAT},
               {"keys", FLOAT},
               {"values", FLOAT},
               {"positions", INT64},
               {"query_tokens", INT64},
               {"token_rows", INT64},
               {"key_slots", INT64},
               {"group_bounds", INT64},
               {"moved_bounds", INT64, .optional = true},
               {"key_shifts", INT64, .optional = true},
               {"cosines", FLOAT, .optional = true},
               {"sines", FLOAT, .optional = true}},
    .outputs = {{"mixed", FLOAT}},
};
