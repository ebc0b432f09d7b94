// Gated DeltaNet and Mamba-2, as models/recurrent.py defines them.
#pragma once

#include "linear.h"
#include "norm.h"

struct recurrent {
    struct linear rates;
    struct norm norm;
    const float *conv;  // Without it, the layer attends.
    const float *conv_bias, *decay, *step_bias, *skip;
    i64 delta_rule, heads, key_heads, key_dim, value_dim, taps;
};

struct scan {
    i64 first, rows, source, target, transition, prior;
    i64 chained;  // How many scans from this one on must run in order, if it is their first.
};

struct scans {
    const struct scan *list;
    i64 count;
};

i64 recurrent_scratch_bytes(const struct recurrent *);

// A row of `projected` is its channels and then its gates. Its results replace its values.
void run_scans(struct worker *, const struct recurrent *, struct scans, float *projected,
               const float *rates, float *states);

// Norms and gates the results of `run_scans`, into y.
void finish_scans(struct worker *, const struct recurrent *, const float *projected, float *y,
                  i64 rows);
