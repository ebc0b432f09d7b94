// The products around latent attention, as models/latent.py defines them.
#pragma once

#include "linear.h"
#include "norm.h"

struct latent {
    struct norm query_norm, key_norm;
    struct linear query_up, key;
    const struct linear *absorb, *expand;  // [heads]. Without them, the layer has no latent.
    i64 heads, rank;
};

// y[row][head] = layers[head](x[row][head]), with y's rows `stride` apart. It may be x. `memory`
// holds all the inputs and all the outputs.
static void apply_by_head(struct worker *worker, const struct linear *layers, i64 heads,
                          const float *x, float *y, i64 stride, i64 rows, float *memory) {
    i64 in = layers->inputs, out = layers->outputs;
    float *results = memory + rows * heads * in;
    struct group groups[heads];
    for (i64 head = 0; head < heads; head++) groups[head] = (struct group){head, head * rows, rows};
    FOR_ROWS (at, worker, heads * rows) {
        memcpy(memory + at * in, x + (at % rows * heads + at / rows) * in, in * sizeof(float));
    }
    apply_grouped(worker, layers, groups, heads, memory, results);
    FOR_ROWS (at, worker, heads * rows) {
        memcpy(y + at % rows * stride + at / rows * out, results + at * out, out * sizeof(float));
    }
}

// Copies a key, and norms the end of each of its halves.
static void normalize_latent(const struct latent *latent, const float *x, float *y) {
    i64 half = latent->key.outputs / 2, own = latent->rank / 2, start = half - own;
    float sum = sum_of_powers(x + start, own, 0, true);
    sum += sum_of_powers(x + half + start, own, 0, true);
    float scale = 1 / sqrtf(sum / latent->rank + (float)latent->key_norm.eps);
    for (i64 part = 0; part < 2; part++, x += half, y += half) {
        memcpy(y, x, start * sizeof(float));
        for (i64 d = 0; d < own; d++) {
            y[start + d] = x[start + d] * scale * latent->key_norm.weight[part * own + d];
        }
    }
}
