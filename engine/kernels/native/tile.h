// The inner loop behind linear layers and attention: a few rows times a few vectors.
//
// Each shape of it must be a function of its own: compilers spill the sums once several share one.
#pragma once

#include "pairs.h"

#define PANEL (2 * LANES)

// As many rows and vectors as leave the sums in registers:
// 32 of them with AVX-512 and on Arm, else 16.
#if LANES == 16 || defined(__aarch64__)
#define TILE_ROWS 8
#define TILE_VECTORS 3
#define FOR_TALLEST_TILES(DO) DO(7) DO(8)
#else
#define TILE_ROWS 6
#define TILE_VECTORS 2
#define FOR_TALLEST_TILES(DO)
#endif
#define TILE_SUMS (TILE_ROWS * TILE_VECTORS)
#define STREAM_AHEAD_BYTES 512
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

// Element (r, k) is data[r * row + k * depth]: a float, or a pair in PAIRS.
struct scalars {
    const void *data;
    i64 row, depth;
};

// Vectors 2p and 2p + 1 at depth k are the panel that begins at data + p * panel + k * depth bytes.
struct panels {
    const char *data;
    i64 panel, depth;
};

INLINE floats add_product(floats sum, const char *scalar, floats vector, const enum format format) {
    uint32_t bits;
    memcpy(&bits, scalar, sizeof bits);
    if (format == PAIRS) return add_pair_products(sum, (words){0} + bits, (words)vector);
    return sum + from_bits(bits) * vector;
}

// sums[r * vectors + v] += a(r, k) * b(v, k), for each k in order.
// With nothing else to fetch `next`, it fetches its own panels ahead.
INLINE void multiply_tile(floats sums[], const int rows, const int vectors, i64 depth,
                          struct scalars a, struct panels b, const enum format format,
                          struct lookahead *next) {
    DECLARE_HIGH_BITS;
    struct lookahead ahead = next ? *next : (struct lookahead){0};
    const char *scalars = a.data;
    const int at_once = vectors == 3 ? 3 : 2;  // Any other count is of whole panels.
    FOR_UNROLLED_TWICE (i64 k = 0; k < depth; k++, scalars += 4 * a.depth, b.data += b.depth) {
        if (next) look_ahead(&ahead);
        FOR_UNROLLED (int first = 0; first < vectors; first += at_once) {
            const char *panel = b.data + first / 2 * b.panel;
            floats loaded[3];
            load_panel(loaded, panel, format, &high_bits);
            if (at_once == 3) loaded[2] = load(panel + b.panel);
            FOR_UNROLLED (int line = 0; line < PANEL * size_of(format); line += 64) {
                if (!next) __builtin_prefetch(panel + line + STREAM_AHEAD_BYTES);
            }
            FOR_UNROLLED (int r = 0; r < rows; r++) {
                FOR_UNROLLED (int v = 0; v < at_once; v++) {
                    floats *sum = sums + r * vectors + first + v;
                    *sum = add_product(*sum, scalars + 4 * r * a.row, loaded[v], format);
                }
            }
        }
    }
    if (next) *next = ahead;
}

// The same from zero.
INLINE void tile_product(floats result[], const int rows, const int vectors, i64 depth,
                         struct scalars a, struct panels b, const enum format format,
                         struct lookahead *next) {
    floats sums[TILE_SUMS];
    FOR_UNROLLED (int i = 0; i < rows * vectors; i++) sums[i] = splat(0);
    multiply_tile(sums, rows, vectors, depth, a, b, format, next);
    FOR_UNROLLED (int i = 0; i < rows * vectors; i++) result[i] = sums[i];
}
