// Product: rows times one or more matrices, with the bias, activation, gate and residual.
//
// Each matrix starts a panel. A gated product's panel has 16 columns of the gate, and then the 16
// that they multiply.
#include "shares.h"

enum { MOST_MATRICES = 3 };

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
    Shares all = new_shares(call, patches_of(&p.factors));
    share_out(call, &all, &p, results, matrices);
    in_parallel(call, all.count, run_share, all.shares);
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
