// Prefill and stacked decoding. Columns lie along the lanes and keys and values are broadcast, so
// nothing is transposed, and the softmax needs no sums across lanes.
#include "softmax.h"

#define DEFINE(rows)                                                                              \
    static void score_##rows(floats scores[][2], const float *keys, i64 dim, const void *queries, \
                             struct lookahead *next) {                                            \
        struct lookahead ahead = {.address = next->address, .step = next->step};                  \
        tile_product(scores, rows, 1, dim, (struct scalars){keys, dim, 1},                        \
                     (struct panels){queries, 0, 4 * PANEL}, FLOAT32, &ahead);                    \
        next->address = ahead.address;                                                            \
    }                                                                                             \
    static void add_##rows(floats result[][2], const float *values, i64 dim, i64 keys,            \
                           const void *weights, const floats decay[2], struct lookahead *next) {  \
        add_values(result, rows, values, dim, keys, weights, decay, next);                        \
    }

INLINE void add_values(floats result[][2], const int rows, const float *values, i64 dim, i64 keys,
                       const void *weights, const floats decay[2], struct lookahead *next) {
    floats sums[TILE_ROWS][2];
    struct lookahead ahead = {.address = next->address, .step = next->step};
    FOR_UNROLLED (int r = 0; r < rows; r++) {
        sums[r][0] = result[r][0] * decay[0], sums[r][1] = result[r][1] * decay[1];
    }
    multiply_tile(sums, rows, 1, keys, (struct scalars){values, 1, dim},
                  (struct panels){weights, 0, 4 * PANEL}, FLOAT32, &ahead);
    FOR_UNROLLED (int r = 0; r < rows; r++) result[r][0] = sums[r][0], result[r][1] = sums[r][1];
    next->address = ahead.address;
}

FOR_TILE_HEIGHTS(DEFINE)
#define LIST(rows) [rows] = {score_##rows, add_##rows},
static const struct {
    __typeof__(score_1) *score;
    __typeof__(add_1) *add;
} tiles[] = {FOR_TILE_HEIGHTS(LIST)};

// Narrows a block to the keys in reach of a panel's queries. Returns whether all reach all.
static bool trim(const struct plan *plan, const int32_t *position, struct block *block, i64 dim) {
    int32_t earliest = position[0], latest = position[0];
    for (int c = 0; c < PANEL; c++) {
        earliest = position[c] < earliest ? position[c] : earliest;
        latest = position[c] > latest ? position[c] : latest;
    }
    i64 window = plan->window, ahead = plan->causal ? 1 : window;
    while (block->count && block->position[block->count - 1] >= latest + ahead) block->count--;
    for (; block->count && *block->position <= earliest - window; block->count--) {
        block->index++, block->position++, block->keys += 4 * dim, block->values += 4 * dim;
    }
    return block->count && block->position[block->count - 1] < earliest + ahead &&
           *block->position > latest - window;
}

static void restrict_panel(const struct plan *plan, const struct columns *columns, i64 first,
                           const struct block *block) {
    floats(*scores)[2] = (void *)columns->scores;
    for (int h = 0; h < 2; h++) {
        ints position = (ints)load(columns->position + first + h * LANES);
        floats slope = load(columns->slope + first + h * LANES);
        for (i64 key = 0; key < block->count; key++) {
            ints behind = position - block->position[key];
            scores[key][h] = restrict_scores(plan, scores[key][h], behind, slope);
        }
    }
}

// Turns a panel's scores into weights, and gives the factor by which earlier weights shrink.
static void weigh_panel(floats scores[][2], i64 count, floats top[2], floats total[2],
                        floats decay[2]) {
    // The block's two ends are searched side by side, to halve the chain of comparisons.
    floats highest[2] = {top[0], top[1]}, from_end[2] = {top[0], top[1]};
    for (i64 key = 0; 2 * key < count; key++) {
        FOR_UNROLLED (int h = 0; h < 2; h++) {
            highest[h] = maximum(scores[key][h], highest[h]);
            from_end[h] = maximum(scores[count - 1 - key][h], from_end[h]);
        }
    }
    for (int h = 0; h < 2; h++) {
        floats most = maximum(highest[h], from_end[h]), sum = splat(0);
        for (i64 key = 0; key < count; key++) {
            sum += scores[key][h] = power_of_two(scores[key][h] - most);
        }
        decay[h] = power_of_two(top[h] - most);
        total[h] = total[h] * decay[h] + sum;
        top[h] = most;
    }
}

void attend_many(const struct plan *plan, struct columns *columns, const struct block *block) {
    i64 dim = columns->head_dim, panels = divide_up(columns->count, PANEL);
    i64 step = divide_up(block->next_bytes * TILE_ROWS, panels * block->count * dim);
    struct lookahead next_keys = {.address = block->next_keys, .step = step};
    struct lookahead next_values = {.address = block->next_values, .step = step};
    floats(*scores)[2] = (void *)columns->scores;
    for (i64 first = 0; first < columns->count; first += PANEL) {
        struct block seen = *block;
        bool unmasked = trim(plan, columns->position + first, &seen, dim);
        if (!seen.count) continue;

        const float *keys = (const float *)seen.keys, *queries = columns->queries + first * dim;
        for (i64 key = 0, height; key < seen.count; key += height) {
            height = next_tile_height(seen.count - key);
            tiles[height].score(scores + key, keys + key * dim, dim, queries, &next_keys);
        }
        if (plan->slopes || !unmasked) restrict_panel(plan, columns, first, &seen);
        for (i64 c = 0; columns->any_hidden && c < smaller(PANEL, columns->count - first); c++) {
            const bool *hidden = columns->hidden[first + c];
            if (hidden) hide(columns->scores + c, PANEL, hidden, &seen);
        }

        floats decay[2], (*sums)[2] = (void *)(columns->sums + first * dim);
        weigh_panel(scores, seen.count, (floats *)(columns->top + first),
                    (floats *)(columns->total + first), decay);
        const float *values = (const float *)seen.values;
        for (i64 d = 0, height; d < dim; d += height) {
            height = next_tile_height(dim - d);
            tiles[height].add(sums + d, values + d, dim, seen.count, scores, decay, &next_values);
        }
    }
}
