// Decoding one request, at the speed of memory. A head's components lie along the lanes, in the
// order that `load_panel` gives them, and keys and values are read straight from the pool.
#include "softmax.h"

#define KEYS_AT_ONCE 4

INLINE struct lookahead in_quarters(uintptr_t start, i64 bytes, i64 bytes_per_step) {
    return (struct lookahead){start, bytes_per_step / 4, .more_streams = 3, .apart = bytes / 4};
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
INLINE void add_values(float *result, const int n, const int width, const float *weights, i64 dim,
                       i64 d, const struct block *block, const enum format format) {
    floats sums[TILE_SUMS];
    i64 size = size_of(format);
    struct lookahead ahead = in_quarters(block->next_values + d * size * block->count / 4,
                                         block->count * dim * size, width * PANEL * size);
    tile_product(sums, n, 2 * width, block->count, (struct scalars){weights, BLOCK_KEYS, 1},
                 (struct panels){block->values + d * size, PANEL * size, dim * size}, format,
                 &ahead);
    FOR_UNROLLED (int i = 0; i < 2 * n * width; i++) {
        floats *target = (floats *)(result + i / (2 * width) * dim + d) + i % (2 * width);
        *target += sums[i];
    }
}

#define DEFINE(n, format)                                                                     \
    static void multiply_##n##_##format(floats products[][BLOCK_KEYS], const floats *queries, \
                                        i64 dim, const struct block *block) {                 \
        multiply_keys(products, n, queries, dim, block, format);                              \
    }                                                                                         \
    static void add_##n##_##format(float *sums, const float *weights, i64 dim,                \
                                   const struct block *block) {                               \
        i64 d = 0;                                                                            \
        for (; d + 2 * PANEL <= dim; d += 2 * PANEL) {                                        \
            add_values(sums, n, 2, weights, dim, d, block, format);                           \
        }                                                                                     \
        if (d < dim) add_values(sums, n, 1, weights, dim, d, block, format);                  \
    }
#define LIST(n, format) [n][format] = {multiply_##n##_##format, add_##n##_##format},
#define FOR_SHAPES(DO) \
    DO(1, FLOAT32) DO(2, FLOAT32) DO(3, FLOAT32) DO(1, BFLOAT16) DO(2, BFLOAT16) DO(3, BFLOAT16)

FOR_SHAPES(DEFINE)
static const struct {
    __typeof__(multiply_1_FLOAT32) *multiply;
    __typeof__(add_1_FLOAT32) *add;
} shapes[][2] = {FOR_SHAPES(LIST)};

// Turns a column's products into weights, and shrinks what it had summed under a lower top score.
static void weigh_column(const struct plan *plan, struct columns *columns, i64 c,
                         const struct block *block, floats products[], float *weights) {
    i64 count = block->count, vectors = divide_up(count, LANES), dim = columns->head_dim;
    floats *scores = (floats *)weights, slope = splat(columns->slope[c]);
    for (i64 key = count; key < vectors * LANES; key++) products[key] = splat(-INFINITY);
    for (i64 v = 0; v < vectors; v++) {
        ints behind = columns->position[c] - (ints)load(block->position + v * LANES);
        scores[v] = restrict_scores(plan, lane_sums(products + v * LANES), behind, slope);
    }
    if (columns->hidden[c]) hide(weights, 1, columns->hidden[c], block);

    floats highest = splat(columns->top[c]), sum = splat(0);
    for (i64 v = 0; v < vectors; v++) highest = maximum(scores[v], highest);
    float top = lane_maximum(highest), decay = power_of_two(splat(columns->top[c] - top))[0];
    for (i64 v = 0; v < vectors; v++) sum += scores[v] = power_of_two(scores[v] - top);
    columns->top[c] = top;
    columns->total[c] = columns->total[c] * decay + lane_sum(sum);
    for (i64 d = 0; d < dim; d++) columns->sums[c * dim + d] *= decay;
}

void attend_few(const struct plan *plan, struct columns *columns, const struct block *block) {
    i64 dim = columns->head_dim;
    floats products[FEW_AT_ONCE][BLOCK_KEYS];
    for (i64 first = 0, n; first < columns->count; first += n) {
        n = smaller(FEW_AT_ONCE, columns->count - first);
        const floats *queries = (const floats *)(columns->queries + first * dim);
        shapes[n][block->format].multiply(products, queries, dim, block);
        for (i64 c = 0; c < n; c++) {
            float *weights = columns->scores + c * BLOCK_KEYS;
            weigh_column(plan, columns, first + c, block, products[c], weights);
        }
        shapes[n][block->format].add(columns->sums + first * dim, columns->scores, dim, block);
    }
}
