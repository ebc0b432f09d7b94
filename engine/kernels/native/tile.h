// The one inner loop behind linear layers and attention: a few rows times a two-vector panel.
#pragma once

#include "vector.h"

#define PANEL (2 * LANES)

// As many rows as leave the sums in registers: 32 of them with AVX-512 and on Arm, else 16.
#if LANES == 16 || defined(__aarch64__)
#define TILE_ROWS 8
#define FOR_TALL_TILES(DO) DO(7) DO(8)
#else
#define TILE_ROWS 6
#define FOR_TALL_TILES(DO)
#endif
#define FOR_TILE_HEIGHTS(DO) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) FOR_TALL_TILES(DO)

// Memory that is needed next, fetched a little at each step so that it arrives during arithmetic.
struct lookahead {
    uintptr_t address;
    i64 step;
};

INLINE void look_ahead(struct lookahead *ahead) {
    __builtin_prefetch((const void *)ahead->address, 0, 2);
    ahead->address += ahead->step;
}

// Rows are shared out evenly, since a last tile of one or two would wait on its own sums.
INLINE int next_tile_height(i64 rows_left) {
    return divide_up(rows_left, divide_up(rows_left, TILE_ROWS));
}

// sums[r] += the sum over k of a[r * row_stride + k * depth_stride] * panel[k], in order of k.
// A bfloat16 panel holds both of its vectors in one: the first in the low halves of its words.
INLINE void multiply_tile(floats sums[][2], const int rows, i64 depth, const float *a,
                          i64 row_stride, i64 depth_stride, const void *panel,
                          const enum format format, struct lookahead *next) {
    const floats *b = panel;
    struct lookahead ahead = *next;
    _Pragma("GCC unroll 2") for (i64 k = 0; k < depth; k++, a += depth_stride) {
        floats first = *b++, second;
        if (format == BFLOAT16) {
            second = (floats)((words)first & 0xffff0000);
            first = (floats)((words)first << 16);
        } else {
            second = *b++;
        }
        look_ahead(&ahead);
        UNROLLED for (int r = 0; r < rows; r++) {
            float factor = a[r * row_stride];
            sums[r][0] += factor * first;
            sums[r][1] += factor * second;
        }
    }
    *next = ahead;
}
