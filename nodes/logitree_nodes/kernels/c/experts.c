// Experts: each row through the gated MLPs that its router's logits choose, and their weighted sum.
//
// A pair is a token and one of its choices. Pairs are sorted by expert, so that each expert is two
// ordinary products, whose bits depend on no other row.
#include "reduce.h"
#include "shares.h"

enum { ROUTED_ROWS = 16 }; // By one task.

typedef struct {
    int64_t tokens, count, top, depth;
    bool normalised;
    const float *logits, *factors;
    float *odds;              // [workers][count]
    float *shares;            // By pair.
    int64_t *chosen, *places; // By pair: its expert, and where it is once they are sorted.
    int64_t *starts;          // [count + 1], of each expert's pairs.
    const float *results;     // [places][depth]
    float *mixed;
} Experts;

static void route_row(const Experts *e, int64_t token, float *odds) {
    const float *logits = e->logits + token * e->count;
    int64_t *chosen = e->chosen + token * e->top;
    Rank last = UINT64_MAX;
    for (int64_t choice = 0; choice < e->top; choice++) {
        Rank best = 0;
        for (int64_t i = 0; i < e->count; i++) {
            Rank rank = rank_of(logits[i], i);
            if (best < rank && rank < last) best = rank;
        }
        chosen[choice] = id_of(last = best);
    }
    for (int64_t i = 0, left = e->count; left > 0; i += LANES, left -= LANES)
        store_some(odds + i, exponential(load_some(logits + i, left) - logits[chosen[0]]), left);
    double total = sum_of(odds, e->count), of_chosen = total - total; // Which keeps a NaN.
    for (int64_t choice = 0; choice < e->top; choice++) of_chosen += odds[chosen[choice]];
    for (int64_t choice = 0; choice < e->top; choice++) {
        float share = (float)(odds[chosen[choice]] / (e->normalised ? of_chosen : total));
        e->shares[token * e->top + choice] = share * (e->factors ? e->factors[chosen[choice]] : 1);
    }
}

static void route(void *job, int64_t task, int64_t worker) {
    const Experts *e = job;
    for (int64_t row = task * ROUTED_ROWS; row < least((task + 1) * ROUTED_ROWS, e->tokens); row++)
        route_row(e, row, e->odds + worker * e->count);
}

// Tells the token at each place.
static const int64_t *sort_pairs(Call *call, Experts *e) {
    int64_t pairs = e->tokens * e->top, *tokens = scratch(call, pairs, sizeof(int64_t));
    e->places = scratch(call, pairs, sizeof(int64_t));
    e->starts = scratch(call, e->count + 1, sizeof(int64_t));
    memset(e->starts, 0, (size_t)(e->count + 1) * sizeof(int64_t));
    for (int64_t pair = 0; pair < pairs; pair++) e->starts[e->chosen[pair]]++;
    for (int64_t i = 0; i < e->count; i++) e->starts[i + 1] += e->starts[i];
    for (int64_t pair = pairs - 1; pair >= 0; pair--)
        tokens[e->places[pair] = --e->starts[e->chosen[pair]]] = pair / e->top;
    return tokens;
}

typedef struct {
    Product product;
    Result result;
} Expert;

static void pack_expert(void *job, int64_t task, int64_t worker) {
    Factors *f = &((Expert *)job)[task].product.factors;
    for (int64_t part = 0; part < pieces(f->rows, PACKED_ROWS); part++) pack(f, part, worker);
}

// `all` is the product of every expert at once: their weights, and the rows of all the pairs.
static float *multiply_each(Call *call, const Experts *e, Product all, int64_t width) {
    make_room(call, &all.factors, e->tokens * e->top);
    float *rows = scratch(call, all.factors.rows, (size_t)width * sizeof(float));
    Expert *experts = scratch(call, e->count, sizeof(Expert));
    int64_t panels = all.factors.panels /= e->count, patches = 0;
    for (int64_t i = 0; i < e->count; i++) {
        int64_t start = e->starts[i];
        experts[i] = (Expert){all, {0, panels, width, rows + start * width}};
        Factors *f = &experts[i].product.factors;
        set_rows(f, e->starts[i + 1] - start);
        f->weights += i * panels * f->words * PANEL * word_bytes(f->type);
        if (f->scales) f->scales += i * panels * PANEL;
        if (f->order) f->order += start;
        else f->source += start * f->depth;
        f->packed += start * pieces(f->words, BLOCK) * BLOCK;
        f->row_scales += start * (f->words / SCALED_WORDS);
        patches += patches_of(f);
    }
    in_parallel(call, e->count, pack_expert, experts);
    Shares shares = new_shares(call, patches);
    for (Expert *x = experts; x < experts + e->count; x++)
        share_out(call, &shares, &x->product, &x->result, 1);
    in_parallel(call, shares.count, run_share, shares.shares);
    return rows;
}

static void mix_results(void *job, int64_t task, int64_t) {
    const Experts e = *(Experts *)job;
    for (int64_t row = task * ROUTED_ROWS; row < least((task + 1) * ROUTED_ROWS, e.tokens); row++)
        for (int64_t i = 0; i < e.depth; i += LANES) {
            Floats sum = 0;
            for (int64_t pair = row * e.top; pair < (row + 1) * e.top; pair++) {
                Floats result = load_some(e.results + e.places[pair] * e.depth + i, e.depth - i);
                sum = fused(result, e.shares[pair], sum);
            }
            store_some(e.mixed + row * e.depth + i, sum, e.depth - i);
        }
}

static void experts(Call *call) {
    Tensor rows = input(call, "rows", SHAPE(ANY, ANY));
    Experts e = {rows.shape[0], integer(call, "count"), integer(call, "top"), rows.shape[1],
                 integer(call, "normalised")};
    int64_t inner = integer(call, "inner"), tasks = pieces(e.tokens, ROUTED_ROWS);
    require(call, 0 < e.top && e.top <= e.count && e.count <= INT16_MAX, "has a top out of range");
    require(call, 0 < inner && inner <= INT32_MAX, "has a width out of range");
    e.logits = input(call, "logits", SHAPE(e.tokens, e.count)).data;
    e.factors = input(call, "factors", SHAPE(e.count)).data;
    Product up = {
        read_weights(call, "up", "up_scales", e.depth, e.count * pieces(inner, PANEL / 2)),
        (Activation)one_of(call, "activation", ACTIVATIONS), .gated = true};
    Product down = {
        read_weights(call, "down", "down_scales", inner, e.count * pieces(e.depth, PANEL))};
    e.mixed = output(call, 0, SHAPE(e.tokens, e.depth));
    e.odds = scratch(call, workers(call) * e.count, sizeof(float));
    e.shares = scratch(call, e.tokens * e.top, sizeof(float));
    e.chosen = scratch(call, e.tokens * e.top, sizeof(int64_t));
    in_parallel(call, tasks, route, &e);
    up.factors.source = rows.data;
    up.factors.order = sort_pairs(call, &e);
    down.factors.source = multiply_each(call, &e, up, inner);
    e.results = multiply_each(call, &e, down, e.depth);
    in_parallel(call, tasks, mix_results, &e);
}

static const Operator EXPERTS = {
    "Experts",
    experts,
    .inputs = {{"rows", FLOAT},
               {"logits", FLOAT},
               {"up", ANY_TYPE},
               {"up_scales", FLOAT, .optional = true},
               {"down", ANY_TYPE},
               {"down_scales", FLOAT, .optional = true},
               {"factors", FLOAT, .optional = true}},
    .outputs = {{"mixed", FLOAT}},
};
