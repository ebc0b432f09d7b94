// Moves a task's columns between rows of head_dim numbers and the order that its softmax wants.
#pragma once

#include "softmax.h"

// Copies `height` rows of `width` numbers into as many columns.
INLINE void transpose(float *target, i64 target_stride, const float *source, i64 source_stride,
                      i64 height, i64 width) {
    for (i64 row = 0; row < height; row += LANES) {
        for (i64 column = 0; column < width; column += LANES) {
            const float *from = source + row * source_stride + column;
            float *to = target + column * target_stride + row;
            if (row + LANES <= height && column + LANES <= width) {
                floats square[LANES];
                FOR_UNROLLED (int i = 0; i < LANES; i++) square[i] = load(from + i * source_stride);
                transpose_square(square);
                FOR_UNROLLED (int i = 0; i < LANES; i++) store(to + i * target_stride, square[i]);
                continue;
            }
            for (i64 i = 0; i < smaller(LANES, height - row); i++) {
                for (i64 j = 0; j < smaller(LANES, width - column); j++) {
                    memcpy(to + j * target_stride + i, from + i * source_stride + j, sizeof(float));
                }
            }
        }
    }
}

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
