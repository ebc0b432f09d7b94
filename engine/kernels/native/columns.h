// Moves a task's columns between rows of head_dim numbers and the order that its softmax wants.
#pragma once

#include "softmax.h"

// Takes `rows` as the queries. It has room for whole bands, and is overwritten.
INLINE void set_queries(struct columns *columns, float *rows, enum format format) {
    i64 dim = columns->head_dim, numbers = columns->count * dim;
    float *restrict queries = columns->queries;
    if (columns->few && format == BFLOAT16) {
        for (i64 i = 0; i < numbers; i += PANEL) {
            for (int j = 0; j < LANES; j++) {
                queries[i + j] = rows[i + 2 * j], queries[i + LANES + j] = rows[i + 2 * j + 1];
            }
        }
    } else if (columns->few) {
        memcpy(queries, rows, numbers * sizeof(float));
    } else {
        i64 band = columns->band, width = round_up(columns->count, band);
        i64 depth = format == PAIRS ? dim / 2 : dim;
        memset(rows + numbers, 0, (width * dim - numbers) * sizeof(float));
        if (format == PAIRS) pair_up((uint32_t *)rows, rows, width * dim);
        for (i64 c = 0; c < width; c += band) {
            transpose(queries + c * dim, band, rows + c * depth, depth, band, depth);
        }
    }
}

// The weighted values of each column, into `rows`.
INLINE void get_sums(const struct columns *columns, float *restrict rows, enum format format) {
    i64 dim = columns->head_dim, numbers = columns->count * dim;
    const float *sums = columns->sums;
    if (columns->few && format == BFLOAT16) {
        for (i64 i = 0; i < numbers; i += PANEL) {
            for (int j = 0; j < LANES; j++) {
                rows[i + 2 * j] = sums[i + j], rows[i + 2 * j + 1] = sums[i + LANES + j];
            }
        }
    } else if (columns->few) {
        memcpy(rows, sums, numbers * sizeof(float));
    } else {
        for (i64 c = 0; c < columns->count; c += columns->band) {
            transpose(rows + c * dim, dim, sums + c * dim, columns->band, dim, columns->band);
        }
    }
}
