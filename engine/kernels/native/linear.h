#pragma once

#include "low_rank.h"

enum activation { IDENTITY, SILU, GELU, GELU_TANH, RELU, CLAMPED_SWIGLU };

struct linear {
    const char *weight;  // [panels][inputs, or pairs of them][PANEL], or see blocks.h
    const float *bias;   // [panels][PANEL], or null
    const i64 *order;    // The input that each column of integer weights multiplies, or null.
    const struct linear *next;  // Gives the outputs that follow these, in a format of its own.
    i64 inputs, outputs, format, activation;
    i64 stride;  // From one row of the result to the next.
    i64 bits, offsets, codebook;
    i64 gated;  // Each panel is a vector of gates, then the vector of values that they scale.
};

i64 linear_scratch_bytes(const struct linear *, i64 rows);

// y = layer(x), or y += layer(x). A row's result doesn't depend on the other rows or the threads.
void apply_linear(struct worker *, const struct linear *, const float *x, float *y, i64 rows,
                  bool add);

// The same, with some rows' low-rank terms added before the activation.
void apply_adapted(struct worker *, const struct linear *, const struct terms *, const float *x,
                   float *y, i64 rows, bool add);

// Rows that are multiplied with one of several matrices of one shape.
struct group {
    i64 matrix, first_row, rows;
};

// y = layers[matrix](x) for each group's rows. None of the layers has a `next`.
void apply_grouped(struct worker *, const struct linear *layers, const struct group *, i64 count,
                   const float *x, float *y);
