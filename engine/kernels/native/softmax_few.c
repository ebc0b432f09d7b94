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

// The next block, a share of it at each of this one's keys.
INLINE void fetch_row(uintptr_t next, i64 key, i64 bytes) {
    for (i64 line = 0; line < bytes; line += 64) {
        __builtin_prefetch((const void *)(next + key * bytes + line));
    }
}

INLINE void multiply_int8_keys(floats products[][BLOCK_KEYS], const int n, const floats *queries,
                               i64 dim, const struct block *block) {
    i64 bytes = row_bytes(dim, INT8), half = dim / 2 / LANES;
    for (i64 k = 0; k < block->count; k++) {
        floats sums[FEW_AT_ONCE] = {0};
        const char *key = block->keys + k * bytes;
        fetch_row(block->next_keys, k, bytes);
        for (i64 v = 0; v < half; v++) {
            floats low = load_int8(key + v * LANES), high = load_int8(key + (half + v) * LANES);
            floats steps = int8_steps(key, v * LANES, dim);
            FOR_UNROLLED (int c = 0; c < n; c++) {
                const floats *query = queries + 2 * c * half + v;
                sums[c] += (query[0] * low + query[half] * high) * steps;
            }
        }
        FOR_UNROLLED (int c = 0; c < n; c++) products[c][k] = sums[c];
    }
}

// Takes `width` vectors from component `d` on. Values have no shifts, so a scale joins its weight.
INLINE void add_int8_values(float *result, const int n, const int width, const float *weights,
                            i64 dim, i64 d, const struct block *block) {
    i64 bytes = row_bytes(dim, INT8);
    floats sums[FEW_AT_ONCE][4] = {0};
    for (i64 k = 0; k < block->count; k++) {
        const char *row = block->values + k * bytes;
        if (!d) fetch_row(block->next_values, k, bytes);
        FOR_UNROLLED (int v = 0; v < width; v++) {
            floats codes = load_int8(row + d + v * LANES);
            FOR_UNROLLED (int c = 0; c < n; c++) {
                sums[c][v] += splat(weights[c * BLOCK_KEYS + k]) * int8_scale(row, dim) * codes;
            }
        }
    }
    FOR_UNROLLED (int c = 0; c < n; c++) {
        FOR_UNROLLED (int v = 0; v < width; v++) ((floats *)(result + c * dim + d))[v] += sums[c][v];
    }
}

INLINE void add_all_int8_values(float *sums, const int n, const float *weights, i64 dim,
                                const struct block *block) {
    i64 d = 0;
    for (; d + 2 * PANEL <= dim; d += 2 * PANEL) add_int8_values(sums, n, 4, weights, dim, d, block);
    if (d < dim) add_int8_values(sums, n, 2, weights, dim, d, block);
}

// The usual sizes of a head get loops of a known length.
#define WITH_KNOWN(dim, call)                           \
    if (dim == 64) { const i64 dim = 64; call; }        \
    else if (dim == 128) { const i64 dim = 128; call; } \
    else call

#define DEFINE_INT8(n)                                                                    \
    static void multiply_##n##_INT8(floats products[][BLOCK_KEYS], const floats *queries, \
                                    i64 dim, const struct block *block) {                 \
        WITH_KNOWN(dim, multiply_int8_keys(products, n, queries, dim, block));            \
    }                                                                                     \
    static void add_##n##_INT8(float *sums, const float *weights, i64 dim,                \
                               const struct block *block) {                               \
        WITH_KNOWN(dim, add_all_int8_values(sums, n, weights, dim, block));               \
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
DEFINE_INT8(1)
DEFINE_INT8(2)
DEFINE_INT8(3)
static const struct {
    __typeof__(multiply_1_FLOAT32) *multiply;
    __typeof__(add_1_FLOAT32) *add;
} shapes[][INT8 + 1] = {FOR_SHAPES(LIST) LIST(1, INT8) LIST(2, INT8) LIST(3, INT8)};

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
