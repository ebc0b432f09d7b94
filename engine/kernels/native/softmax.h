// The online softmax of one job and KV head, advanced by one block of keys at a time.
#pragma once

#include "attention.h"
#include "tile.h"

#ifndef BLOCK_KEYS
#define BLOCK_KEYS 96
#endif

// A column is one query head of one row. Scores are in base 2.
struct columns {
    i64 count, head_dim;
    // Many columns lie along the lanes, as [panels][head_dim][PANEL], so that neither keys nor
    // scores are ever transposed. A few leave the lanes to the head's components: [count][head_dim].
    bool few;
    float *queries, *sums;
    float *top, *total, *slope;
    int32_t *position;  // Counted from the run's first key, as a block's are.
    const bool **hidden;
    bool any_hidden;
    float *scores;
};

struct block {
    i64 count;
    const float *keys, *values;  // [count][head_dim]
    int32_t *index, *position;
    uintptr_t next_keys, next_values;
    i64 next_bytes;
};

void attend_many(const struct plan *, struct columns *, const struct block *);
void attend_few(const struct plan *, struct columns *, const struct block *);
