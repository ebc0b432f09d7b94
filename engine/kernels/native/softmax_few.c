// Decoding one request, at the speed of memory. A head's components lie along the lanes, in the
// order that `load_panel` gives them, and keys and values are read straight from the pool.
#include "softmax.h"

#define KEYS_AT_ONCE 4
// Integer products need a register each, beside the sums.
#define MOST_SHORT_SUMS (TILE_SUMS * 2 / 3)

INLINE struct lookahead in_quarters(uintptr_t start, i64 bytes, i64 bytes_per_step) {
    return (struct lookahead){start, bytes_per_step / 4, .more_streams = 3, .apart = bytes / 4};
}

INLINE struct lookahead side_by_side(const struct block *block, i64 done, i64 step) {
    i64 apart = block->next_values - block->next_keys;
    return (struct lookahead){block->next_keys + done, step, .more_streams = 1, .apart = apart};
}

// For steps that may be longer than a line.
INLINE void look_ahead_lines(struct lookahead *ahead) {
    struct lookahead own = *ahead;
    own.step = 64;
    for (i64 done = 0; done < ahead->step; done += 64) look_ahead(&own);
    ahead->address += ahead->step;
}

// Each of `n` columns times each key, still to be summed across lanes.
INLINE void multiply_keys(floats products[][BLOCK_KEYS], const int n, const floats *queries,
                          i64 dim, const struct block *block, const enum format format) {
    DECLARE_HIGH_BITS;
    i64 bytes = dim * size_of(format), count = block->count;
    const i64 panel_bytes = PANEL * size_of(format);
    struct lookahead ahead =
        in_quarters(block->next_keys, count * bytes, KEYS_AT_ONCE * panel_bytes);
    for (i64 first = 0; first < count; first += KEYS_AT_ONCE) {
        floats sums[KEYS_AT_ONCE][FEW_AT_ONCE] = {0};
        const floats *query = queries;
        for (i64 at = 0; at < bytes; at += panel_bytes, query += 2) {
            look_ahead(&ahead);
            FOR_UNROLLED (int k = 0; k < KEYS_AT_ONCE; k++) {
                i64 offset = smaller(first + k, count - 1) * bytes + at;
                floats key[2];
                load_panel(key, block->keys + offset, format, &high_bits);
                FOR_UNROLLED (int c = 0; c < n; c++) {
                    // Volatile, so that queries are read again rather than sums spilled.
                    const volatile floats *own = query + c * (dim / LANES);
                    sums[k][c] += own[0] * key[0];
                    sums[k][c] += own[1] * key[1];
                }
            }
        }
        FOR_UNROLLED (int k = 0; k < KEYS_AT_ONCE; k++) {
            FOR_UNROLLED (int c = 0; c < n; c++) products[c][first + k] = sums[k][c];
        }
    }
}

// Adds weighted values to `width` panels of each of `n` columns' sums, from component `d` on.
INLINE void add_values(float *result, const int n, const int width, const float *weights,
                       const float *gains, i64 dim, i64 d, const struct block *block,
                       const enum format format) {
    floats sums[TILE_SUMS];
    i64 size = size_of(format);
    struct lookahead ahead = in_quarters(block->next_values + d * size * block->count / 4,
                                         block->count * dim * size, width * PANEL * size);
    tile_product(sums, n, 2 * width, block->count, (struct scalars){weights, BLOCK_KEYS, 1},
                 (struct panels){block->values + d * size, PANEL * size, dim * size}, format,
                 &ahead);
    FOR_UNROLLED (int i = 0; i < 2 * n * width; i++) {
        floats *target = (floats *)(result + i / (2 * width) * dim + d) + i % (2 * width);
        *target += sums[i] * gains[i / (2 * width)];
    }
}

// Keys go in twos, which share the loads of the queries.
INLINE void multiply_int8_keys(floats products[][BLOCK_KEYS], const int n, const floats *queries,
                               i64 dim, const struct block *block) {
    i64 bytes = row_bytes(dim, INT8), half = dim / 2 / LANES, count = block->count;
    struct lookahead ahead = side_by_side(block, 0, bytes);
    const char *keys = block->keys;
    for (i64 first = 0; first < count; first += 2, keys += 2 * bytes) {
        ints sums[2][FEW_AT_ONCE] = {0};
        const char *second = keys + (first + 1 < count) * bytes;
        look_ahead_lines(&ahead);
        FOR_UNROLLED_OFTEN (i64 v = 0; v < half; v++) {
            words pairs[2] = {key_pairs(keys, v * LANES, dim), key_pairs(second, v * LANES, dim)};
            FOR_UNROLLED (int c = 0; c < n; c++) {
                words query = ((const volatile words *)queries)[c * half + v];
                FOR_UNROLLED (int k = 0; k < 2; k++) {
                    sums[k][c] = add_short_products(sums[k][c], query, pairs[k]);
                    IN_TURN(sums[k][c]);
                }
            }
        }
        FOR_UNROLLED (int i = 0; i < 2 * n; i++) {
            products[i / 2][first + i % 2] = __builtin_convertvector(sums[i % 2][i / 2], floats);
        }
    }
}

// Takes `width` vectors at a time from component `d` on, and returns where it stopped.
INLINE i64 add_int8_values(float *result, const int n, const int width, const int16_t *weights,
                           const float *units, i64 dim, i64 d, const struct block *block) {
    i64 bytes = row_bytes(dim, INT8), count = block->count;
    for (; n * width <= MOST_SHORT_SUMS && d + width * LANES <= dim; d += width * LANES) {
        ints sums[FEW_AT_ONCE][8] = {0};
        struct lookahead ahead = side_by_side(block, count * bytes * (dim + d) / (2 * dim),
                                              divide_up(bytes * width * LANES, dim));
        const char *values = block->values + d;
        for (i64 k = 0; k < count; k += 2, values += 2 * bytes) {
            const char *second = values + (k + 1 < count) * bytes;
            look_ahead_lines(&ahead);
            FOR_UNROLLED (int v = 0; v < width; v++) {
                words pairs = load_pairs(values + v * LANES, second + v * LANES);
                FOR_UNROLLED (int c = 0; c < n; c++) {
                    words both = (words){0} + word_at((const char *)(weights + c * BLOCK_KEYS + k));
                    sums[c][v] = add_short_products(sums[c][v], both, pairs);
                    IN_TURN(sums[c][v]);
                }
            }
        }
        FOR_UNROLLED (int i = 0; i < n * width; i++) {
            floats sum = __builtin_convertvector(sums[i / width][i % width], floats);
            ((floats *)(result + i / width * dim + d))[i % width] += sum * units[i / width];
        }
    }
    return d;
}

INLINE void add_all_int8_values(float *sums, const int n, const float *weights, const float *gains,
                                i64 dim, const struct block *block) {
    int16_t rounded[FEW_AT_ONCE * BLOCK_KEYS];
    float units[FEW_AT_ONCE];
    FOR_UNROLLED (int c = 0; c < n; c++) {
        for (i64 k = 0, at = c * BLOCK_KEYS; k < round_up(block->count, 2); k++, at++) {
            rounded[at] = (int32_t)(weights[at] * block->value_factors[k] + 0.5f);
        }
        units[c] = gains[c] * block->value_unit;
    }
    i64 d = 0;
    FOR_UNROLLED (int log = 3; log > 0; log--) {
        d = add_int8_values(sums, n, 1 << log, rounded, units, dim, d, block);
    }
}

#define DEFINE_INT8(n, format)                                                            \
    static void multiply_##n##_INT8(floats products[][BLOCK_KEYS], const floats *queries, \
                                    i64 dim, const struct block *block) {                 \
        WITH_KNOWN(dim, multiply_int8_keys(products, n, queries, dim, block));            \
    }                                                                                     \
    static void add_##n##_INT8(float *sums, const float *weights, const float *gains,     \
                               i64 dim, const struct block *block) {                      \
        WITH_KNOWN(dim, add_all_int8_values(sums, n, weights, gains, dim, block));        \
    }
#define DEFINE(n, format)                                                                     \
    static void multiply_##n##_##format(floats products[][BLOCK_KEYS], const floats *queries, \
                                        i64 dim, const struct block *block) {                 \
        multiply_keys(products, n, queries, dim, block, format);                              \
    }                                                                                         \
    static void add_##n##_##format(float *sums, const float *weights, const float *gains,     \
                                   i64 dim, const struct block *block) {                      \
        i64 d = 0;                                                                            \
        for (; d + 2 * PANEL <= dim; d += 2 * PANEL) {                                        \
            add_values(sums, n, 2, weights, gains, dim, d, block, format);                    \
        }                                                                                     \
        if (d < dim) add_values(sums, n, 1, weights, gains, dim, d, block, format);           \
    }
#define LIST(n, format) [n][format] = {multiply_##n##_##format, add_##n##_##format},
#define FOR_SHAPES(DO) \
    DO(1, FLOAT32) DO(2, FLOAT32) DO(3, FLOAT32) DO(1, BFLOAT16) DO(2, BFLOAT16) DO(3, BFLOAT16)
#define FOR_INT8_SHAPES(DO) IF_SHORT_PRODUCTS(DO(1, INT8) DO(2, INT8) DO(3, INT8) DO(4, INT8))

FOR_SHAPES(DEFINE)
FOR_INT8_SHAPES(DEFINE_INT8)
static const struct {
    __typeof__(multiply_1_FLOAT32) *multiply;
    __typeof__(add_1_FLOAT32) *add;
} shapes[][INT8 + 1] = {FOR_SHAPES(LIST) FOR_INT8_SHAPES(LIST)};

// Turns a column's products into weights, of which the largest is 1, and returns what they are
// worth beside the earlier ones. Its sums shrink if it had a lower top score.
static float weigh_column(const struct plan *plan, struct columns *columns, i64 c,
                          const struct block *block, floats products[], float *weights) {
    i64 count = block->count, vectors = divide_up(count, LANES), dim = columns->head_dim;
    floats *scores = (floats *)weights, slope = splat(columns->slope[c]);
    for (i64 key = count; key < vectors * LANES; key++) products[key] = splat(-INFINITY);
    for (i64 v = 0; v < vectors; v++) scores[v] = lane_sums(products + v * LANES);
    for (i64 v = 0; block->format == INT8 && v < vectors; v++) {
        scores[v] = scores[v] * columns->unit[c] * load(block->key_scales + v * LANES);
    }
    int32_t position = columns->position[c], last = block->position[count - 1];
    bool sees_all = last <= position && position - block->position[0] < plan->window;
    for (i64 v = 0; (plan->slopes || !sees_all) && v < vectors; v++) {
        ints behind = position - (ints)load(block->position + v * LANES);
        scores[v] = restrict_scores(plan, scores[v], behind, slope);
    }
    if (columns->hidden[c]) hide(weights, 1, columns->hidden[c], block);

    floats highest = splat(LOWEST_SCORE), sum = splat(0);
    for (i64 v = 0; v < vectors; v++) highest = maximum(scores[v], highest);
    float own = lane_maximum(highest), before = columns->top[c];
    for (i64 v = 0; v < vectors; v++) sum += scores[v] = power_of_two(scores[v] - own);
    float ratio = power_of_two(splat(-fabsf(own - before)))[0], gain = own > before ? 1 : ratio;
    if (own > before) {
        columns->top[c] = own, columns->total[c] *= ratio;
        for (i64 d = 0; d < dim; d++) columns->sums[c * dim + d] *= ratio;
    }
    columns->total[c] += gain * lane_sum(sum);
    return gain;
}

void attend_few(const struct plan *plan, struct columns *columns, const struct block *block) {
    i64 dim = columns->head_dim, depth = block->format == INT8 ? dim / 2 : dim;
    floats products[FEW_AT_ONCE][BLOCK_KEYS];
    float gains[FEW_AT_ONCE], *weights = columns->scores;
    for (i64 first = 0, n; first < columns->count; first += n) {
        n = smaller(FEW_AT_ONCE - (block->format != INT8), columns->count - first);
        const floats *queries = (const floats *)(columns->queries + first * depth);
        shapes[n][block->format].multiply(products, queries, dim, block);
        for (i64 c = 0; c < n; c++) {
            float *own = weights + c * BLOCK_KEYS;
            gains[c] = weigh_column(plan, columns, first + c, block, products[c], own);
        }
        shapes[n][block->format].add(columns->sums + first * dim, weights, gains, dim, block);
    }
}
