// Product: rows times one or more matrices, with the bias, activation, gate and residual.
//
// Each matrix starts a panel. A gated product's panel has 16 columns of the gate, and then the 16
// that they multiply.
#include "multiply.h"

enum { MOST_MATRICES = 3 };

typedef struct {
    int64_t first_panel, panels, width;
    float *rows; // [rows][width]
} Result;

typedef struct {
    Patch patch;
    const Result *result;
} Share;

typedef struct {
    Factors factors;
    Activation activation;
    bool gated;
    const float *residual;
    Share *shares;
} Product;

INLINE void finish(const Product *shared, Share share, Workspace *space, Activation activation) {
    const Product p = *shared;
    Patch patch = share.patch;
    Result result = *share.result;
    int64_t step = p.gated ? PANEL / 2 : PANEL, first = (patch.panel - result.first_panel) * step;
    int64_t columns = least(patch.panels * step, result.width - first);
    for (int64_t row = 0; row < patch.rows; row++) {
        int64_t start = (patch.row + row) * result.width + first;
        for (int64_t column = 0; column < columns; column += LANES) {
            int64_t ahead = start + 4 * result.width + column; // No hardware sees this stride.
            __builtin_prefetch(result.rows + ahead, 1);
            if (p.residual) __builtin_prefetch(p.residual + ahead);
            int64_t at = p.gated ? 2 * column - column % (PANEL / 2) : column;
            const float *totals = &space->totals[row][at];
            at += patch.panel * PANEL;
            Floats x = activate(activation, with_bias(&p.factors, totals, at));
            if (p.gated) x *= with_bias(&p.factors, totals + PANEL / 2, at + PANEL / 2);
            if (p.residual) x += load_some(p.residual + start + column, columns - column);
            store_some(result.rows + start + column, x, columns - column);
        }
    }
}

static void run_share(void *job, int64_t task, int64_t worker) {
    const Product *p = job;
    Share share = p->shares[task];
    Workspace *space = &p->factors.workspaces[worker];
    multiply(&p->factors, share.patch, space);
    switch (p->activation) {
    case IDENTITY: finish(p, share, space, IDENTITY); break;
    case RELU: finish(p, share, space, RELU); break;
    case SILU: finish(p, share, space, SILU); break;
    case GELU: finish(p, share, space, GELU); break;
    case GELU_TANH: finish(p, share, space, GELU_TANH); break;
    }
}

// Shares shrink towards the end, so that the workers finish together.
static int64_t share_out(Call *call, Product *p, const Result *results, size_t matrices) {
    const Factors *f = &p->factors;
    int64_t left = pieces(f->rows, f->patch_rows) * f->panels, count = 0;
    int64_t step = f->rows <= FEW_ROWS ? 2 : 1; // A wide tile may take two panels.
    p->shares = scratch(call, left, sizeof(Share));
    for (int64_t row = 0; row < f->rows; row += f->patch_rows)
        for (const Result *result = results; result < results + matrices; result++)
            for (int64_t done = 0; done < result->panels;) {
                int64_t fair = pieces(left, 2 * workers(call) * step) * step;
                int64_t panels = least(least(fair, MOST_PANELS), result->panels - done);
                int64_t rows = least(f->patch_rows, f->rows - row);
                p->shares[count++] =
                    (Share){{row, rows, result->first_panel + done, panels}, result};
                done += panels;
                left -= panels;
            }
    return count;
}

static void product(Call *call) {
    int64_t widths[MOST_MATRICES], panels = 0;
    size_t matrices = integers(call, "widths", widths, MOST_MATRICES);
    Product p = {
        .activation = (Activation)one_of(call, "activation", ACTIVATIONS),
        .gated = integer(call, "gated"),
    };
    require(call, matrices > 0, "has no widths");
    Result results[MOST_MATRICES];
    for (size_t i = 0; i < matrices; i++) {
        require(call, widths[i] > 0 && widths[i] <= INT32_MAX, "has a width out of range");
        results[i] = (Result){panels, pieces(widths[i], PANEL >> p.gated), widths[i], NULL};
        panels += results[i].panels;
    }
    p.factors = read_factors(call, panels);
    p.residual = input(call, "residual", SHAPE(p.factors.rows, widths[0])).data;
    require(call, !p.residual || matrices == 1, "takes a residual with one matrix alone");
    for (size_t i = 0; i < matrices; i++)
        results[i].rows = output(call, i, SHAPE(p.factors.rows, widths[i]));
    in_parallel(call, share_out(call, &p, results, matrices), run_share, &p);
}

static const Operator PRODUCT = {
    "Product",
    product,
    .inputs = {{"rows", FLOAT},
               {"weights", ANY_TYPE},
               {"scales", FLOAT, .optional = true},
               {"bias", FLOAT, .optional = true},
               {"residual", FLOAT, .optional = true}},
    .outputs = {{"first", FLOAT},
                {"second", FLOAT, .optional = true},
                {"third", FLOAT, .optional = true}},
};
