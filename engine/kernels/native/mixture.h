// A mixture of experts, as models/ops.py defines it.
#pragma once

#include "linear.h"

struct mixture {
    struct linear router;
    const struct linear *ups, *downs;  // [count]. Without them, the mixture is absent.
    const float *bias, *gains;         // [count], or null
    i64 count, chosen, groups, chosen_groups, sigmoid, renormalized;
    double scale;
};

i64 mixture_scratch_bytes(const struct mixture *, i64 rows);

// y = mixture(x), or y += mixture(x). `memory` has the size that affix_mixture_bytes gives.
// The router reads `routed`. y may be x.
void apply_mixture(struct worker *, const struct mixture *, const float *x, const float *routed,
                   float *y, i64 rows, bool add, char *memory);
