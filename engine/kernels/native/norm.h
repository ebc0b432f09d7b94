#pragma once

#include "vector.h"

struct norm {
    const float *weight, *bias;  // With no weight, the norm is absent.
    double eps;
    i64 rms;
};

static inline float sum_of_powers(const float *x, i64 width, float mean, bool squares) {
    floats sums = splat(0);
    i64 i = 0;
    for (; i + LANES <= width; i += LANES) {
        floats centred = load(x + i) - mean;
        sums += squares ? centred * centred : centred;
    }
    float sum = lane_sum(sums);
    for (; i < width; i++) sum += squares ? (x[i] - mean) * (x[i] - mean) : x[i] - mean;
    return sum;
}

static inline void normalize(const struct norm *norm, const float *x, float *y, i64 width) {
    if (!norm->weight) {
        if (y != x) memcpy(y, x, width * sizeof(float));
        return;
    }
    float mean = norm->rms ? 0 : sum_of_powers(x, width, 0, false) / width;
    float scale = 1 / sqrtf(sum_of_powers(x, width, mean, true) / width + (float)norm->eps);
    for (i64 i = 0; i < width; i++) y[i] = (x[i] - mean) * scale * norm->weight[i];
    if (norm->bias) {
        for (i64 i = 0; i < width; i++) y[i] += norm->bias[i];
    }
}

// Multiplies x by the sigmoid of `gates`, or by their SiLU.
INLINE void apply_gates(float *y, const float *x, const float *gates, i64 width, const bool silu) {
    i64 i = 0;
    for (; i + LANES <= width; i += LANES) {
        floats gate = load(gates + i);
        store(y + i, load(x + i) * (silu ? gate * sigmoid(gate) : sigmoid(gate)));
    }
    for (; i < width; i++) y[i] = x[i] * (silu ? gates[i] : 1) * sigmoid(splat(gates[i]))[0];
}
