// Linear layers on prepacked weights, with bias, activation, gate and residual folded in.
#include "linear.h"

#include "blocks.h"

// Rows that stay in cache while the weights stream past them.
#define BLOCK_ROWS (16 * TILE_ROWS)
#define ROUNDED_BLOCK_ROWS 48
#define MOST_ROUNDS 6
// Up to here, restarting a stream of weights costs more than waiting for a slower thread.
#define MOST_EVEN_ROWS (4 * TILE_ROWS)

// The normal distribution function, by Abramowitz and Stegun's 7.1.26: within 1e-7.
INLINE floats normal_cdf(floats x) {
    floats t = 1.0f / (1.0f + magnitude(x) * (0.3275911f * 0.70710678f));
    floats p = (t * 1.061405429f - 1.453152027f) * t + 1.421413741f;
    p = ((p * t - 0.284496736f) * t + 0.254829592f) * t;
    floats tail = 0.5f * p * power_of_two(x * x * (-0.5f * LOG2_E));
    return choose(x < 0.0f, tail, 1.0f - tail);
}

INLINE floats activate(floats x, enum activation activation) {
    switch (activation) {
        case SILU: return x * sigmoid(x);
        case GELU: return x * normal_cdf(x);
        case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
        case RELU: return maximum(splat(0), x);
        default: return x;
    }
}

INLINE void put(float *target, floats vector, i64 room, bool add) {
    if (room >= LANES) {
        store(target, add ? vector + load(target) : vector);
        return;
    }
    for (i64 lane = 0; lane < room; lane++) target[lane] = vector[lane] + (add ? target[lane] : 0);
}

INLINE i64 columns_per_panel(const struct linear *layer) { return layer->gated ? LANES : PANEL; }

// Writes a panel's sums into their row of the result.
INLINE void finish(const struct linear *layer, i64 panel, const floats sums[2], float *y,
                   bool add) {
    i64 column = panel * columns_per_panel(layer), room = layer->outputs - column;
    floats first = sums[0], second = sums[1];
    if (layer->bias) {
        first += load(layer->bias + panel * PANEL);
        second += load(layer->bias + panel * PANEL + LANES);
    }
    if (layer->activation == CLAMPED_SWIGLU) {
        first = -maximum(-first, splat(-7));
        first *= sigmoid(1.702f * first);
        second = 1.0f - maximum(-maximum(second, splat(-7)), splat(-7));
    }
    first = activate(first, layer->activation);
    put(y + column, layer->gated ? first * second : first, room, add);
    if (!layer->gated)
        put(y + column + LANES, activate(second, layer->activation), room - LANES, add);
}

// The steps in each sum.
INLINE i64 depth_of(const struct linear *layer) {
    return layer->format == PAIRS ? divide_up(layer->inputs, 2) : layer->inputs;
}

INLINE i64 panel_bytes(const struct linear *layer) {
    return depth_of(layer) * PANEL * size_of(layer->format);
}

#define DEFINE(name, rows, panels_at_once, format)                                               \
    static void name##_##rows##_##format(floats result[], const float *x, i64 depth,             \
                                         const char *weight, i64 apart, struct lookahead next) { \
        struct lookahead ahead = {.address = next.address, .step = next.step};                   \
        tile_product(result, rows, 2 * panels_at_once, depth, (struct scalars){x, depth, 1},     \
                     (struct panels){weight, apart, PANEL * size_of(format)}, format,            \
                     panels_at_once == 1 ? &ahead : NULL);                                       \
    }
#define LIST(name, rows, panels_at_once, format) [rows][format] = name##_##rows##_##format,
#define FOR_FORMATS(DO, ...) \
    DO(__VA_ARGS__, FLOAT32) DO(__VA_ARGS__, BFLOAT16) IF_PAIRED(DO(__VA_ARGS__, PAIRS))

// A few rows run at the speed of memory, which gives one core more from several streams at once.
#define STREAMS(rows) (rows == 1 ? 4 : rows == 2 ? 3 : 2)
#define MOST_STREAMING_ROWS 3
#define DEFINE_TALL(rows) FOR_FORMATS(DEFINE, tall, rows, 1)
#define DEFINE_WIDE(rows) FOR_FORMATS(DEFINE, wide, rows, STREAMS(rows))
#define TALL(rows) FOR_FORMATS(LIST, tall, rows, 1)
#define WIDE(rows) FOR_FORMATS(LIST, wide, rows, STREAMS(rows))

FOR_TILE_HEIGHTS(DEFINE_TALL)
DEFINE_WIDE(1)
DEFINE_WIDE(2)
DEFINE_WIDE(3)
typedef __typeof__(tall_1_FLOAT32) tile;
static tile *const tall[][PAIRS + 1] = {FOR_TILE_HEIGHTS(TALL)};
static tile *const wide[][PAIRS + 1] = {WIDE(1) WIDE(2) WIDE(3)};

// Some rows, and the panels [first, end) that they are multiplied with.
struct strip {
    const float *x;  // [rows][depth]
    float *y;
    i64 rows, first, end;
    bool add;
    void *scratch;
    const struct terms *terms;  // Or null.
    i64 first_row;              // Among theirs.
};

INLINE void finish_row(const struct linear *layer, const struct strip *strip, i64 row, i64 panel,
                       floats sums[2]) {
    if (strip->terms) expand(strip->terms, strip->first_row + row, panel, sums);
    finish(layer, panel, sums, strip->y + row * layer->stride, strip->add);
}

// Takes all panels but a remainder.
static void stream_panels(const struct linear *layer, struct strip *strip) {
    i64 streams = STREAMS(strip->rows), length = (strip->end - strip->first) / streams;
    for (i64 panel = strip->first; panel < strip->first + length; panel++) {
        floats sums[TILE_SUMS];
        const char *weight = layer->weight + panel * panel_bytes(layer);
        wide[strip->rows][layer->format](sums, strip->x, depth_of(layer), weight,
                                         length * panel_bytes(layer), (struct lookahead){0});
        for (i64 i = 0; i < strip->rows * streams; i++) {
            finish_row(layer, strip, i / streams, panel + i % streams * length, sums + 2 * i);
        }
    }
    strip->first += streams * length;
}

static void tile_panels(const struct linear *restrict layer, const struct strip *restrict strip) {
    bool widened = layer->format == WIDENED_BLOCKS;
    enum format format = widened ? FLOAT32 : layer->format;
    i64 bytes = panel_bytes(layer), depth = depth_of(layer);
    i64 tiles = divide_up(strip->rows, TILE_ROWS);
    i64 step = widened ? 0 : divide_up(PANEL * size_of(format), tiles);
    for (i64 panel = strip->first; panel < strip->end; panel++) {
        if (widened) widen_panel(layer, panel, strip->scratch);
        const char *weight = widened ? strip->scratch : layer->weight + panel * bytes;
        struct lookahead next = {.address = (uintptr_t)weight + (tiles == 1 ? 2048 : bytes),
                                 .step = step};
        for (i64 row = 0, height; row < strip->rows; next.address += step * depth) {
            floats sums[TILE_SUMS];
            height = next_tile_height(strip->rows - row);
            float *y = strip->y + row * layer->stride + panel * columns_per_panel(layer);
            for (i64 r = 0; r < height; r++) __builtin_prefetch(y + r * layer->stride, 1);
            tall[height][format](sums, strip->x + row * depth, depth, weight, 0, next);
            for (i64 r = 0; r < height; r++, row++) {
                finish_row(layer, strip, row, panel, sums + 2 * r);
            }
        }
    }
}

// Takes all panels but a remainder, `streams` at a time. The scratch holds the rounded rows.
static void rounded_panels(const struct linear *layer, struct strip *strip, i64 streams) {
    i64 rows = strip->rows, length = (strip->end - strip->first) / streams;
    for (i64 panel = strip->first; panel < strip->first + length; panel++) {
        floats sums[2 * ROUNDED_BLOCK_ROWS];
        multiply_rounded(layer, sums, strip->scratch, rows, panel, streams, length);
        for (i64 stream = 0, i = 0; stream < streams; stream++) {
            for (i64 row = 0; row < rows; row++, i++) {
                finish_row(layer, strip, row, panel + stream * length, sums + 2 * i);
            }
        }
    }
    strip->first += streams * length;
}

INLINE i64 block_rows(const struct linear *layer) {
    return layer->format == ROUNDED_BLOCKS ? ROUNDED_BLOCK_ROWS : BLOCK_ROWS;
}

i64 linear_scratch_bytes(const struct linear *layer, i64 rows) {
    i64 bytes = 0, held = smaller(rows, block_rows(layer));
    if (layer->format == PAIRS) bytes = held * depth_of(layer) * 4;
    if (layer->format == ROUNDED_BLOCKS) bytes = held * rounded_row_bytes(layer);
    if (layer->format == WIDENED_BLOCKS) bytes = (layer->inputs + BLOCK_INPUTS) * PANEL * 4;
    return layer->next ? larger(bytes, linear_scratch_bytes(layer->next, rows)) : bytes;
}

static void pair_rows(const struct linear *layer, const struct strip *strip, uint32_t *pairs) {
    for (i64 row = 0; row < strip->rows; row++) {
        pair_up(pairs + row * depth_of(layer), strip->x + row * layer->inputs, layer->inputs);
    }
}

// `fresh` says that the scratch doesn't hold these rows yet.
static void multiply_strip(const struct linear *layer, struct strip *strip, bool fresh) {
    if (layer->format == ROUNDED_BLOCKS) {
        if (fresh) round_rows(layer, strip->x, strip->rows, strip->scratch);
        if (strip->rows <= MOST_STREAMING_ROWS) rounded_panels(layer, strip, STREAMS(strip->rows));
        return rounded_panels(layer, strip, 1);
    }
    if (layer->format == PAIRS) {
        if (fresh) pair_rows(layer, strip, strip->scratch);
        strip->x = strip->scratch;
    }
    if (strip->rows <= MOST_STREAMING_ROWS && layer->format != WIDENED_BLOCKS) {
        stream_panels(layer, strip);
    }
    tile_panels(layer, strip);
}

// Where a task begins. Each round hands out half of what is left, so that threads finish together
// even at unequal speeds, yet seldom restart their streams.
static i64 task_start(i64 task, i64 total, i64 threads, i64 rounds) {
    i64 round = task / threads;
    if (round >= rounds) return total;
    i64 left = total >> round, later = round + 1 < rounds ? left / 2 : 0;
    return total - left + share(left - later, task % threads, threads);
}

static void multiply(struct worker *worker, const struct linear *layer, const struct terms *terms,
                     const float *x, float *y, i64 rows, bool add) {
    i64 panels = divide_up(layer->outputs, columns_per_panel(layer));
    i64 blocks = divide_up(rows, block_rows(layer)), total = blocks * panels;
    i64 threads = worker->threads, rounds = 1, last_block = -1;
    while (rows > MOST_EVEN_ROWS && rounds < MOST_ROUNDS && total >> rounds >= 2 * threads)
        rounds++;
    FOR_TASKS (task, worker, rounds * threads) {
        i64 end = task_start(task + 1, total, threads, rounds);
        for (i64 at = task_start(task, total, threads, rounds); at < end;) {
            i64 block = at / panels, row = share(rows, block, blocks);
            struct strip strip = {.x = x + row * layer->inputs,
                                  .y = y + row * layer->stride,
                                  .rows = share(rows, block + 1, blocks) - row,
                                  .first = at % panels,
                                  .end = smaller(panels, end - block * panels),
                                  .add = add,
                                  .scratch = worker->scratch,
                                  .terms = terms,
                                  .first_row = row};
            at += strip.end - strip.first;
            multiply_strip(layer, &strip, block != last_block);
            last_block = block;
        }
    }
    if (layer->next) multiply(worker, layer->next, NULL, x, y + layer->outputs, rows, add);
}

void apply_linear(struct worker *worker, const struct linear *layer, const float *x, float *y,
                  i64 rows, bool add) {
    multiply(worker, layer, NULL, x, y, rows, add);
}

void apply_adapted(struct worker *worker, const struct linear *layer, const struct terms *terms,
                   const float *x, float *y, i64 rows, bool add) {
    bool adapted = shrink(worker, terms, x, layer->inputs);
    multiply(worker, layer, adapted && !layer->next ? terms : NULL, x, y, rows, add);
    if (!adapted || !layer->next) return;
    // A chain's panels are not the factors', but it has no activation to come before.
    struct linear whole = {.outputs = layer->stride, .stride = layer->stride};
    struct strip strip = {.y = y, .add = true, .terms = terms};
    FOR_ROWS (panel, worker, divide_up(whole.outputs, PANEL)) {
        for (i64 row = 0; row < rows; row++) finish_row(&whole, &strip, row, panel, (floats[2]){0});
    }
}

void apply_grouped(struct worker *worker, const struct linear *layers, const struct group *groups,
                   i64 count, const float *x, float *y) {
    // A matrix is split among threads only if whole ones wouldn't keep them evenly busy.
    i64 threads = worker->threads, panels = divide_up(layers->outputs, columns_per_panel(layers));
    i64 ways = count % threads && count < 4 * threads ? smaller(threads, panels) : 1;
    FOR_TASKS (task, worker, count * ways) {
        const struct group *group = groups + task / ways;
        const struct linear *layer = layers + group->matrix;
        i64 blocks = divide_up(group->rows, block_rows(layer));
        for (i64 block = 0; block < blocks; block++) {
            i64 start = share(group->rows, block, blocks), row = group->first_row + start;
            struct strip strip = {.x = x + row * layer->inputs,
                                  .y = y + row * layer->stride,
                                  .rows = share(group->rows, block + 1, blocks) - start,
                                  .first = share(panels, task % ways, ways),
                                  .end = share(panels, task % ways + 1, ways),
                                  .scratch = worker->scratch};
            multiply_strip(layer, &strip, true);
        }
    }
}

struct product {
    struct linear layer;
    const float *x;
    float *y;
    i64 rows;
};

static void work(struct worker *worker, const void *job) {
    const struct product *call = job;
    apply_linear(worker, &call->layer, call->x, call->y, call->rows, false);
}

EXPORT int affix_linear(const struct product *call, int threads) {
    return run_team(work, call, threads, linear_scratch_bytes(&call->layer, call->rows));
}
