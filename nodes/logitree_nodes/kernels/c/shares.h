// A product as shares for the workers: each is multiplied, finished and stored.
#pragma once

#include "multiply.h"

typedef struct {
    int64_t first_panel, panels, width;
    float *rows; // [rows][width]
} Result;

typedef struct {
    Factors factors;
    Activation activation;
    bool gated;
    const float *residual;
} Product;

typedef struct {
    Patch patch;
    const Product *product;
    const Result *result;
} Share;

typedef struct {
    Share *shares;
    int64_t count;
    int64_t left; // Patches of one panel that are in no share yet.
} Shares;

INLINE void finish(Share share, Workspace *space, Activation activation) {
    const Product p = *share.product;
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
    Share share = ((const Share *)job)[task];
    const Product *p = share.product;
    Workspace *space = &p->factors.workspaces[worker];
    multiply(&p->factors, share.patch, space);
    switch (p->activation) {
    case IDENTITY: finish(share, space, IDENTITY); break;
    case RELU: finish(share, space, RELU); break;
    case SILU: finish(share, space, SILU); break;
    case GELU: finish(share, space, GELU); break;
    case GELU_TANH: finish(share, space, GELU_TANH); break;
    case SIGMOID: finish(share, space, SIGMOID); break;
    }
}

INLINE int64_t patches_of(const Factors *f) { return pieces(f->rows, f->patch_rows) * f->panels; }

static Shares new_shares(Call *call, int64_t patches) {
    return (Shares){scratch(call, patches, sizeof(Share)), 0, patches};
}

// Shares shrink towards the end, so that the workers finish together.
static void share_out(Call *call, Shares *all, const Product *p, const Result *results,
                      size_t matrices) {
    const Factors *f = &p->factors;
    int64_t step = f->rows <= FEW_ROWS ? 2 : 1; // A wide tile may take two panels.
    for (int64_t row = 0; row < f->rows; row += f->patch_rows)
        for (const Result *result = results; result < results + matrices; result++)
            for (int64_t done = 0; done < result->panels;) {
                int64_t fair = pieces(all->left, 2 * workers(call) * step) * step;
                int64_t panels = least(least(fair, MOST_PANELS), result->panels - done);
                int64_t rows = least(f->patch_rows, f->rows - row);
                all->shares[all->count++] =
                    (Share){{row, rows, result->first_panel + done, panels}, p, result};
                done += panels;
                all->left -= panels;
            }
}
