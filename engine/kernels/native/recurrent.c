// A task takes some channels, or one head, through a chain of scans in order. Long scans go
// by chunks, in which all the work on the state is matrix products.
#include "recurrent.h"

#include "tile.h"

#define CHUNK PANEL
#define FEWEST_CHUNKED_ROWS 4
#define TASK_CHANNELS 256
#define UNIT_EPS 1e-6f
// Less is taken as nothing, which keeps denormals out of products.
#define FAINTEST 1e-20f

struct task {
    const struct recurrent *layer;
    i64 head;
    bool blank;  // The values count as zero, and there are no results.
    float *projected;
    const float *rates;
    float *panels;    // The state, as [value_dim / PANEL][key_dim][PANEL]
    float *asking;    // [rows][key_dim] of queries, and then as many keys
    float *crossed;   // [key_dim][CHUNK]: the keys
    float *values;    // [CHUNK][value_dim], and then the results
    floats *overlaps;  // [2 * CHUNK][2]: each of `asking` with each key, decayed in between
    floats *recalled;  // [2 * CHUNK][2]: each of `asking` with a panel of the state
    floats *added;     // [CHUNK][2]: what each key adds to that panel
    float *window;     // [taps][TASK_CHANNELS]: a ring of the convolution's last inputs
};

// How much of the state a token keeps, and how strongly it writes.
struct rate {
    float kept, strength;
};

INLINE i64 key_size(const struct recurrent *layer) { return layer->key_heads * layer->key_dim; }
INLINE i64 value_size(const struct recurrent *layer) { return layer->heads * layer->value_dim; }

INLINE i64 channels(const struct recurrent *layer) {
    return 2 * key_size(layer) + value_size(layer);
}

INLINE i64 row_size(const struct recurrent *layer) { return channels(layer) + value_size(layer); }
INLINE i64 tail_start(const struct recurrent *layer) { return layer->key_dim * value_size(layer); }

INLINE i64 state_size(const struct recurrent *layer) {
    return tail_start(layer) + (layer->taps - 1) * channels(layer);
}

static struct task lay_out(const struct recurrent *layer, struct arena *arena) {
    return (struct task){.layer = layer,
                         .panels = take(arena, layer->key_dim * layer->value_dim),
                         .asking = take(arena, 2 * CHUNK * layer->key_dim),
                         .crossed = take(arena, CHUNK * layer->key_dim),
                         .values = take(arena, CHUNK * layer->value_dim),
                         .overlaps = take(arena, 2 * CHUNK * PANEL),
                         .recalled = take(arena, 2 * CHUNK * PANEL),
                         .added = take(arena, CHUNK * PANEL),
                         .window = take(arena, layer->taps * TASK_CHANNELS)};
}

i64 recurrent_scratch_bytes(const struct recurrent *layer) {
    struct arena arena = {0};
    lay_out(layer, &arena);
    return arena.used;
}

INLINE void prefetch(const float *x, i64 count) {
    for (i64 i = 0; i < count; i += 16) __builtin_prefetch(x + i);
}

// Where the window keeps a scan's nth input, counting its source's from 0.
INLINE float *held(const struct task *task, i64 n) {
    return task->window + n % task->layer->taps * TASK_CHANNELS;
}

// Replaces `width` channels of a scan's nth row with their convolution's SiLU.
static void convolve(const struct task *task, float *restrict x, i64 n, i64 first, i64 width) {
    const struct recurrent *layer = task->layer;
    float sums[TASK_CHANNELS];
    memcpy(held(task, n + layer->taps - 1), x, width * sizeof(float));
    prefetch(x + 2 * row_size(layer), width);
    for (i64 c = 0; c < width; c++) sums[c] = layer->conv_bias ? layer->conv_bias[first + c] : 0;
    for (i64 tap = 0; tap < layer->taps; tap++) {
        const float *weights = layer->conv + tap * channels(layer) + first;
        const float *inputs = held(task, n + tap);
        for (i64 c = 0; c < width; c++) sums[c] += weights[c] * inputs[c];
    }
    apply_gates(x, sums, sums, width, false);
}

static void convolve_scan(const struct task *task, const struct scan *scan, float *states,
                          i64 first) {
    const struct recurrent *layer = task->layer;
    i64 width = smaller(TASK_CHANNELS, channels(layer) - first), bytes = width * sizeof(float);
    float *tails = states + tail_start(layer) + first;
    for (i64 tap = 0; tap < layer->taps - 1; tap++) {
        i64 at = scan->source * state_size(layer) + tap * channels(layer);
        if (scan->source < 0) memset(held(task, tap), 0, bytes);
        else memcpy(held(task, tap), tails + at, bytes);
    }
    for (i64 n = 0; n < scan->rows; n++) {
        float *row = task->projected + (scan->first + n) * row_size(layer);
        convolve(task, row + first, n, first, width);
    }
    for (i64 tap = 0; tap < layer->taps - 1; tap++) {
        i64 at = scan->target * state_size(layer) + tap * channels(layer);
        memcpy(tails + at, held(task, scan->rows + tap), bytes);
    }
}

static struct rate rate_of(const struct task *task, i64 row) {
    const struct recurrent *layer = task->layer;
    const float *rates = task->rates + row * layer->rates.stride + task->head;
    float x = rates[layer->delta_rule * layer->heads] + layer->step_bias[task->head];
    float step = x > 20 ? x : log1pf(expf(x)), kept = expf(step * layer->decay[task->head]);
    return (struct rate){kept > FAINTEST ? kept : 0,
                         layer->delta_rule ? 1 / (1 + expf(-rates[0])) : step};
}

struct head_row {
    float *query, *key, *value;
};

INLINE struct head_row head_row(const struct task *task, i64 row) {
    const struct recurrent *layer = task->layer;
    float *x = task->projected + row * row_size(layer);
    float *query = x + task->head / (layer->heads / layer->key_heads) * layer->key_dim;
    return (struct head_row){query, query + key_size(layer),
                             x + 2 * key_size(layer) + task->head * layer->value_dim};
}

// Copies a row's query and key, and returns where its value lies.
static float *fetch_row(const struct task *task, i64 row, float *query, float *key) {
    i64 dim = task->layer->key_dim;
    struct head_row own = head_row(task, row), later = head_row(task, row + 4);
    // Rows lie pages apart, so no hardware fetches them ahead.
    prefetch(later.query, dim), prefetch(later.key, dim);
    prefetch(later.value, task->layer->value_dim);
    for (int is_key = 0; is_key < 2; is_key++) {
        const float *from = is_key ? own.key : own.query;
        float *restrict to = is_key ? key : query, scale = 1;
        if (task->layer->delta_rule) {
            scale /= sqrtf((sum_of_powers(from, dim, 0, true) + UNIT_EPS) * (is_key ? 1 : dim));
        }
        for (i64 d = 0; d < dim; d++) to[d] = from[d] * scale;
    }
    return own.value;
}

// recalled = key * state, read at four places at once, which draws more from memory.
static void recall(float *restrict recalled, const float *key, const float *state, i64 keys,
                   i64 dim) {
    i64 apart = keys / 4;
    for (i64 k = 0; k < apart; k++) {
        const float *own = key + k, *row = state + k * dim;
        for (int part = 0; part < 4; part++) prefetch(row + (part * apart + 2) * dim, dim);
        for (i64 d = 0; d < dim; d++) {
            FOR_UNROLLED (int part = 0; part < 4; part++) {
                recalled[d] += own[part * apart] * row[part * apart * dim + d];
            }
        }
    }
    for (i64 k = 4 * apart; k < keys; k++) {
        for (i64 d = 0; d < dim; d++) recalled[d] += key[k] * state[k * dim + d];
    }
}

// One token, at the speed of memory. `before` and `after` may be one state.
static void step(const struct task *task, i64 row, const float *before, float *after) {
    const struct recurrent *layer = task->layer;
    i64 keys = layer->key_dim, dim = layer->value_dim;
    float *query = task->asking, *key = query + keys;
    float *restrict y = fetch_row(task, row, query, key), *restrict added = task->values;
    if (task->blank) y = memset(task->values + dim, 0, dim * sizeof(float));
    struct rate rate = rate_of(task, row);
    memset(added, 0, dim * sizeof(float));
    if (layer->delta_rule) recall(added, key, before, keys, dim);
    float skip = layer->skip ? layer->skip[task->head] : 0;
    for (i64 d = 0; d < dim; d++) {
        added[d] = rate.strength * (y[d] - rate.kept * added[d]);
        y[d] *= skip;
    }
    for (i64 k = 0; k < keys; k++, before += dim, after += dim) {
        float writes = key[k], reads = query[k];
        i64 d = 0;
        for (; d + LANES <= dim; d += LANES) {
            floats next = rate.kept * load(before + d) + writes * load(added + d);
            store(after + d, next);
            store(y + d, load(y + d) + reads * next);
        }
        for (; d < dim; d++) y[d] += reads * (after[d] = rate.kept * before[d] + writes * added[d]);
    }
}

#define DEFINE(rows)                                                                         \
    static void tile_##rows(floats *result, float kept, struct scalars a, const void *panel, \
                            i64 depth) {                                                     \
        floats sums[TILE_SUMS];                                                              \
        FOR_UNROLLED (int i = 0; i < 2 * rows; i++) {                                        \
            sums[i] = kept ? result[i] * kept : splat(0);                                    \
        }                                                                                    \
        struct panels b = {panel, 0, 4 * PANEL};                                             \
        multiply_tile(sums, rows, 2, depth, a, b, FLOAT32, NULL);                            \
        FOR_UNROLLED (int i = 0; i < 2 * rows; i++) result[i] = sums[i];                     \
    }
#define LIST(rows) [rows] = tile_##rows,

FOR_TILE_HEIGHTS(DEFINE)
static __typeof__(tile_1) *const tiles[] = {FOR_TILE_HEIGHTS(LIST)};

// result[rows][PANEL] = kept * result + a[rows][depth] * panel[depth][PANEL]
static void multiply(void *result, float kept, i64 rows, struct scalars a, const void *panel,
                     i64 depth) {
    for (i64 row = 0, height; row < rows; row += height) {
        height = next_tile_height(rows - row);
        struct scalars own = {(const float *)a.data + row * a.row, a.row, a.depth};
        tiles[height]((floats *)result + 2 * row, kept, own, panel, depth);
    }
}

static void advance_chunk(const struct task *task, i64 first, i64 rows) {
    const struct recurrent *layer = task->layer;
    i64 depth = layer->key_dim, dim = layer->value_dim, asked = rows << layer->delta_rule;
    float *keys = task->asking + rows * depth, *results[CHUNK];
    struct scalars asking = {task->asking, depth, 1};
    floats *overlaps = task->overlaps, *recalled = task->recalled, *added = task->added;
    for (i64 i = 0; i < rows; i++) {
        results[i] = fetch_row(task, first + i, task->asking + i * depth, keys + i * depth);
        memcpy(task->values + i * dim, results[i], dim * sizeof(float));
    }
    if (task->blank) memset(task->values, 0, rows * dim * sizeof(float));
    if (rows < CHUNK) memset(task->crossed, 0, depth * CHUNK * sizeof(float));
    transpose(task->crossed, CHUNK, keys, depth, rows, depth);
    multiply(overlaps, 0, asked, asking, task->crossed, depth);

    // By row i, `kept[i]` is left of the state, and `left[j]` of what row j added.
    float kept[CHUNK], strengths[CHUNK], left[CHUNK] = {0};
    for (i64 i = 0; i < rows; i++) {
        struct rate rate = rate_of(task, first + i);
        kept[i] = i ? kept[i - 1] * rate.kept : rate.kept, strengths[i] = rate.strength;
        kept[i] *= kept[i] > FAINTEST;
        for (int j = 0; j < CHUNK; j++) left[j] *= left[j] * rate.kept > FAINTEST ? rate.kept : 0;
        left[i] = 1;
        for (i64 own = i; own < asked; own += rows) {
            overlaps[2 * own] *= load(left), overlaps[2 * own + 1] *= load(left + LANES);
        }
    }

    float skip = layer->skip ? layer->skip[task->head] : 0;
    for (i64 d = 0; d < dim; d += PANEL) {
        float *panel = task->panels + d * depth;
        multiply(recalled, 0, asked, asking, panel, depth);
        for (i64 i = 0; i < rows; i++) {
            const float *value = task->values + i * dim + d;
            floats own[2] = {load(value), load(value + LANES)};
            for (int v = 0; v < 2; v++) {
                recalled[2 * i + v] = recalled[2 * i + v] * kept[i] + skip * own[v];
            }
            if (layer->delta_rule) {
                const float *earlier = (const float *)(overlaps + 2 * (rows + i));
                for (int v = 0; v < 2; v++) own[v] -= kept[i] * recalled[2 * (rows + i) + v];
                for (i64 j = 0; j < i; j++) {
                    own[0] -= earlier[j] * added[2 * j], own[1] -= earlier[j] * added[2 * j + 1];
                }
            }
            added[2 * i] = own[0] * strengths[i], added[2 * i + 1] = own[1] * strengths[i];
        }
        multiply(recalled, 1, rows, (struct scalars){overlaps, CHUNK, 1}, added, rows);
        for (i64 i = 0; i < 2 * rows; i++) {
            store(task->values + i / 2 * dim + d + i % 2 * LANES, recalled[i]);
            added[i] *= left[i / 2];
        }
        multiply(panel, kept[rows - 1], depth, (struct scalars){keys, 1, depth}, added, rows);
    }
    if (task->blank) return;
    for (i64 i = 0; i < rows; i++) memcpy(results[i], task->values + i * dim, dim * sizeof(float));
}

INLINE float *matrix_in(const struct task *task, float *states, i64 slot) {
    const struct recurrent *layer = task->layer;
    return states + slot * state_size(layer) + task->head * layer->key_dim * layer->value_dim;
}

static void scan_head(const struct task *task, const struct scan *scan, const float *before,
                      float *after) {
    i64 depth = task->layer->key_dim, dim = task->layer->value_dim, end = scan->first + scan->rows;
    if (scan->rows < FEWEST_CHUNKED_ROWS || dim % PANEL) {
        for (i64 row = scan->first; row < end; row++, before = after) {
            step(task, row, before, after);
        }
        return;
    }
    for (i64 k = 0; k < depth; k++) {
        for (i64 d = 0; d < dim; d += PANEL) {
            memcpy(task->panels + d * depth + k * PANEL, before + k * dim + d, 4 * PANEL);
        }
    }
    for (i64 row = scan->first; row < end; row += CHUNK) {
        advance_chunk(task, row, smaller(CHUNK, end - row));
    }
    for (i64 k = 0; k < depth; k++) {
        for (i64 d = 0; d < dim; d += PANEL) {
            memcpy(after + k * dim + d, task->panels + d * depth + k * PANEL, 4 * PANEL);
        }
    }
}

// after = before + transition * prior. Either state may be `after`.
static void compose(const struct task *task, const float *before, const float *transition,
                    const float *prior, float *after) {
    i64 depth = task->layer->key_dim, dim = task->layer->value_dim;
    if (!task->layer->delta_rule) {
        for (i64 i = 0; i < depth * dim; i++) after[i] = before[i] + *transition * prior[i];
        return;
    }
    float *panel = task->crossed, *product = (float *)task->recalled;
    for (i64 d = 0; d < dim; d += PANEL) {
        i64 width = smaller(PANEL, dim - d);
        if (width < PANEL) memset(panel, 0, depth * PANEL * sizeof(float));
        for (i64 k = 0; k < depth; k++) memcpy(panel + k * PANEL, prior + k * dim + d, 4 * width);
        for (i64 k = 0; k < depth; k += CHUNK) {
            i64 rows = smaller(CHUNK, depth - k);
            multiply(product, 0, rows, (struct scalars){transition + k * dim, dim, 1}, panel, depth);
            for (i64 i = 0, at = k * dim + d; i < rows; i++, at += dim) {
                for (i64 j = 0; j < width; j++) {
                    after[at + j] = before[at + j] + product[i * PANEL + j];
                }
            }
        }
    }
}

static void track_transition(struct task task, const struct scan *scan, float *transition) {
    task.blank = true;
    scan_head(&task, scan, transition, transition);
    for (i64 i = 0; i < task.layer->key_dim * task.layer->value_dim; i++) {
        if (fabsf(transition[i]) < FAINTEST) transition[i] = 0;
    }
}

static void take_scan(const struct task *task, const struct scan *scan, float *states) {
    i64 bytes = task->layer->key_dim * task->layer->value_dim * sizeof(float);
    float *after = matrix_in(task, states, scan->target);
    const float *before =
        scan->source < 0 ? memset(after, 0, bytes) : matrix_in(task, states, scan->source);
    if (scan->prior >= 0) {
        const float *transition = matrix_in(task, states, scan->transition);
        compose(task, before, transition, matrix_in(task, states, scan->prior), after);
        before = after;
    } else if (scan->transition >= 0) {
        track_transition(*task, scan, matrix_in(task, states, scan->transition));
    }
    scan_head(task, scan, before, after);
}

void run_scans(struct worker *worker, const struct recurrent *layer, struct scans scans,
               float *projected, const float *rates, float *states) {
    struct task task = lay_out(layer, &(struct arena){worker->scratch, 0});
    task.projected = projected, task.rates = rates;
    i64 parts = divide_up(channels(layer), TASK_CHANNELS);
    FOR_TASKS (index, worker, scans.count * parts) {
        const struct scan *first = scans.list + index / parts;
        for (i64 i = 0; i < first->chained; i++) {
            convolve_scan(&task, first + i, states, index % parts * TASK_CHANNELS);
        }
    }
    FOR_TASKS (index, worker, scans.count * layer->heads) {
        const struct scan *first = scans.list + index / layer->heads;
        task.head = index % layer->heads;
        for (i64 i = 0; i < first->chained; i++) take_scan(&task, first + i, states);
    }
}

void finish_scans(struct worker *worker, const struct recurrent *layer, const float *projected,
                  float *y, i64 rows) {
    i64 size = value_size(layer);
    i64 width = size / (layer->delta_rule ? layer->heads : layer->key_heads);
    FOR_ROWS (row, worker, rows) {
        const float *gates = projected + row * row_size(layer) + channels(layer), *x = gates - size;
        float *own = y + row * size;
        if (!layer->delta_rule) apply_gates(own, x, gates, size, true), x = own;
        for (i64 at = 0; at < size; at += width) {
            struct norm norm = layer->norm;
            norm.weight += at;
            normalize(&norm, x + at, own + at, width);
        }
        if (layer->delta_rule) apply_gates(own, own, gates, size, true);
    }
}
