// Brings a block's keys and values from the pool into the form that its softmax multiplies.
#pragma once

#include "softmax.h"

// Room for a block's keys, or for its values.
struct copies {
    float *staged;
    char *int8_rows;
};

INLINE bool is_dense(const struct block *block) {
    return block->index[block->count - 1] - block->index[0] < block->count;
}

// Dense and in the block's format: in place if they are so already.
INLINE const char *stage_floats(const struct block *block, const char *run, float *copy, i64 dim,
                                enum format format) {
    const int32_t *index = block->index;
    i64 bytes = row_bytes(dim, format);
    if (is_dense(block) && block->format == format) return run + index[0] * bytes;
    if (is_dense(block)) {
        widen(copy, run + index[0] * bytes, block->count * dim, format);
    } else {
        for (i64 i = 0; i < block->count; i++) {
            widen(copy + i * dim, run + index[i] * bytes, dim, format);
        }
    }
    return (const char *)copy;
}

INLINE const char *dense_rows(const struct block *block, const char *run, char *spare, i64 bytes) {
    const int32_t *index = block->index;
    if (is_dense(block)) return run + index[0] * bytes;
    for (i64 i = 0; i < block->count; i++) copy(spare + i * bytes, run + index[i] * bytes, bytes);
    return spare;
}

// Keys are pairs already, and only have to be dense. Values are paired with the next key's.
INLINE void stage_pairs(struct block *block, const struct copies copies[2], i64 dim) {
    const int32_t *index = block->index;
    const char *values = block->values;
    i64 count = block->count, bytes = 2 * dim;
    block->keys = dense_rows(block, block->keys, (char *)copies[0].staged, bytes);
    for (i64 i = 0; i < count; i += 2) {
        // An odd key out is its own partner, which gets no weight.
        interleave((uint32_t *)copies[1].staged + i / 2 * dim, values + index[i] * bytes,
                   values + index[smaller(i + 1, count - 1)] * bytes, dim);
    }
    block->values = (const char *)copies[1].staged;
}

// Integer products leave the rows' scales out.
INLINE void stage_scales(struct block *block, const i64 dim) {
    float *restrict key_scales = block->key_scales, *restrict factors = block->value_factors;
    const char *keys = block->keys, *values = block->values;
    i64 count = block->count, bytes = row_bytes(dim, INT8);
    for (i64 i = 0; i < count; i++) {
        key_scales[i] = int8_scale(keys + i * bytes, dim) * (1.0f / KEY_UNIT);
        factors[i] = int8_scale(values + i * bytes, dim);
    }
    store(key_scales + count, splat(1)), store(factors + count, splat(0));
    floats most = splat(1e-30f);
    for (i64 i = 0; i < count; i += LANES) most = maximum(load(factors + i), most);
    float unit = block->value_unit = lane_maximum(most) / INT16_MAX;
    for (i64 i = 0; i < count; i += LANES) store(factors + i, load(factors + i) / unit);
}

INLINE void stage_shorts(float *restrict key_copy, float *restrict value_copy, const char *keys,
                         const char *values, i64 count, const i64 dim) {
    i64 bytes = row_bytes(dim, INT8);
    for (i64 i = 0; i < count; i++, keys += bytes, key_copy += dim / 2) {
        FOR_UNROLLED_OFTEN (i64 d = 0; d < dim / 2; d += LANES) {
            store(key_copy + d, (floats)key_pairs(keys, d, dim));
        }
    }
    for (i64 i = 0; i < count; i += 2, values += 2 * bytes, value_copy += dim) {
        const char *next = values + (i + 1 < count) * bytes;
        FOR_UNROLLED_OFTEN (i64 d = 0; d < dim; d += LANES) {
            store(value_copy + d, (floats)load_pairs(values + d, next + d));
        }
    }
}

INLINE void stage_quantized(struct block *block, const struct copies copies[2], const i64 dim,
                            enum format format) {
    i64 count = block->count, bytes = row_bytes(dim, INT8);
    const char *keys = copies[0].int8_rows, *values = copies[1].int8_rows;
    if (format == INT4) {
        const char *run = block->keys;
        for (i64 i = 0; i < count; i++) {
            int4_to_int8(copies[0].int8_rows + i * bytes, copies[1].int8_rows + i * bytes,
                         run + block->index[i] * bytes, dim);
        }
    } else {
        keys = dense_rows(block, block->keys, copies[0].int8_rows, bytes);
        values = dense_rows(block, block->values, copies[1].int8_rows, bytes);
    }
    block->keys = keys, block->values = values;
    if (block->format != FLOAT32) stage_scales(block, dim);
    if (block->format == INT8) return;
    float *key_copy = copies[0].staged, *value_copy = copies[1].staged;
    if (SHORT_PRODUCTS && block->format == SHORTS) {
        stage_shorts(key_copy, value_copy, keys, values, count, dim);
    } else {
        for (i64 i = 0; i < count; i++) {
            widen_int8(key_copy + i * dim, keys + i * bytes, dim);
            widen_int8(value_copy + i * dim, values + i * bytes, dim);
        }
    }
    block->keys = (const char *)key_copy, block->values = (const char *)value_copy;
}

// The block comes with its run's keys and values, which are in the pool's `format`.
static void stage(struct block *block, const struct copies copies[2], i64 dim, enum format format) {
    if (is_quantized(format)) {
        WITH_KNOWN(dim, stage_quantized(block, copies, dim, format));
    } else if (PAIRED && block->format == PAIRS) {
        stage_pairs(block, copies, dim);
    } else {
        block->keys = stage_floats(block, block->keys, copies[0].staged, dim, format);
        block->values = stage_floats(block, block->values, copies[1].staged, dim, format);
    }
}
