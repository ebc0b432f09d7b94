// The online softmax of one job and KV head, advanced by one block of keys at a time.
#pragma once

#include "attention.h"
#include "quantized_kv.h"
#include "tile.h"

#define BLOCK_KEYS 96
// Finite, so that a column that has seen no key yet gives zeros instead of NaN.
#define LOWEST_SCORE -1e30f
// How many columns `attend_few` takes through a block together: in floats, one fewer.
#define FEW_AT_ONCE 4

// The usual sizes of a head get loops of a known length.
#define WITH_KNOWN(dim, call)                           \
    if (dim == 64) { const i64 dim = 64; call; }        \
    else if (dim == 128) { const i64 dim = 128; call; } \
    else call

// A column is one query head of one row. Scores are in base 2.
struct columns {
    i64 count, head_dim;
    bool few;
    i64 band;  // Unless few: how many go through a block together, in two vectors or three.
    // [count][head_dim] if few, else [bands][head_dim][band], with queries in the block's format.
    float *queries, *sums;
    float *top, *total, *slope;
    float *unit;  // Of queries that are integers.
    int32_t *position;  // Counted from the run's first key, as a block's are.
    const bool **hidden;
    bool any_hidden;
    float *drawn;   // If set, the softmax is complete, and the current run's keys get their shares.
    float *scores;  // [BLOCK_KEYS * TILE_VECTORS * LANES]
};

struct block {
    i64 count;
    const char *keys, *values;  // [count][head_dim]. In pairs, values are paired along the keys.
    // Of integers. A weight of up to 1 times a factor fits 16 bits, and then counts in the unit.
    float *key_scales, *value_factors, value_unit;
    enum format format;
    int32_t *index, *position;
    uintptr_t next_keys, next_values;
    i64 next_bytes;
};

INLINE i64 round_up(i64 count, i64 unit) { return divide_up(count, unit) * unit; }

// The wider band takes fewer loads for each product, so it is chosen unless it needs more padding.
INLINE i64 band_for(i64 columns) {
    i64 wide = TILE_VECTORS * LANES;
    return round_up(columns, wide) <= round_up(columns, PANEL) ? wide : PANEL;
}

// For blocks in FLOAT32, PAIRS or SHORTS.
void attend_many(const struct plan *, struct columns *, const struct block *);
// For blocks in FLOAT32, BFLOAT16 or INT8, and a head_dim that is a multiple of PANEL.
void attend_few(const struct plan *, struct columns *, const struct block *);

// Adds ALiBi's penalty, and takes out keys that are ahead of a causal query or beyond the window.
INLINE floats restrict_scores(const struct plan *plan, floats scores, ints behind, floats slope) {
    int32_t window = plan->window, ahead = plan->causal ? 1 : window;
    scores -= slope * magnitude(__builtin_convertvector(behind, floats));
    return choose((behind < window) & (behind > -ahead), scores, splat(-INFINITY));
}

// Anchors fall anywhere, so a branch on each key would be mispredicted.
INLINE void hide(float *scores, i64 stride, const bool *hidden, const struct block *block) {
    static const float penalty[] = {0, -INFINITY};
    for (i64 key = 0; key < block->count; key++) {
        scores[key * stride] += penalty[hidden[block->index[key]]];
    }
}
