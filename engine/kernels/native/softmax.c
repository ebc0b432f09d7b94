#include "softmax.h"

#ifndef LINES
#define LINES 2
#endif

// Adds ALiBi's penalty, and takes out keys that are ahead of a causal query or beyond the window.
INLINE floats restrict_scores(const struct plan *plan, floats scores, ints behind, floats slope) {
    int32_t window = plan->window, ahead = plan->causal ? 1 : window;
    scores -= slope * magnitude(__builtin_convertvector(behind, floats));
    return choose((behind < window) & (behind > -ahead), scores, splat(-INFINITY));
}

static void hide(float *scores, i64 stride, const bool *hidden, const struct block *block) {
    static const float penalty[] = {0, -INFINITY};
    for (i64 key = 0; key < block->count; key++) {
        scores[key * stride] += penalty[hidden[block->index[key]]];
    }
}

INLINE void score_tile(floats scores[][2], const int rows, const float *keys, i64 dim,
                       const float *queries, struct lookahead *ahead) {
    floats sums[TILE_ROWS][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
    multiply_tile(sums, rows, dim, keys, dim, 1, queries, FLOAT32, ahead);
    UNROLLED for (int r = 0; r < rows; r++) scores[r][0] = sums[r][0], scores[r][1] = sums[r][1];
}

INLINE void value_tile(floats result[][2], const int rows, const float *values, i64 dim, i64 keys,
                       const void *weights, const floats decay[2], struct lookahead *ahead) {
    floats sums[TILE_ROWS][2];
    UNROLLED for (int r = 0; r < rows; r++) {
        sums[r][0] = result[r][0] * decay[0], sums[r][1] = result[r][1] * decay[1];
    }
    multiply_tile(sums, rows, keys, values, 1, dim, weights, FLOAT32, ahead);
    UNROLLED for (int r = 0; r < rows; r++) result[r][0] = sums[r][0], result[r][1] = sums[r][1];
}

static __attribute__((noinline)) void score_panel(floats scores[][2], const float *keys, i64 count,
                                                  i64 dim, const float *queries,
                                                  struct lookahead *ahead) {
    for (i64 key = 0, height; key < count; key += height) {
        switch (height = next_tile_height(count - key)) {
#define SCORE(n) \
    case n: score_tile(scores + key, n, keys + key * dim, dim, queries, ahead); break;
            FOR_TILE_HEIGHTS(SCORE)
        }
    }
}

static __attribute__((noinline)) void value_panel(floats sums[][2], const float *values, i64 count,
                                                  i64 dim, const void *weights,
                                                  const floats decay[2], struct lookahead *ahead) {
    for (i64 d = 0, height; d < dim; d += height) {
        switch (height = next_tile_height(dim - d)) {
#define VALUE(n) \
    case n: value_tile(sums + d, n, values + d, dim, count, weights, decay, ahead); break;
            FOR_TILE_HEIGHTS(VALUE)
        }
    }
}

// Turns a panel's scores into weights, and gives the factor by which earlier weights shrink.
static void weigh_panel(floats scores[][2], i64 count, floats top[2], floats total[2],
                        floats decay[2]) {
    floats highest[2] = {top[0], top[1]}, sum[2] = {splat(0), splat(0)};
    for (i64 key = 0; key < count; key++) {
        UNROLLED for (int h = 0; h < 2; h++) highest[h] = maximum(scores[key][h], highest[h]);
    }
    for (i64 key = 0; key < count; key++) {
        UNROLLED for (int h = 0; h < 2; h++) {
            sum[h] += scores[key][h] = power_of_two(scores[key][h] - highest[h]);
        }
    }
    for (int h = 0; h < 2; h++) {
        decay[h] = power_of_two(top[h] - highest[h]);
        total[h] = total[h] * decay[h] + sum[h];
        top[h] = highest[h];
    }
}

void attend_many(const struct plan *plan, struct columns *columns, const struct block *block) {
    i64 dim = columns->head_dim, panels = divide_up(columns->count, PANEL);
    i64 step = divide_up(block->next_bytes * TILE_ROWS, panels * block->count * dim);
    struct lookahead next_keys = {block->next_keys, step}, next_values = {block->next_values, step};
    floats(*scores)[2] = (void *)columns->scores;
    for (i64 first = 0; first < columns->count; first += PANEL) {
        const int32_t *position = columns->position + first;
        i64 earliest = position[0], latest = position[0];
        for (int c = 1; c < PANEL; c++) {
            earliest = smaller(earliest, position[c]), latest = larger(latest, position[c]);
        }
        i64 window = plan->window, ahead = plan->causal ? 1 : window;
        struct block seen = *block;
        while (seen.count && seen.position[seen.count - 1] >= latest + ahead) seen.count--;
        while (seen.count && *seen.position <= earliest - window) {
            seen.count--, seen.index++, seen.position++, seen.keys += dim, seen.values += dim;
        }
        if (!seen.count) continue;

        score_panel(scores, seen.keys, seen.count, dim, columns->queries + first * dim, &next_keys);
        if (plan->slopes || seen.position[seen.count - 1] >= earliest + ahead ||
            *seen.position <= latest - window) {
            for (i64 i = 0; i < 2 * seen.count; i++) {
                i64 key = i / 2, half = i % 2;
                ints behind = (ints)load(position + half * LANES) - seen.position[key];
                floats slope = load(columns->slope + first + half * LANES);
                scores[key][half] = restrict_scores(plan, scores[key][half], behind, slope);
            }
        }
        for (i64 c = first; columns->any_hidden && c < smaller(first + PANEL, columns->count); c++) {
            if (columns->hidden[c]) hide(columns->scores + c - first, PANEL, columns->hidden[c], &seen);
        }
        floats decay[2];
        weigh_panel(scores, seen.count, (floats *)(columns->top + first),
                    (floats *)(columns->total + first), decay);
        value_panel((void *)(columns->sums + first * dim), seen.values, seen.count, dim, scores,
                    decay, &next_values);
    }
}

// One query's scores for LANES keys.
INLINE floats score_keys(const floats *query, const float *keys, i64 dim, struct lookahead *ahead) {
    floats sums[LANES];
    UNROLLED for (int key = 0; key < LANES; key++) sums[key] = splat(0);
    for (i64 d = 0; d < dim; d += LANES, query++) {
        UNROLLED for (int line = 0; line < LINES; line++) look_ahead(ahead);
        UNROLLED for (int key = 0; key < LANES; key++) sums[key] += *query * load(keys + key * dim + d);
    }
    return lane_sums(sums);
}

INLINE void add_values(floats *result, const int vectors, const float *values, i64 dim, i64 count,
                       const float *weights, float decay, struct lookahead *ahead) {
    floats sums[8];
    UNROLLED for (int v = 0; v < vectors; v++) sums[v] = result[v] * decay;
    for (i64 key = 0; key < count; key++, values += dim) {
        UNROLLED for (int line = 0; line < LINES; line++) look_ahead(ahead);
        UNROLLED for (int v = 0; v < vectors; v++) sums[v] += weights[key] * load(values + v * LANES);
    }
    UNROLLED for (int v = 0; v < vectors; v++) result[v] = sums[v];
}

// The block's keys and positions must be readable up to a whole number of vectors.
void attend_few(const struct plan *plan, struct columns *columns, const struct block *block) {
    i64 dim = columns->head_dim, count = block->count, vectors = divide_up(count, LANES);
    i64 turns = LINES * columns->count * count;
    struct lookahead next_keys = {block->next_keys, divide_up(block->next_bytes * LANES * LANES, turns * dim)};
    struct lookahead next_values = {block->next_values, divide_up(block->next_bytes, turns * divide_up(dim, 8 * LANES))};
    floats *scores = (floats *)columns->scores;
    for (i64 c = 0; c < columns->count; c++) {
        const floats *query = (const floats *)(columns->queries + c * dim);
        for (i64 v = 0; v < vectors; v++) {
            floats raw = score_keys(query, block->keys + v * LANES * dim, dim, &next_keys);
            ints behind = columns->position[c] - (ints)load(block->position + v * LANES);
            scores[v] = restrict_scores(plan, raw, behind, splat(columns->slope[c]));
        }
        for (i64 key = count; key < vectors * LANES; key++) columns->scores[key] = -INFINITY;
        if (columns->hidden[c]) hide(columns->scores, 1, columns->hidden[c], block);

        floats highest = splat(columns->top[c]), sum = splat(0);
        for (i64 v = 0; v < vectors; v++) highest = maximum(scores[v], highest);
        float top = lane_maximum(highest), decay = power_of_two(splat(columns->top[c] - top))[0];
        for (i64 v = 0; v < vectors; v++) sum += scores[v] = power_of_two(scores[v] - top);
        columns->top[c] = top;
        columns->total[c] = columns->total[c] * decay + lane_sum(sum);

        i64 d = 0;
        UNROLLED for (int width = 8; width >= 1; width /= 2) {
            for (; d + width * LANES <= dim; d += width * LANES) {
                add_values((floats *)(columns->sums + c * dim + d), width, block->values + d, dim,
                           count, columns->scores, decay, &next_values);
            }
        }
    }
}
