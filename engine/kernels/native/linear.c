// Linear layers on prepacked weights, with bias, activation, gate and residual folded in.
#include "linear.h"

#include "tile.h"

#ifndef AHEAD
#define AHEAD 2048
#endif

// Rows that stay in cache while the weights stream past them.
#define BLOCK_ROWS (16 * TILE_ROWS)

INLINE floats sigmoid(floats x) {
    floats small = power_of_two(magnitude(x) * -LOG2_E);
    return choose(x < 0.0f, small, splat(1)) / (1.0f + small);
}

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

static void finish_tile(const struct linear *layer, i64 panel, floats sums[][2], int rows, float *y,
                        bool add) {
    i64 column = panel * (layer->gated ? LANES : PANEL), room = layer->outputs - column;
    for (int r = 0; r < rows; r++) {
        floats first = sums[r][0], second = sums[r][1];
        if (layer->bias) {
            first += load(layer->bias + panel * PANEL);
            second += load(layer->bias + panel * PANEL + LANES);
        }
        first = activate(first, layer->activation);
        float *target = y + r * layer->outputs + column;
        put(target, layer->gated ? first * second : first, room, add);
        if (!layer->gated) {
            put(target + LANES, activate(second, layer->activation), room - LANES, add);
        }
    }
}

INLINE void product(floats result[][2], const int rows, const float *x, i64 inputs,
                    const void *panel, const enum format format, struct lookahead *ahead) {
    floats sums[TILE_ROWS][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
    multiply_tile(sums, rows, inputs, x, inputs, 1, panel, format, ahead);
    UNROLLED for (int r = 0; r < rows; r++) result[r][0] = sums[r][0], result[r][1] = sums[r][1];
}

static void apply_panel(const struct linear *layer, i64 panel, const float *x, float *y, i64 rows,
                        bool add) {
    i64 inputs = layer->inputs, step = PANEL * size_of(layer->format);
    const char *weight = (const char *)layer->weight + panel * inputs * step;
    i64 tiles = divide_up(rows, TILE_ROWS);
    // A single tile runs at the speed of memory. More have time to fetch the whole next panel.
    i64 distance = tiles == 1 ? AHEAD : inputs * step;
    struct lookahead ahead = {(uintptr_t)weight + distance, divide_up(step, tiles)};
    for (i64 row = 0, height; row < rows; row += height) {
        floats sums[TILE_ROWS][2];
        const float *a = x + row * inputs;
        switch (height = next_tile_height(rows - row)) {
#define CASE(n)                                                                         \
    case n:                                                                             \
        if (layer->format == BFLOAT16) product(sums, n, a, inputs, weight, BFLOAT16, &ahead); \
        else product(sums, n, a, inputs, weight, FLOAT32, &ahead);                      \
        break;
            FOR_TILE_HEIGHTS(CASE)
        }
        finish_tile(layer, panel, sums, height, y + row * layer->outputs, add);
    }
}

void apply_linear(struct worker *worker, const struct linear *layer, const float *x, float *y,
                  i64 rows, bool add) {
    i64 panels = divide_up(layer->outputs, layer->gated ? LANES : PANEL);
    i64 blocks = divide_up(rows, BLOCK_ROWS);
    i64 strips = smaller(panels, worker->threads * (rows > TILE_ROWS && blocks < 4 ? 3 : 1));
    FOR_TASKS(task, worker, blocks * strips) {
        i64 block = task / strips, strip = task % strips;
        i64 row = share(rows, block, blocks), height = share(rows, block + 1, blocks) - row;
        for (i64 p = share(panels, strip, strips); p < share(panels, strip + 1, strips); p++) {
            apply_panel(layer, p, x + row * layer->inputs, y + row * layer->outputs, height, add);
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
    return run_team(work, call, threads, 0);
}
