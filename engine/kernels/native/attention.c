// Flash attention over a read map. Each job and KV head is a task that leaves partial results,
// which are merged in a fixed order, so that no result depends on which thread ran what.
#include "attention.h"

#include "columns.h"
#include "staging.h"

// The most columns that `attend_few` is quicker for. Pairs speed up only `attend_many`.
#define MOST_FEW(pairs) ((pairs) ? 8 : LANES + 1)

// A column's runs so far: the mean of their `moved` by its softmax, and how that softmax stood.
struct tally {
    float moved, top, total;
};

struct task {
    struct columns columns;
    struct block block;
    struct copies copies[2];
    float *rows;  // [columns][head_dim]: queries on their way in, and sums on their way out
    float *turn;  // [head_dim]
    struct tally *tallies;
};

static struct task lay_out(const struct attention *call, struct arena *arena) {
    i64 group = call->heads / call->kv_heads, dim = call->head_dim;
    i64 width = round_up(call->plan->most_job_rows * group, PANEL);
    i64 int8_words = BLOCK_KEYS * row_bytes(dim, INT8) / 4;
    return (struct task){
        .columns = {.head_dim = dim,
                    .queries = take(arena, width * dim),
                    .sums = take(arena, width * dim),
                    .top = take(arena, width),
                    .total = take(arena, width),
                    .slope = take(arena, width),
                    .unit = take(arena, width),
                    .position = take(arena, width),
                    .hidden = take(arena, 2 * width),
                    .scores = take(arena, BLOCK_KEYS * TILE_VECTORS * LANES)},
        .block = {.key_scales = take(arena, BLOCK_KEYS + LANES),
                  .value_factors = take(arena, BLOCK_KEYS + LANES),
                  .index = take(arena, BLOCK_KEYS),
                  .position = take(arena, BLOCK_KEYS)},
        .copies = {{take(arena, BLOCK_KEYS * dim), take(arena, int8_words)},
                   {take(arena, BLOCK_KEYS * dim), take(arena, int8_words)}},
        .rows = take(arena, width * dim),
        .turn = take(arena, dim),
        .tallies = take(arena, width * sizeof(struct tally) / 4),
    };
}

i64 attention_scratch_bytes(const struct attention *call) {
    struct arena arena = {0};
    lay_out(call, &arena);
    return arena.used;
}

// Scales a query, and turns it back by a run's shift.
INLINE void turn_query(float *restrict turned, const float *query, const float *turn, float scale,
                       i64 dim) {
    if (!turn) {
        for (i64 d = 0; d < dim; d++) turned[d] = query[d] * scale;
        return;
    }
    for (i64 d = 0, half = dim / 2; d < half; d++) {
        float cos = turn[d] * scale, sin = turn[half + d] * scale;
        turned[d] = query[d] * cos + query[half + d] * sin;
        turned[half + d] = query[half + d] * cos - query[d] * sin;
    }
}

// What a run's keys would be multiplied by, to move and correct them. It may be left in `room`.
static const float *turn_of(const struct attention *call, const struct part *part, i64 kv_head,
                            float *restrict room) {
    const struct plan *plan = call->plan;
    i64 dim = call->head_dim, half = dim / 2;
    if (part->turn < 0) return NULL;
    const float *turn = plan->turns ? plan->turns + part->turn * dim : NULL;
    if (!call->correction) return turn;
    const float *correction = call->correction + 2 * kv_head * dim;
    for (i64 d = 0; d < dim; d++) room[d] = (d < half) + plan->moved[part->turn] * correction[d];
    for (i64 d = 0; turn && d < half; d++) {
        float real = room[d], imaginary = room[half + d];
        room[d] = real * turn[d] - imaginary * turn[half + d];
        room[half + d] = real * turn[half + d] + imaginary * turn[d];
    }
    return room;
}

// After a run. The values' correction is linear in `moved`, so it is added once, at the end.
static void tally_run(const struct attention *call, struct task *task, const struct part *parts,
                      i64 readers) {
    i64 c = 0;
    for (const struct part *part = parts; part < parts + readers; part++) {
        float moved = part->turn < 0 ? 0 : call->plan->moved[part->turn];
        for (i64 end = c + part->rows * (call->heads / call->kv_heads); c < end; c++) {
            struct tally *tally = task->tallies + c;
            float top = task->columns.top[c], total = task->columns.total[c];
            if (!(total > 0)) continue;
            float decay = top == tally->top ? 1 : power_of_two(splat(tally->top - top))[0];
            tally->moved += (1 - tally->total * decay / total) * (moved - tally->moved);
            tally->top = top, tally->total = total;
        }
    }
}

// A lone reader's hidden keys are left out of its blocks, where arithmetic outweighs the copy.
INLINE bool skips_hidden(const struct task *task, i64 readers) {
    return readers == 1 && !task->columns.few;
}

// Points the columns at a run.
static void face_run(const struct attention *call, struct task *task, const struct part *parts,
                     i64 readers, i64 kv_head, bool reload) {
    const struct plan *plan = call->plan;
    struct columns *columns = &task->columns;
    i64 group = call->heads / call->kv_heads, dim = call->head_dim, c = 0;
    columns->any_hidden = false;
    for (const struct part *part = parts; part < parts + readers; part++) {
        const float *turn = reload ? turn_of(call, part, kv_head, task->turn) : NULL;
        const bool *hidden = skips_hidden(task, readers) ? NULL : part->hidden;
        columns->any_hidden |= hidden != NULL;
        for (i64 row = part->row; row < part->row + part->rows; row++) {
            for (i64 head = kv_head * group; head < (kv_head + 1) * group; head++, c++) {
                columns->position[c] = plan->positions[row] - part->position;
                columns->hidden[c] = hidden;
                columns->slope[c] = plan->slopes ? plan->slopes[head] * LOG2_E : 0;
                const float *query = call->queries + row * call->query_stride + head * dim;
                if (!reload) continue;
                turn_query(task->rows + c * dim, query, turn, plan->scale * LOG2_E, dim);
                if (call->format == INT4) hadamard(task->rows + c * dim, dim);
            }
        }
    }
    for (; c % columns->band; c++)
        columns->position[c] = columns->position[c - 1], columns->slope[c] = 0;
    if (reload) set_queries(columns, task->rows, task->block.format);
}

INLINE i64 position_of(const struct part *part, i64 key) {
    return part->positions ? part->positions[key] - part->position : key;
}

static i64 first_key_from(const struct part *part, i64 position) {
    i64 low = 0, high = part->length;
    while (low < high) {
        i64 middle = (low + high) / 2;
        if (position_of(part, middle) < position) low = middle + 1;
        else high = middle;
    }
    return low;
}

// Lists the next block's keys from `key` on, and returns where the one after it starts.
static i64 list_keys(struct block *block, const struct part *part, const bool *hidden, i64 key,
                     i64 end) {
    int32_t *restrict index = block->index, *restrict position = block->position;
    i64 count = 0;
    if (hidden || part->positions) {
        for (; key < end && count < BLOCK_KEYS; key++) {
            index[count] = key, position[count] = position_of(part, key);
            count += !(hidden && hidden[key]);
        }
    } else {
        for (int32_t i = 0; i < BLOCK_KEYS; i++) index[i] = position[i] = (int32_t)key + i;
        key += count = smaller(BLOCK_KEYS, end - key);
    }
    block->count = count;
    return key;
}

static void read_run(const struct attention *call, struct task *task, const struct part *part,
                     i64 readers, i64 kv_head, i64 key, i64 end) {
    const struct plan *plan = call->plan;
    struct columns *columns = &task->columns;
    struct block *block = &task->block;
    i64 earliest = INT32_MAX, latest = INT32_MIN;
    for (i64 c = 0; c < columns->count; c++) {
        earliest = smaller(earliest, columns->position[c]);
        latest = larger(latest, columns->position[c]);
    }
    key = larger(key, first_key_from(part, earliest - plan->window + 1));
    end = smaller(end, first_key_from(part, latest + (plan->causal ? 1 : plan->window)));
    i64 bytes = row_bytes(call->head_dim, call->format);
    i64 offset = kv_head * call->head_stride + part->slot * bytes;
    const char *keys = call->keys + offset, *values = call->values + offset;
    while (key < end) {
        i64 start = key;
        key = list_keys(block, part, skips_hidden(task, readers) ? part->hidden : NULL, key, end);
        if (!block->count) break;
        block->keys = keys, block->values = values;
        stage(block, task->copies, call->head_dim, call->format);
        block->next_keys = (uintptr_t)keys + key * bytes;
        block->next_values = (uintptr_t)values + key * bytes;
        block->next_bytes = smaller(key - start, end - key) * bytes;
        (columns->few ? attend_few : attend_many)(plan, columns, block);
    }
    if (call->correction) tally_run(call, task, part, readers);
}

static void start_columns(const struct attention *call, struct task *task, i64 count) {
    struct columns *columns = &task->columns;
    i64 dim = call->head_dim;
    columns->count = count, columns->band = band_for(count);
    bool pairs = PAIRED && call->format == BFLOAT16 && dim % 2 == 0;
    columns->few = count <= MOST_FEW(pairs) && dim % PANEL == 0 && !call->drawn;
    if (SHORT_PRODUCTS && is_quantized(call->format) && dim % PANEL == 0) {
        task->block.format = columns->few ? INT8 : SHORTS;
    } else if (columns->few && call->format == BFLOAT16) {
        task->block.format = BFLOAT16;
    } else {
        task->block.format = pairs ? PAIRS : FLOAT32;
    }
    i64 width = columns->few ? count : round_up(count, columns->band);
    memset(columns->sums, 0, width * dim * sizeof(float));
    for (i64 c = 0; c < width; c++) columns->top[c] = LOWEST_SCORE, columns->total[c] = 0;
    for (i64 c = 0; c < count; c++) task->tallies[c] = (struct tally){.top = LOWEST_SCORE};
}

INLINE i64 partial_count(const struct plan *plan, i64 row) {
    return plan->first_partial[row + 1] - plan->first_partial[row];
}

INLINE float sink_weight(const struct attention *call, i64 head, float top) {
    return call->sinks ? exp2f(call->sinks[head] * LOG2_E - top) : 0;
}

// Leaves each column's result for the merge, or in the output if its row is in no other job.
static void finish_job(const struct attention *call, struct task *task, const struct job *job,
                       i64 kv_head) {
    const struct plan *plan = call->plan;
    const struct columns *columns = &task->columns;
    const struct part *parts = plan->parts + job->first_part;
    const i64 *partial = plan->partial_of + job->first_row;
    i64 group = call->heads / call->kv_heads, dim = call->head_dim, c = 0;
    get_sums(columns, task->rows, task->block.format);
    for (const struct part *part = parts; part < parts + job->readers; part++) {
        for (i64 row = part->row; row < part->row + part->rows; row++, partial++) {
            for (i64 head = kv_head * group; head < (kv_head + 1) * group; head++, c++) {
                if (call->format == INT4) hadamard(task->rows + c * dim, dim);
                if (call->correction) {
                    const float *offset = call->correction + (2 * kv_head + 1) * dim;
                    float moved = task->tallies[c].moved * columns->total[c];
                    for (i64 d = 0; d < dim; d++) task->rows[c * dim + d] += moved * offset[d];
                }
                bool whole = partial_count(plan, row) == 1;
                float *restrict result =
                    whole ? call->output + (row * call->heads + head) * dim
                          : call->partials + (*partial * call->heads + head) * (dim + 2);
                float total = columns->total[c] + sink_weight(call, head, columns->top[c]);
                float scale = whole ? 1 / total : 1;
                for (i64 d = 0; d < dim; d++) result[d] = task->rows[c * dim + d] * scale;
                if (!whole) result[dim] = columns->top[c], result[dim + 1] = columns->total[c];
            }
        }
    }
}

// Takes a lone reader through its share of its runs.
static void read_runs(const struct attention *call, struct task *task, const struct job *job,
                      i64 kv_head, float *drawn) {
    const struct part *part = call->plan->parts + job->first_part, *loaded = NULL;
    for (i64 passed = 0; passed < job->end_key; passed += part++->length) {
        if (passed + part->length <= job->first_key) continue;
        task->columns.drawn = drawn ? drawn + passed : NULL;
        face_run(call, task, part, 1, kv_head, !loaded || loaded->turn != part->turn);
        read_run(call, task, loaded = part, 1, kv_head, job->first_key - passed,
                 job->end_key - passed);
    }
}

static void run_task(const struct attention *call, struct task *task, i64 index) {
    const struct job *job = call->plan->jobs + index / call->kv_heads;
    const struct part *parts = call->plan->parts + job->first_part;
    i64 kv_head = index % call->kv_heads;
    start_columns(call, task, job->rows * (call->heads / call->kv_heads));
    if (job->readers > 1) {
        face_run(call, task, parts, job->readers, kv_head, true);
        read_run(call, task, parts, job->readers, kv_head, job->first_key, job->end_key);
    } else {
        read_runs(call, task, job, kv_head, NULL);
    }
    if (call->drawn) read_runs(call, task, job, kv_head, call->drawn + index * job->end_key);
    else finish_job(call, task, job, kv_head);
}

static void merge(const struct attention *call, i64 row, i64 head) {
    i64 dim = call->head_dim, stride = call->heads * (dim + 2);
    const i64 *bounds = call->plan->first_partial + row;
    const float *partials = call->partials + bounds[0] * stride + head * (dim + 2);
    i64 end = (bounds[1] - bounds[0]) * stride;
    float *restrict output = call->output + (row * call->heads + head) * dim;
    float top = LOWEST_SCORE, total = 0;
    for (i64 at = 0; at < end; at += stride)
        top = partials[at + dim] > top ? partials[at + dim] : top;
    memset(output, 0, dim * sizeof(float));
    for (i64 at = 0; at < end; at += stride) {
        float weight = power_of_two(splat(partials[at + dim] - top))[0];
        total += weight * partials[at + dim + 1];
        for (i64 d = 0; d < dim; d++) output[d] += weight * partials[at + d];
    }
    total += sink_weight(call, head, top);
    for (i64 d = 0; d < dim; d++) output[d] *= 1 / total;
}

void attend(struct worker *worker, const struct attention *call) {
    const struct plan *plan = call->plan;
    struct task task = lay_out(call, &(struct arena){worker->scratch, 0});
    FOR_TASKS (i, worker, plan->job_count * call->kv_heads) run_task(call, &task, i);
    if (call->drawn) return;
    FOR_ROWS (row, worker, plan->rows) {
        if (partial_count(plan, row) == 1) continue;
        for (i64 head = 0; head < call->heads; head++) merge(call, row, head);
    }
}

static void work(struct worker *worker, const void *call) { attend(worker, call); }

EXPORT int affix_attend(const struct attention *call, int threads) {
    return run_team(work, call, threads, attention_scratch_bytes(call));
}
