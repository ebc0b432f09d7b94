// The inner loop behind linear layers and attention: a few rows times panels of two vectors.
//
// Each shape of it must be a function of its own: compilers spill the sums once several share one.
#pragma once

#include "vector.h"

#define PANEL (2 * LANES)

// As many rows as leave the sums in registers: 32 of them with AVX-512 and on Arm, else 16.
#if LANES == 16 || defined(__aarch64__)
#define TILE_ROWS 8
#define FOR_TALLEST_TILES(DO) DO(7) DO(8)
#else
#define TILE_ROWS 6
#define FOR_TALLEST_TILES(DO)
#endif
#define FOR_TILE_HEIGHTS(DO) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) FOR_TALLEST_TILES(DO)

// Rows are shared out evenly, since a last tile of one or two would wait on its own sums.
INLINE int next_tile_height(i64 rows_left) {
    if (rows_left <= TILE_ROWS) return rows_left;
    if (rows_left <= 2 * TILE_ROWS) return (rows_left + 1) / 2;
    return rows_left % TILE_ROWS ? TILE_ROWS - 1 : TILE_ROWS;
}

// Memory that is needed next, fetched a little at each step so that it arrives during arithmetic.
struct lookahead {
    uintptr_t address;
    i64 step;
    int more_streams;  // A core draws more from memory at several places than at one.
    i64 apart;
};

INLINE void look_ahead(struct lookahead *ahead) {
    FOR_UNROLLED (int stream = 0; stream <= ahead->more_streams; stream++) {
        __builtin_prefetch((const void *)(ahead->address + stream * ahead->apart));
    }
    ahead->address += ahead->step;
}

// PANEL numbers as two vectors. In bfloat16 those are the even numbers and the odd ones, since
// these widen with one shift or one mask.
INLINE void load_panel(floats halves[2], const char *source, const enum format format,
                       const volatile words *high_bits) {
    if (format == BFLOAT16) {
        words pairs = (words)load(source);
        halves[1] = (floats)(pairs & *high_bits);
        halves[0] = (floats)(pairs << 16);
    } else {
        halves[0] = load(source), halves[1] = load(source + sizeof(floats));
    }
}

// Volatile keeps the mask in memory: the tallest tile has no register to spare for it.
#define DECLARE_HIGH_BITS const volatile words high_bits = (words){0} + 0xffff0000

// Element (r, k) is data[r * row + k * depth].
struct scalars {
    const float *data;
    i64 row, depth;
};

// Panel p's numbers at depth k begin at data + p * panel + k * depth bytes.
struct panels {
    const char *data;
    i64 panel, depth;
};

// sums[r * width + p] += a(r, k) * b(p, k), for each k in order.
// With nothing else to fetch `next`, it fetches its own panels ahead.
INLINE void multiply_tile(floats sums[][2], const int rows, const int width, i64 depth,
                          struct scalars a, struct panels b, const enum format format,
                          struct lookahead *next) {
    DECLARE_HIGH_BITS;
    struct lookahead ahead = next ? *next : (struct lookahead){0};
    FOR_UNROLLED_TWICE (i64 k = 0; k < depth; k++, a.data += a.depth, b.data += b.depth) {
        if (next) look_ahead(&ahead);
        FOR_UNROLLED (int p = 0; p < width; p++) {
            floats halves[2];
            load_panel(halves, b.data + p * b.panel, format, &high_bits);
            if (!next) __builtin_prefetch(b.data + p * b.panel + 512);
            FOR_UNROLLED (int r = 0; r < rows; r++) {
                sums[r * width + p][0] += a.data[r * a.row] * halves[0];
                sums[r * width + p][1] += a.data[r * a.row] * halves[1];
            }
        }
    }
    if (next) *next = ahead;
}

// The same from zero.
INLINE void tile_product(floats result[][2], const int rows, const int width, i64 depth,
                         struct scalars a, struct panels b, const enum format format,
                         struct lookahead *next) {
    floats sums[TILE_ROWS][2];
    FOR_UNROLLED (int i = 0; i < rows * width; i++) sums[i][0] = sums[i][1] = splat(0);
    multiply_tile(sums, rows, width, depth, a, b, format, next);
    FOR_UNROLLED (int i = 0; i < rows * width; i++) {
        result[i][0] = sums[i][0], result[i][1] = sums[i][1];
    }
}
