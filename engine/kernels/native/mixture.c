// A visit is one row's to one of its experts. Visits are sorted by expert, so that each chosen
// expert's weights are read once, and no other's at all.
#include "mixture.h"

#include <stdlib.h>

struct mixing {
    float *scores;   // [rows][count]
    float *weights;  // [visits]
    i64 *choices;    // [visits]: each one's expert
    i64 *places;     // [visits]: each one's row of `states` and `inner`
    struct group *groups;
    i64 *group_count;
    float *states;  // [visits][width]: the experts' inputs, and then their results
    float *inner;   // [visits][size]
};

static struct mixing lay_out(const struct mixture *mixture, i64 rows, struct arena *arena) {
    i64 visits = rows * mixture->chosen;
    struct mixing mixing;
    mixing.scores = take(arena, rows * mixture->count);
    mixing.weights = take(arena, visits);
    mixing.choices = take(arena, 2 * visits);
    mixing.places = take(arena, 2 * visits);
    mixing.groups = take(arena, mixture->count * sizeof(struct group) / 4);
    mixing.group_count = take(arena, 2);
    mixing.states = take(arena, visits * mixture->router.inputs);
    mixing.inner = take(arena, visits * mixture->downs->inputs);
    return mixing;
}

EXPORT i64 affix_mixture_bytes(const struct mixture *mixture, i64 rows) {
    struct arena arena = {0};
    lay_out(mixture, rows, &arena);
    return arena.used;
}

i64 mixture_scratch_bytes(const struct mixture *mixture, i64 rows) {
    i64 bytes = larger(linear_scratch_bytes(&mixture->router, rows), 8 * mixture->count);
    for (i64 expert = 0; expert < mixture->count; expert++) {
        bytes = larger(bytes, linear_scratch_bytes(mixture->ups + expert, rows));
        bytes = larger(bytes, linear_scratch_bytes(mixture->downs + expert, rows));
    }
    return bytes;
}

// The first of the greatest, and always one of them even if they are not numbers.
static i64 best_of(const float *values, i64 count) {
    i64 best = 0;
    for (i64 i = 1; i < count; i++) best = values[i] > values[best] ? i : best;
    return best;
}

static void score(const struct mixture *mixture, float *logits) {
    i64 count = mixture->count;
    if (mixture->sigmoid) {
        for (i64 i = 0; i < count; i++) logits[i] = 1 / (1 + expf(-logits[i]));
        return;
    }
    float top = logits[best_of(logits, count)], total = 0;
    for (i64 i = 0; i < count; i++) total += logits[i] = expf(logits[i] - top);
    for (i64 i = 0; i < count; i++) logits[i] /= total;
}

static void bar_weaker_groups(const struct mixture *mixture, float *merits, float *totals) {
    i64 size = mixture->count / mixture->groups;
    for (i64 group = 0; group < mixture->groups; group++) {
        float *own = merits + group * size, *best = own + best_of(own, size), first = *best;
        *best = -INFINITY;
        totals[group] = first + own[best_of(own, size)];
        *best = first;
    }
    for (i64 n = 0; n < mixture->chosen_groups; n++) {
        totals[best_of(totals, mixture->groups)] = -INFINITY;
    }
    for (i64 i = 0; i < mixture->count; i++) {
        if (totals[i / size] != -INFINITY) merits[i] = -INFINITY;
    }
}

static void choose_experts(const struct mixture *mixture, const struct mixing *mixing, i64 row,
                           float *merits) {
    i64 count = mixture->count, *choices = mixing->choices + row * mixture->chosen;
    float *scores = mixing->scores + row * count, total = 1e-20f;
    score(mixture, scores);
    for (i64 i = 0; i < count; i++) merits[i] = scores[i] + (mixture->bias ? mixture->bias[i] : 0);
    if (mixture->chosen_groups < mixture->groups) bar_weaker_groups(mixture, merits, merits + count);
    for (i64 n = 0; n < mixture->chosen; n++) {
        choices[n] = best_of(merits, count);
        merits[choices[n]] = -INFINITY;
        total += scores[choices[n]];
    }
    float factor = mixture->scale / (mixture->renormalized ? total : 1);
    for (i64 n = 0; n < mixture->chosen; n++) {
        float gain = mixture->gains ? mixture->gains[choices[n]] : 1;
        mixing->weights[row * mixture->chosen + n] = scores[choices[n]] * factor * gain;
    }
}

static int more_rows_first(const void *first, const void *second) {
    return ((const struct group *)second)->rows - ((const struct group *)first)->rows;
}

// The largest groups come first, so that the threads finish together.
static void sort_visits(const struct mixture *mixture, const struct mixing *mixing, i64 visits) {
    struct group *groups = mixing->groups;
    i64 used = 0;
    for (i64 expert = 0; expert < mixture->count; expert++) groups[expert] = (struct group){expert};
    for (i64 v = 0; v < visits; v++) mixing->places[v] = groups[mixing->choices[v]].rows++;
    for (i64 expert = 1; expert < mixture->count; expert++) {
        groups[expert].first_row = groups[expert - 1].first_row + groups[expert - 1].rows;
    }
    for (i64 v = 0; v < visits; v++) mixing->places[v] += groups[mixing->choices[v]].first_row;
    for (i64 expert = 0; expert < mixture->count; expert++) {
        if (groups[expert].rows) groups[used++] = groups[expert];
    }
    qsort(groups, used, sizeof *groups, more_rows_first);
    *mixing->group_count = used;
}

void apply_mixture(struct worker *worker, const struct mixture *mixture, const float *x,
                   const float *routed, float *y, i64 rows, bool add, char *memory) {
    struct mixing mixing = lay_out(mixture, rows, &(struct arena){memory});
    i64 width = mixture->router.inputs, chosen = mixture->chosen;
    apply_linear(worker, &mixture->router, routed, mixing.scores, rows, false);
    FOR_ROWS (row, worker, rows) choose_experts(mixture, &mixing, row, worker->scratch);
    FOR_TASKS (task, worker, 1) sort_visits(mixture, &mixing, rows * chosen);
    FOR_ROWS (visit, worker, rows * chosen) {
        float *input = mixing.states + mixing.places[visit] * width;
        memcpy(input, x + visit / chosen * width, width * sizeof(float));
    }
    i64 count = *mixing.group_count;
    apply_grouped(worker, mixture->ups, mixing.groups, count, mixing.states, mixing.inner);
    apply_grouped(worker, mixture->downs, mixing.groups, count, mixing.inner, mixing.states);
    // In the order of each row's own choices, so that its result doesn't depend on the batch.
    FOR_ROWS (row, worker, rows) {
        float *restrict sum = y + row * width;
        if (!add) memset(sum, 0, width * sizeof(float));
        for (i64 visit = row * chosen; visit < (row + 1) * chosen; visit++) {
            const float *result = mixing.states + mixing.places[visit] * width;
            for (i64 i = 0; i < width; i++) sum[i] += mixing.weights[visit] * result[i];
        }
    }
}
