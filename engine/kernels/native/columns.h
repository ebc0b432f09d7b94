// Moves a task's columns between rows of head_dim numbers and the order that its softmax wants.
#pragma once

#include "softmax.h"

// Pairs each component with its partner, as keys are, so finely that no score can overflow.
INLINE float round_query(float *pairs, const float *query, i64 dim) {
    floats most = splat(1e-30f), total = splat(0);
    for (i64 d = 0; d < dim; d += LANES) {
        most = maximum(magnitude(load(query + d)), most), total += magnitude(load(query + d));
    }
    float largest_total = INT32_MAX / (128 * KEY_UNIT) - dim;
    float unit = fmaxf(lane_maximum(most) / INT16_MAX, lane_sum(total) / largest_total);
    for (i64 d = 0; d < dim / 2; d += LANES) {
        floats low = load(query + d) / unit, high = load(query + dim / 2 + d) / unit;
        store(pairs + d, (floats)rounded_pairs(low, high));
    }
    return unit;
}

// Takes `rows` as the queries. It has room for whole bands, and is overwritten.
INLINE void set_queries(struct columns *columns, float *rows, enum format format) {
    i64 dim = columns->head_dim, numbers = columns->count * dim;
    float *restrict queries = columns->queries;
    i64 band = columns->band, width = round_up(columns->count, columns->few ? 1 : band);
    memset(rows + numbers, 0, (width * dim - numbers) * sizeof(float));
    for (i64 c = 0; (format == INT8 || format == SHORTS) && c < width; c++) {
        columns->unit[c] = round_query(rows + c * dim / 2, rows + c * dim, dim);
    }
    if (columns->few && format == BFLOAT16) {
        for (i64 i = 0; i < numbers; i += PANEL) {
            for (int j = 0; j < LANES; j++) {
                queries[i + j] = rows[i + 2 * j], queries[i + LANES + j] = rows[i + 2 * j + 1];
            }
        }
    } else if (columns->few) {
        memcpy(queries, rows, numbers * sizeof(float));
    } else {
        i64 depth = in_pairs(format) ? dim / 2 : dim;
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
