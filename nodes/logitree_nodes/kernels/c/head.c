// Head: rows times the vocabulary's weights. Each chunk of logits is reduced while it is in the
// processor's cache, and only the rows that are wanted whole are ever stored.
//
// A reading is a row at a temperature, and a place is a reading and the id whose logit is wanted.
// A rank is counted chunk by chunk too, so that one logit is computed ahead of the others.
#include "multiply.h"
#include "reduce.h"

_Static_assert(CHUNK == MOST_PANELS * PANEL, "a patch is one chunk wide");

typedef struct {
    int64_t reading, id;
} Place;

typedef struct {
    Factors factors;
    int64_t vocabulary, chunks, wholes, readings, places, top, workers;
    int64_t rows; // Up to the last that is asked about.
    const int64_t *whole_rows, *reading_rows;
    const double *temperatures;
    const Place *place;
    float cap;         // Or 0.
    float *common;     // [rows]: what the weights' mean adds to each logit, or NULL.
    Partial *partials; // [readings][chunks]
    Rank *heaps;       // [workers][readings][top]
    float *logits, *row_max, *target_logits, *top_logits;
    double *row_exp_sum;
    int64_t *top_ids;
    int64_t ranks;
    const int64_t *ranked; // [ranks]: places.
    float *ranked_logits;  // [ranks]
    int64_t *better;       // [workers][ranks]
    const float *marks;    // [vocabulary], or NULL.
    Spread *spreads;       // [readings][chunks], or NULL.
    double *row_moment, *marked_sum;
    int64_t *target_ranks;
} Head;

static void make_logits(const Head *h, Patch patch, Workspace *space) {
    const Factors f = h->factors;
    multiply(&f, patch, space);
    if (!f.scales && !f.bias && !h->common && !h->cap) return;
    for (int64_t row = 0; row < patch.rows; row++) {
        float common = h->common ? h->common[patch.row + row] : 0;
        for (int64_t column = 0; column < patch.panels * PANEL; column += LANES) {
            float *totals = &space->totals[row][column];
            Floats x = with_bias(&f, totals, patch.panel * PANEL + column) + common;
            store(totals, h->cap ? capped(x, h->cap) : x);
        }
    }
}

// NULL if the row is not in the patch.
INLINE const float *logits_of(int64_t row, Patch patch, const Workspace *space) {
    return patch.row <= row && row < patch.row + patch.rows ? space->totals[row - patch.row] : NULL;
}

// It has the bits that it will have in its chunk, since no total depends on its patch.
static void find_ranked_logit(void *job, int64_t rank, int64_t worker) {
    const Head *h = job;
    Place place = h->place[h->ranked[rank]];
    Workspace *space = &h->factors.workspaces[worker];
    make_logits(h, (Patch){h->reading_rows[place.reading], 1, place.id / PANEL, 1}, space);
    h->ranked_logits[rank] = space->totals[0][place.id % PANEL];
}

static void run_chunk(void *job, int64_t task, int64_t worker) {
    const Head *h = job;
    const Factors *f = &h->factors;
    int64_t chunk = task % h->chunks, first = chunk * CHUNK, row = task / h->chunks * f->patch_rows;
    int64_t count = least(CHUNK, h->vocabulary - first);
    Patch patch = {row, least(f->patch_rows, h->rows - row), first / PANEL, pieces(count, PANEL)};
    Workspace *space = &f->workspaces[worker];
    make_logits(h, patch, space);

    const float *logits;
    for (int64_t i = 0; i < h->wholes; i++)
        if ((logits = logits_of(h->whole_rows[i], patch, space)))
            memcpy(h->logits + i * h->vocabulary + first, logits, (size_t)count * sizeof(float));
    for (int64_t i = 0; i < h->places; i++)
        if (h->place[i].id / CHUNK == chunk &&
            (logits = logits_of(h->reading_rows[h->place[i].reading], patch, space)))
            h->target_logits[i] = logits[h->place[i].id - first];
    for (int64_t i = 0; i < h->readings; i++)
        if ((logits = logits_of(h->reading_rows[i], patch, space))) {
            Spread *spread = h->spreads ? &h->spreads[i * h->chunks + chunk] : NULL;
            const float *marks = h->marks ? h->marks + first : NULL;
            Partial partial = reduce_chunk(logits, count, h->temperatures[i], marks, spread);
            h->partials[i * h->chunks + chunk] = partial;
            Rank *heap = h->heaps + (worker * h->readings + i) * h->top;
            keep_best(heap, h->top, logits, count, first, partial.maximum);
        }
    for (int64_t i = 0; i < h->ranks; i++) {
        Place place = h->place[h->ranked[i]];
        if ((logits = logits_of(h->reading_rows[place.reading], patch, space)) &&
            !(h->partials[place.reading * h->chunks + chunk].maximum < h->ranked_logits[i]))
            h->better[worker * h->ranks + i] +=
                count_better(logits, count, h->ranked_logits[i], place.id - first);
    }
}

static void finish_reading(void *job, int64_t reading, int64_t) {
    const Head *h = job;
    Partial row = join(h->partials + reading * h->chunks, h->chunks, h->temperatures[reading]);
    h->row_max[reading] = row.maximum;
    h->row_exp_sum[reading] = row.sum;
    if (h->spreads) {
        int64_t at = reading * h->chunks;
        Spread spread = join_spreads(h->partials + at, h->spreads + at, h->chunks, row,
                                     h->temperatures[reading]);
        h->row_moment[reading] = spread.moment;
        if (h->marks) h->marked_sum[reading] = spread.marked;
    }
    Rank *heap = h->heaps + reading * h->top;
    for (int64_t worker = 1; worker < h->workers; worker++)
        for (int64_t i = 0; i < h->top; i++)
            keep_if_better(heap, h->top, heap[worker * h->readings * h->top + i]);
    for (int64_t last = h->top - 1; last >= 0; last--) {
        h->top_ids[reading * h->top + last] = id_of(heap[0]);
        h->top_logits[reading * h->top + last] = logit_of(heap[0]);
        replace_worst(heap, last, heap[last]);
    }
}

static void read_questions(Call *call, Head *h) {
    Tensor wholes = input(call, "whole_rows", SHAPE(ANY));
    Tensor readings = input(call, "reading_rows", SHAPE(ANY));
    Tensor places = input(call, "places", SHAPE(ANY, 2));
    h->whole_rows = wholes.data, h->wholes = wholes.shape[0];
    h->reading_rows = readings.data, h->readings = readings.shape[0];
    h->place = places.data, h->places = places.shape[0];
    h->temperatures = input(call, "temperatures", SHAPE(h->readings, 1)).data;
    h->top = *(const int64_t *)input(call, "top", SHAPE(1)).data;
    require(call, 0 < h->top && h->top <= h->vocabulary, "has a top out of range");
    require(call,
            all_below(h->whole_rows, h->wholes, h->factors.rows) &&
                all_below(h->reading_rows, h->readings, h->factors.rows),
            "has a row out of range");
    for (int64_t i = 0; i < h->wholes; i++) h->rows = most(h->rows, h->whole_rows[i] + 1);
    for (int64_t i = 0; i < h->readings; i++) h->rows = most(h->rows, h->reading_rows[i] + 1);
    for (const Place *place = h->place; place != h->place + h->places; place++)
        require(call,
                all_below(&place->reading, 1, h->readings) &&
                    all_below(&place->id, 1, h->vocabulary),
                "has a place out of range");
}

// A head that was built before these has neither their inputs nor their outputs.
static void prepare_extras(Call *call, Head *h) {
    Tensor ranked = input(call, "ranked", SHAPE(ANY));
    if (!ranked.given) return;
    const int64_t *spreads = input(call, "spreads", SHAPE(1)).data;
    Tensor marks = input(call, "marks", SHAPE(ANY, h->vocabulary));
    require(call, spreads && *spreads <= 1 && marks.shape[0] <= *spreads,
            "has spreads out of range");
    h->ranked = ranked.data, h->ranks = ranked.shape[0];
    require(call, all_below(h->ranked, h->ranks, h->places), "has a rank out of range");
    h->marks = marks.shape[0] ? marks.data : NULL;
    h->row_moment = output(call, 6, SHAPE(h->readings, *spreads));
    h->target_ranks = output(call, 7, SHAPE(h->ranks));
    h->marked_sum = output(call, 8, SHAPE(h->readings, marks.shape[0]));
    if (*spreads) h->spreads = scratch(call, h->readings * h->chunks, sizeof(Spread));
    if (!h->ranks) return;
    h->ranked_logits = scratch(call, h->ranks, sizeof(float));
    h->better = scratch(call, h->workers * h->ranks, sizeof(int64_t));
    memset(h->better, 0, (size_t)(h->workers * h->ranks) * sizeof(int64_t));
    in_parallel(call, h->ranks, find_ranked_logit, h);
}

static void finish_ranks(const Head *h) {
    for (int64_t i = 0; i < h->ranks; i++) {
        h->target_ranks[i] = 1;
        for (int64_t worker = 0; worker < h->workers; worker++)
            h->target_ranks[i] += h->better[worker * h->ranks + i];
    }
}

static void head(Call *call) {
    Head h = {.vocabulary = integer(call, "vocabulary"), .workers = workers(call)};
    require(call, 0 < h.vocabulary && h.vocabulary <= INT32_MAX, "has a vocabulary out of range");
    h.cap = real_or_zero(call, "cap");
    h.chunks = pieces(h.vocabulary, CHUNK);
    const Factors f = h.factors = read_factors(call, pieces(h.vocabulary, PANEL));
    read_questions(call, &h);
    const float *mean = input(call, "mean", SHAPE(f.depth, 1)).data;
    if (mean) {
        h.common = scratch(call, f.rows, sizeof(float));
        for (int64_t row = 0; row < f.rows; row++)
            h.common[row] = (float)dot(f.source + row * f.depth, mean, f.depth);
    }
    h.logits = output(call, 0, SHAPE(h.wholes, h.vocabulary));
    h.row_max = output(call, 1, SHAPE(h.readings, 1));
    h.row_exp_sum = output(call, 2, SHAPE(h.readings, 1));
    h.target_logits = output(call, 3, SHAPE(h.places));
    h.top_ids = output(call, 4, SHAPE(h.readings, h.top));
    h.top_logits = output(call, 5, SHAPE(h.readings, h.top));
    h.partials = scratch(call, h.readings * h.chunks, sizeof(Partial));
    h.heaps = scratch(call, h.workers * h.readings * h.top, sizeof(Rank));
    memset(h.heaps, 0, (size_t)(h.workers * h.readings * h.top) * sizeof(Rank));
    prepare_extras(call, &h);
    in_parallel(call, pieces(h.rows, f.patch_rows) * h.chunks, run_chunk, &h);
    in_parallel(call, h.readings, finish_reading, &h);
    finish_ranks(&h);
}

static const Operator HEAD = {
    "Head",
    head,
    .inputs = {{"rows", FLOAT},
               {"whole_rows", INT64},
               {"reading_rows", INT64},
               {"temperatures", DOUBLE},
               {"top", INT64},
               {"places", INT64},
               {"weights", ANY_TYPE},
               {"scales", FLOAT, .optional = true},
               {"bias", FLOAT, .optional = true},
               {"mean", FLOAT, .optional = true},
               {"ranked", INT64, .optional = true},
               {"spreads", INT64, .optional = true},
               {"marks", FLOAT, .optional = true}},
    .outputs = {{"logits", FLOAT},
                {"row_max", FLOAT},
                {"row_exp_sum", DOUBLE},
                {"target_logits", FLOAT},
                {"top_ids", INT64},
                {"top_logits", FLOAT},
                {"row_moment", DOUBLE, .optional = true},
                {"target_ranks", INT64, .optional = true},
                {"marked_sum", DOUBLE, .optional = true}},
};
