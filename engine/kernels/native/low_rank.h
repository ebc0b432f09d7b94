// Low-rank terms of some rows' products: y += b a x. See models/low_rank.py.
#pragma once

#include "team.h"
#include "tile.h"

#define RANKS_AT_ONCE 4
#define TERMS_AT_ONCE 32

enum adapted { QKV, ATTENTION_GATE, OUT, UP, DOWN, ADAPTED };

// Fused modules make `b` block-diagonal, so each vector of outputs holds only `depth` of its ranks.
struct low_rank {
    const char *a;      // [rank][inputs / PANEL, rounded up][PANEL], or null
    const char *b;      // [panels][depth][PANEL]
    const i64 *firsts;  // [panels][2]: each vector's first rank. Negative if a panel is all zeros.
    i64 rank, depth, format;
};

// One adapter on one row.
struct term {
    const struct low_rank *factors;  // [layers][ADAPTED]
    i64 row;
};

struct terms {
    const struct term *terms;  // In the order of their rows.
    const i64 *starts;         // [rows + 1]: each row's first term.
    float *shrunk;             // [terms][most_rank]: a x
    i64 count, most_rank;
    i64 product;  // The place in `factors` of the one at hand.
};

INLINE void shrink_some(const struct low_rank *own, i64 first, const float *x, i64 inputs,
                        float *shrunk, const enum format format) {
    DECLARE_HIGH_BITS;
    i64 step = PANEL * size_of(format), row_bytes = divide_up(inputs, PANEL) * step;
    const char *a = own->a + first * row_bytes;
    floats sums[RANKS_AT_ONCE][2] = {0}, weights[2];
    float rest[PANEL] = {0};
    if (inputs % PANEL) memcpy(rest, x + inputs - inputs % PANEL, inputs % PANEL * 4);
    for (i64 at = 0; at < inputs; at += PANEL, a += step) {
        const float *given = at + PANEL <= inputs ? x + at : rest;
        floats low = load(given), high = load(given + LANES);
        FOR_UNROLLED (int r = 0; r < RANKS_AT_ONCE; r++) {
            __builtin_prefetch(a + (r + RANKS_AT_ONCE) * row_bytes);
            load_panel(weights, a + r * row_bytes, format, &high_bits);
            sums[r][0] += weights[0] * low, sums[r][1] += weights[1] * high;
        }
    }
    floats whole[LANES] = {0};
    FOR_UNROLLED (int r = 0; r < RANKS_AT_ONCE; r++) whole[r] = sums[r][0] + sums[r][1];
    floats totals = lane_sums(whole);
    memcpy(shrunk + first, &totals, 4 * RANKS_AT_ONCE);
}

// Fills `shrunk`. Threads take different ranks, so that each weight comes from memory once.
// Returns false at once if no term has factors for this product.
static inline bool shrink(struct worker *worker, const struct terms *terms, const float *x,
                          i64 inputs) {
    i64 groups = 0;
    for (i64 at = 0; at < terms->count; at++) {
        groups = larger(groups, terms->terms[at].factors[terms->product].rank / RANKS_AT_ONCE);
    }
    if (!groups) return false;
    FOR_ROWS (piece, worker, divide_up(terms->count, TERMS_AT_ONCE) * groups) {
        i64 first = piece % groups * RANKS_AT_ONCE, start = piece / groups * TERMS_AT_ONCE;
        for (i64 at = start; at < smaller(terms->count, start + TERMS_AT_ONCE); at++) {
            const struct low_rank *own = terms->terms[at].factors + terms->product;
            const float *row = x + terms->terms[at].row * inputs;
            float *to = terms->shrunk + at * terms->most_rank;
            if (first >= own->rank) continue;
            if (own->format == BFLOAT16) shrink_some(own, first, row, inputs, to, BFLOAT16);
            else shrink_some(own, first, row, inputs, to, FLOAT32);
        }
    }
    return true;
}

INLINE void expand_one(const struct low_rank *own, i64 panel, const float *shrunk, floats sums[2],
                       const enum format format) {
    DECLARE_HIGH_BITS;
    i64 step = PANEL * size_of(format), bytes = own->depth * step;
    const char *b = own->b + panel * bytes;
    const float *low = shrunk + own->firsts[2 * panel], *high = shrunk + own->firsts[2 * panel + 1];
    floats first = sums[0], second = sums[1], weights[2];
    for (i64 r = 0; r < own->depth; r++, b += step) {
        __builtin_prefetch(b + bytes);
        load_panel(weights, b, format, &high_bits);
        first += weights[0] * low[r], second += weights[1] * high[r];
    }
    sums[0] = first, sums[1] = second;
}

// Adds a row's terms to a panel's sums, after `shrink`.
static inline void expand(const struct terms *terms, i64 row, i64 panel, floats sums[2]) {
    for (i64 at = terms->starts[row]; at < terms->starts[row + 1]; at++) {
        const struct low_rank *own = terms->terms[at].factors + terms->product;
        const float *shrunk = terms->shrunk + at * terms->most_rank;
        if (!own->a || own->firsts[2 * panel] < 0) continue;
        if (own->format == BFLOAT16) expand_one(own, panel, shrunk, sums, BFLOAT16);
        else expand_one(own, panel, shrunk, sums, FLOAT32);
    }
}
