// Prefill and stacked decoding. Columns lie along the lanes and keys and values are broadcast, so
// nothing is transposed, and the softmax needs no sums across lanes.
#include "softmax.h"

// Two or three vectors of columns that go through a block together.
struct band {
    i64 first, vectors, head_dim;
    floats *scores;  // [keys][vectors], then the weights, which in pairs take half the rows
    floats decay[TILE_VECTORS];
    floats units[TILE_VECTORS];  // In SHORTS: of the queries, and then of the weights.
    const float *key_scales;
    struct lookahead next_keys, next_values;
};

// `multiply_tile` from zero, for pairs of 16-bit integers. The results are in the band's units.
INLINE void short_tile(floats results[], const struct band *band, const int rows, const int vectors,
                       i64 depth, struct scalars a, const words *b, struct lookahead *ahead) {
    ints sums[TILE_SUMS] = {0};
    const char *scalars = a.data;
    for (i64 k = 0; k < depth; k++, scalars += 4 * a.depth, b += vectors) {
        look_ahead(ahead);
        words loaded[TILE_VECTORS];
        FOR_UNROLLED (int v = 0; v < vectors; v++) loaded[v] = b[v];
        FOR_UNROLLED (int i = 0; i < rows * vectors; i++) {
            words pair = (words){0} + word_at(scalars + 4 * (i / vectors) * a.row);
            sums[i] = add_short_products(sums[i], pair, loaded[i % vectors]);
            IN_TURN(sums[i]);
        }
    }
    FOR_UNROLLED (int i = 0; i < rows * vectors; i++) {
        results[i] = __builtin_convertvector(sums[i], floats) * band->units[i % vectors];
    }
}

INLINE void score_keys(struct band *band, const int rows, const int vectors,
                       const enum format format, const float *queries, const char *keys, i64 key) {
    i64 dim = band->head_dim, depth = in_pairs(format) ? dim / 2 : dim;
    struct lookahead ahead = {.address = band->next_keys.address, .step = band->next_keys.step};
    struct scalars own = {keys + 4 * key * depth, depth, 1};
    floats sums[TILE_SUMS], *scores = band->scores + key * vectors;
    if (format == SHORTS) {
        const float *scales = band->key_scales + key;
        short_tile(sums, band, rows, vectors, depth, own, (const words *)queries, &ahead);
        FOR_UNROLLED (int i = 0; i < rows * vectors; i++) scores[i] = sums[i] * scales[i / vectors];
    } else {
        struct panels asking = {(const char *)queries, 4 * PANEL, 4 * LANES * vectors};
        tile_product(scores, rows, vectors, depth, own, asking, format, &ahead);
    }
    band->next_keys.address = ahead.address;
}

// Shrinks the sums of `rows` components, and adds `depth` weighted values to them.
INLINE void add_values(struct band *band, const int rows, const int vectors,
                       const enum format format, floats *result, const char *values, i64 depth) {
    i64 dim = band->head_dim;
    floats sums[TILE_SUMS];
    struct lookahead ahead = {.address = band->next_values.address, .step = band->next_values.step};
    struct scalars own = {values, 1, dim};
    if (format == SHORTS) {
        short_tile(sums, band, rows, vectors, depth, own, (const words *)band->scores, &ahead);
    }
    FOR_UNROLLED (int i = 0; i < rows * vectors; i++) {
        floats kept = result[i] * band->decay[i % vectors];
        sums[i] = format == SHORTS ? sums[i] + kept : kept;
    }
    struct panels weights = {(const char *)band->scores, 4 * PANEL, 4 * LANES * vectors};
    if (format != SHORTS) multiply_tile(sums, rows, vectors, depth, own, weights, format, &ahead);
    FOR_UNROLLED (int i = 0; i < rows * vectors; i++) result[i] = sums[i];
    band->next_values.address = ahead.address;
}

#define DEFINE(rows, vectors, format)                                                        \
    static void score_##rows##_##vectors##_##format(struct band *band, const float *queries, \
                                                    const char *keys, i64 key) {             \
        score_keys(band, rows, vectors, format, queries, keys, key);                         \
    }                                                                                        \
    static void add_##rows##_##vectors##_##format(struct band *band, floats *result,         \
                                                  const char *values, i64 depth) {           \
        add_values(band, rows, vectors, format, result, values, depth);                      \
    }
#define LIST(rows, vectors, format)                                     \
    [format][vectors - 2][rows] = {score_##rows##_##vectors##_##format, \
                                   add_##rows##_##vectors##_##format},
#define FOR_FORMATS(DO, ...) \
    DO(__VA_ARGS__, FLOAT32) \
    IF_PAIRED(DO(__VA_ARGS__, PAIRS)) IF_SHORT_PRODUCTS(DO(__VA_ARGS__, SHORTS))
#if TILE_VECTORS == 3
#define FOR_SHAPES(DO, rows) FOR_FORMATS(DO, rows, 2) FOR_FORMATS(DO, rows, 3)
#else
#define FOR_SHAPES(DO, rows) FOR_FORMATS(DO, rows, 2)
#endif
#define DEFINE_ALL(rows) FOR_SHAPES(DEFINE, rows)
#define LIST_ALL(rows) FOR_SHAPES(LIST, rows)

FOR_TILE_HEIGHTS(DEFINE_ALL)
static const struct tile {
    __typeof__(score_1_2_FLOAT32) *score;
    __typeof__(add_1_2_FLOAT32) *add;
} tiles[SHORTS + 1][2][TILE_ROWS + 1] = {FOR_TILE_HEIGHTS(LIST_ALL)};

// Narrows a block to the keys in reach of a band's queries. Returns whether all reach all.
static bool trim(const struct plan *plan, const struct columns *columns, const struct band *band,
                 struct block *block) {
    const int32_t *position = columns->position + band->first;
    int32_t earliest = position[0], latest = position[0];
    for (int c = 0; c < columns->band; c++) {
        earliest = position[c] < earliest ? position[c] : earliest;
        latest = position[c] > latest ? position[c] : latest;
    }
    i64 window = plan->window, ahead = plan->causal ? 1 : window, passed = 0;
    while (block->count && block->position[block->count - 1] >= latest + ahead) block->count--;
    while (passed < block->count && block->position[passed] <= earliest - window) passed++;
    if (in_pairs(block->format) && passed < block->count) passed -= passed % 2;
    i64 bytes = passed * band->head_dim * (in_pairs(block->format) ? 2 : 4);
    block->count -= passed, block->index += passed, block->position += passed;
    block->keys += bytes, block->values += bytes;
    block->key_scales += passed, block->value_factors += passed;
    if (!block->count) return false;
    i64 first = block->position[0], last = block->position[block->count - 1];
    return last < earliest + ahead && latest - window < first;
}

static void restrict_band(const struct plan *plan, const struct columns *columns,
                          const struct band *band, const struct block *block) {
    for (int v = 0; v < band->vectors; v++) {
        ints position = (ints)load(columns->position + band->first + v * LANES);
        floats slope = load(columns->slope + band->first + v * LANES);
        for (i64 key = 0; key < block->count; key++) {
            floats *scores = band->scores + key * band->vectors + v;
            *scores = restrict_scores(plan, *scores, position - block->position[key], slope);
        }
    }
}

// Turns scores into weights, and finds the factors by which earlier weights shrink. Integer weights
// count from the block's own top score, or all that are far below a sink's would round to nothing.
INLINE void weigh(struct columns *columns, struct band *band, const int vectors,
                  const struct block *block, const enum format format) {
    floats *scores = band->scores, *top = (floats *)(columns->top + band->first);
    floats *total = (floats *)(columns->total + band->first);
    i64 count = block->count;
    // Even and odd keys are searched side by side, to halve the chain of comparisons.
    floats most[2 * TILE_VECTORS], sums[TILE_VECTORS];
    FOR_UNROLLED (int v = 0; v < vectors; v++) {
        most[v] = most[vectors + v] = format == SHORTS ? splat(LOWEST_SCORE) : top[v];
        sums[v] = splat(0);
        if (count % 2) scores[count * vectors + v] = splat(-INFINITY);
    }
    for (i64 key = 0; key < count; key += 2) {
        FOR_UNROLLED (int i = 0; i < 2 * vectors; i++) {
            most[i] = maximum(scores[key * vectors + i], most[i]);
        }
    }
    FOR_UNROLLED (int v = 0; v < vectors; v++) most[v] = maximum(most[v], most[vectors + v]);

    const float *factors = block->value_factors;
    for (i64 key = 0; key < count; key += 2) {
        FOR_UNROLLED (int v = 0; v < vectors; v++) {
            floats *even = scores + key * vectors + v, *odd = even + vectors;
            if (format == PAIRS) {
                // The total is of the weights as they are used, so that their truncation cancels.
                words weights = truncated_pairs(rough_power_of_two(*even - most[v]),
                                                rough_power_of_two(*odd - most[v]));
                sums[v] += (floats)(weights << 16) + (floats)(weights & 0xffff0000);
                scores[key / 2 * vectors + v] = (floats)weights;
                continue;
            }
            floats first = power_of_two(*even - most[v]), second = power_of_two(*odd - most[v]);
            sums[v] += first + second;
            if (format == SHORTS) {
                words weights = rounded_pairs(first * factors[key], second * factors[key + 1]);
                scores[key / 2 * vectors + v] = (floats)weights;
            } else {
                *even = first, *odd = second;
            }
        }
    }
    FOR_UNROLLED (int v = 0; v < vectors; v++) {
        floats highest = maximum(most[v], top[v]);
        floats gain = format == SHORTS ? power_of_two(most[v] - highest) : splat(1);
        band->decay[v] = power_of_two(top[v] - highest), band->units[v] = gain * block->value_unit;
        total[v] = total[v] * band->decay[v] + sums[v] * gain;
        top[v] = highest;
    }
}

INLINE void weigh_in(struct columns *columns, struct band *band, const struct block *block,
                     const enum format format) {
    if (band->vectors == 2) weigh(columns, band, 2, block, format);
    else weigh(columns, band, TILE_VECTORS, block, format);
}

static void weigh_band(struct columns *columns, struct band *band, const struct block *block) {
    if (PAIRED && block->format == PAIRS) weigh_in(columns, band, block, PAIRS);
    else if (SHORT_PRODUCTS && block->format == SHORTS) weigh_in(columns, band, block, SHORTS);
    else weigh_in(columns, band, block, FLOAT32);
}

static void share_out(const struct columns *columns, const struct band *band,
                      const struct block *block) {
    floats top[TILE_VECTORS], scale[TILE_VECTORS];
    for (i64 i = 0, c = band->first; i < columns->band; i++, c++) {
        bool asks = c < columns->count && columns->total[c] > 0;
        top[i / LANES][i % LANES] = columns->top[c];
        scale[i / LANES][i % LANES] = asks ? 1 / columns->total[c] : 0;
    }
    for (i64 first = 0; first < block->count; first += LANES) {
        i64 count = smaller(LANES, block->count - first);
        floats shares[LANES] = {0};
        for (i64 key = 0; key < count; key++) {
            const floats *scores = band->scores + (first + key) * band->vectors;
            for (int v = 0; v < band->vectors; v++) {
                shares[key] += power_of_two(scores[v] - top[v]) * scale[v];
            }
        }
        floats sums = lane_sums(shares);
        for (i64 key = 0; key < count; key++)
            columns->drawn[block->index[first + key]] += sums[key];
    }
}

static void attend_band(const struct plan *plan, struct columns *columns, struct band *band,
                        struct block block) {
    bool unmasked = trim(plan, columns, band, &block);
    if (!block.count) return;
    const struct tile *shapes = tiles[block.format][band->vectors - 2];
    i64 dim = band->head_dim, width = columns->band;

    const float *queries = columns->queries + band->first * dim;
    band->key_scales = block.key_scales;
    if (block.format == SHORTS) memcpy(band->units, columns->unit + band->first, 4 * width);
    for (i64 key = 0, height; key < block.count; key += height) {
        height = next_tile_height(block.count - key);
        shapes[height].score(band, queries, block.keys, key);
    }
    if (plan->slopes || !unmasked) restrict_band(plan, columns, band, &block);
    for (i64 c = 0; columns->any_hidden && c < smaller(width, columns->count - band->first); c++) {
        const bool *hidden = columns->hidden[band->first + c];
        if (hidden) hide(columns->scores + c, width, hidden, &block);
    }

    if (columns->drawn) return share_out(columns, band, &block);
    weigh_band(columns, band, &block);
    floats *sums = (floats *)(columns->sums + band->first * dim);
    i64 depth = in_pairs(block.format) ? divide_up(block.count, 2) : block.count;
    for (i64 d = 0, height; d < dim; d += height) {
        height = next_tile_height(dim - d);
        shapes[height].add(band, sums + d * band->vectors, block.values + 4 * d, depth);
    }
}

void attend_many(const struct plan *plan, struct columns *columns, const struct block *block) {
    i64 dim = columns->head_dim, bands = divide_up(columns->count, columns->band);
    i64 steps = bands * block->count * (in_pairs(block->format) ? dim / 2 : dim);
    i64 step = divide_up(block->next_bytes * TILE_ROWS, steps);
    struct band band = {.vectors = columns->band / LANES,
                        .head_dim = dim,
                        .scores = (floats *)columns->scores,
                        .next_keys = {.address = block->next_keys, .step = step},
                        .next_values = {.address = block->next_values, .step = step}};
    for (; band.first < columns->count; band.first += columns->band) {
        attend_band(plan, columns, &band, *block);
    }
}
