// A block's codes are unpacked once, and the rows pass them a few at a time. Sums of products are
// exact, and meet their scales in a fixed order, so a row's result is the same in any batch.
#include "blocks.h"

#include "dot.h"

#define QUADS (BLOCK_INPUTS / 4)
#define HALVES(bits) (1 + ((bits) < 4 || (bits) == 6))
#define AHEAD_BYTES 1024
enum codebook { PLAIN, E2M1, IQ4 };
// A codebook's numbers are looked up as they are unpacked, and then count as wider codes.
#define WIDTH(bits, codebook) ((codebook) == IQ4 ? 8 : (codebook) == E2M1 ? 5 : (bits))

// One block of one row. They lie [blocks][rows].
struct rounded {
    float scale;
    float total;       // The sum of its inputs, which an offset multiplies.
    float centred[2];  // What each half's sum lacks, because weight codes aren't centred on zero.
    uint32_t steps[];
};

EXPORT int affix_dot(void) { return DOT; }

INLINE i64 blocks_of(const struct linear *layer) { return divide_up(layer->inputs, BLOCK_INPUTS); }

INLINE i64 block_bytes(i64 bits, bool offsets) {
    return (2 * bits + HALVES(bits) * (1 + offsets)) * sizeof(words);
}

INLINE i64 rounded_bytes(i64 bits) {
    return sizeof(struct rounded) + 4 * BLOCK_INPUTS / PER_STEP(bits);
}

i64 rounded_row_bytes(const struct linear *layer) {
    return blocks_of(layer) * rounded_bytes(WIDTH(layer->bits, layer->codebook));
}

// Lanes are combined pairwise, since one after another would take longer than all the rest.
INLINE float fold(floats v, const bool add) {
    FOR_UNROLLED (int left = LANES / 2; left >= 1; left /= 2) {
        floats a = left >= LANES / 4 ? SHUFFLE(v, v, OF_LANES(0)) : SHUFFLE(v, v, OF_QUADS(0));
        floats b = left >= LANES / 4 ? SHUFFLE(v, v, OF_LANES(1)) : SHUFFLE(v, v, OF_QUADS(1));
        v = add ? a + b : maximum(a, b);
    }
    return v[0];
}

static void round_block(struct rounded *restrict block, const float *restrict x, i64 bits) {
    enum { VECTORS = BLOCK_INPUTS / LANES };
    floats most = splat(0), halves[2] = {0};
    FOR_UNROLLED (int v = 0; v < VECTORS; v++) most = maximum(magnitude(load(x + v * LANES)), most);
    float top = fold(most, false), scale = top * (1.0f / 127);
    float inverse = top > 1e-30f ? 127 / top : 0;
    float codes[BLOCK_INPUTS];
    FOR_UNROLLED (int v = 0; v < VECTORS; v++) {
        floats whole = nearest(load(x + v * LANES) * inverse);
        halves[2 * v / VECTORS] += whole;
        store(codes + v * LANES, whole);
    }
    float total = fold(halves[0] + halves[1], true);
    float second = HALVES(bits) == 2 ? fold(halves[1], true) : 0;
    float centre = SIGNED(bits) ? 0 : -scale * (1 << (bits - 1));
    *block = (struct rounded){scale, total * scale, {(total - second) * centre, second * centre}};
    if (PER_STEP(bits) == 4) {
        int8_t bytes[BLOCK_INPUTS];
        for (int i = 0; i < BLOCK_INPUTS; i++) bytes[i] = (int32_t)codes[i];
        memcpy(block->steps, bytes, sizeof bytes);
    } else if (PER_STEP(bits) == 2) {
        // As `operand` pairs a quad's codes: the first with the third.
        int16_t pairs[BLOCK_INPUTS];
        for (int i = 0; i < BLOCK_INPUTS; i += 4) {
            pairs[i] = (int32_t)codes[i], pairs[i + 1] = (int32_t)codes[i + 2];
            pairs[i + 2] = (int32_t)codes[i + 1], pairs[i + 3] = (int32_t)codes[i + 3];
        }
        memcpy(block->steps, pairs, sizeof pairs);
    } else {
        memcpy(block->steps, codes, sizeof codes);
    }
}

void round_rows(const struct linear *layer, const float *x, i64 rows, char *rounded) {
    const i64 width = WIDTH(layer->bits, layer->codebook);
    for (i64 row = 0; row < rows; row++, x += layer->inputs) {
        for (i64 block = 0; block < blocks_of(layer); block++) {
            i64 first = block * BLOCK_INPUTS, count = smaller(BLOCK_INPUTS, layer->inputs - first);
            const float *inputs = x + first;
            float gathered[BLOCK_INPUTS];
            if (layer->order || count < BLOCK_INPUTS) {
                for (i64 i = 0, k = first; i < BLOCK_INPUTS; i++, k++) {
                    gathered[i] = i < count ? x[layer->order ? layer->order[k] : k] : 0;
                }
                inputs = gathered;
            }
            char *target = rounded + (block * rows + row) * rounded_bytes(width);
            round_block((struct rounded *)target, inputs, width);
        }
    }
}

// Each byte's number, as an unsigned code of the codebook's width.
INLINE words look_up(words codes, const int codebook) {
    static const int64_t tables[][2] = {
        [E2M1] = {0x1c18161413121110, 0x04080a0c0d0e0f10},
        [IQ4] = {0x766a5d4f3f2d1801, 0xf1d9c5b5a6998d81},
    };
    const int64_t *table = tables[codebook];
#if defined(X86)
    X86_INTEGERS zero = {0}, repeated = X86(unpacklo_epi64)(zero + table[0], zero + table[1]);
    return (words)X86(shuffle_epi8)(repeated, (X86_INTEGERS)codes);
#elif defined(NEON)
    return (words)vqtbl1q_u8(vld1q_u8((const uint8_t *)table), (uint8x16_t)codes);
#else
    uint8_t *bytes = (uint8_t *)&codes;
    for (int i = 0; i < 4 * LANES; i++) bytes[i] = ((const uint8_t *)table)[bytes[i]];
    return codes;
#endif
}

// Quad `quad` of a field that has `width` bits of each code.
INLINE words field(const words *codes, const int quad, const int width) {
    const int each = 8 / width;
    return codes[quad / each] >> quad % each * width & 0x01010101u * ((1 << width) - 1);
}

// The codes of inputs [4 * quad, 4 * quad + 4), a byte each.
INLINE words unpack(const words *codes, const int quad, const int bits, const int codebook) {
    const int low = bits == 8 ? 8 : bits >= 4 ? 4 : 2;
    words own = field(codes, quad, low);
    if (bits > low) return own | field(codes + low, quad, bits - low) << low;
    return codebook ? look_up(own, codebook) : own;
}

// Of vector `v`'s scales or offsets.
INLINE floats factors(const char *block, int plane, int v, int bits) {
    return load_float16(block + (2 * bits + plane) * sizeof(words) + v * sizeof(words) / 2);
}

// Left to itself, a compiler fuses these for some counts of rows and not for others.
INLINE floats fused(floats a, floats b, floats c) {
#ifdef X86
    return X86(fmadd_ps)(a, b, c);
#elif defined(NEON)
    return vfmaq_f32(c, a, b);
#else
    FOR_UNROLLED (int lane = 0; lane < LANES; lane++) c[lane] = fmaf(a[lane], b[lane], c[lane]);
    return c;
#endif
}

// A panel's block, as the products take it.
struct unpacked {
    words steps[BLOCK_INPUTS][2];
    floats planes[4][2];
};

INLINE void unpack_block(struct unpacked *target, const char *block, const int bits,
                         const bool offsets, const int book) {
    const int width = WIDTH(bits, book), per_step = PER_STEP(width);
    FOR_UNROLLED (int v = 0; v < 2; v++) {
        FOR_UNROLLED (int s = 0; s < BLOCK_INPUTS / per_step; s++) {
            words quad = unpack((const words *)block + v * bits, s * per_step / 4, bits, book);
            if (SIGNED(width)) quad ^= 0x80808080;
            target->steps[s][v] = operand(quad, s % (4 / per_step), per_step);
        }
        FOR_UNROLLED (int plane = 0; plane < HALVES(bits) * (1 + offsets); plane++) {
            target->planes[plane][v] = factors(block, plane, v, bits);
        }
    }
}

INLINE void add_rows(floats *restrict sums, const struct unpacked *block, const char *rounded,
                     const int rows, const int bits, const bool offsets, const int width) {
    const int halves = HALVES(bits), steps = BLOCK_INPUTS / PER_STEP(width) / halves;
    FOR_UNROLLED (int h = 0; h < halves; h++) {
        floats whole[MOST_DOT_ROWS][2];
        const uint32_t *inputs = ((const struct rounded *)rounded)->steps + h * steps;
        dot(whole, rows, block->steps + h * steps, inputs, rounded_bytes(width) / 4, steps, width);
        FOR_UNROLLED (int i = 0; i < 2 * rows; i++) {
            const struct rounded *row = (const void *)(rounded + i / 2 * rounded_bytes(width));
            float total = halves == 1 ? row->total : row->centred[h] / -(1 << (bits - 1));
            floats product = fused(whole[i / 2][i % 2], splat(row->scale), splat(row->centred[h]));
            sums[i] = fused(product, block->planes[h][i % 2], sums[i]);
            if (offsets) sums[i] = fused(splat(total), block->planes[halves + h][i % 2], sums[i]);
        }
    }
}

INLINE void add_block(floats *sums, const char *block, const char *rounded, i64 rows,
                      const bool one_tile, const int bits, const bool offsets, const int book) {
    const int width = WIDTH(bits, book), tall = DOT_ROWS(width);
    struct unpacked own;
    unpack_block(&own, block, bits, offsets, book);
    if (one_tile) return add_rows(sums, &own, rounded, rows, bits, offsets, width);
    for (i64 height; rows; rows -= height) {
        __asm__("" ::"r"(&own) : "memory");  // Or the weights would take the sums' registers.
        if (rows >= tall) add_rows(sums, &own, rounded, height = tall, bits, offsets, width);
        else if (rows >= 2) add_rows(sums, &own, rounded, height = 2, bits, offsets, width);
        else add_rows(sums, &own, rounded, height = 1, bits, offsets, width);
        sums += 2 * height, rounded += height * rounded_bytes(width);
    }
}

INLINE void multiply(floats *sums, const char *weight, const char *rounded, i64 blocks, i64 rows,
                     i64 streams, i64 apart, const int bits, const bool offsets, const int book) {
    const i64 bytes = block_bytes(bits, offsets), width = WIDTH(bits, book);
    for (i64 b = 0; b < blocks; b++, weight += bytes, rounded += rows * rounded_bytes(width)) {
        for (i64 stream = 0; stream < streams; stream++) {
            const char *block = weight + stream * apart;
            FOR_UNROLLED (int line = 0; line < bytes; line += 64) {
                __builtin_prefetch(block + AHEAD_BYTES + line);
            }
            floats *own = sums + 2 * stream * rows;
            // Very few rows take the codes straight from registers.
            if (rows == 1) add_block(own, block, rounded, 1, true, bits, offsets, book);
            else if (rows == 2) add_block(own, block, rounded, 2, true, bits, offsets, book);
            else if (rows == 3) add_block(own, block, rounded, 3, true, bits, offsets, book);
            else add_block(own, block, rounded, rows, false, bits, offsets, book);
        }
    }
}

INLINE void widen_block(float *weights, const struct linear *layer, const char *block, i64 first,
                        const int bits, const bool offsets, const int book) {
    for (int v = 0; v < 2; v++) {
        FOR_UNROLLED (int quad = 0; quad < QUADS; quad++) {
            const int half = quad * HALVES(bits) / QUADS;
            floats scale = factors(block, half, v, bits);
            floats offset = offsets ? factors(block, HALVES(bits) + half, v, bits) : splat(0);
            words codes = unpack((const words *)block + v * bits, quad, bits, book);
            FOR_UNROLLED (int i = 0; i < 4; i++) {
                i64 k = first + 4 * quad + i;
                floats centred = (floats)operand(codes, i, 1) - (float)(1 << (WIDTH(bits, book) - 1));
                if (layer->order && k < layer->inputs) k = layer->order[k];
                ((floats *)weights)[2 * k + v] = centred * scale + offset;
            }
        }
    }
}

#define DEFINE(name, ...)                                                                         \
    static void multiply_##name(floats *sums, const char *weight, const char *x, i64 blocks,      \
                                i64 rows, i64 streams, i64 apart) {                               \
        multiply(sums, weight, x, blocks, rows, streams, apart, __VA_ARGS__);                     \
    }                                                                                             \
    static void widen_##name(float *weights, struct linear layer, const char *block, i64 first) { \
        widen_block(weights, &layer, block, first, __VA_ARGS__);                                  \
    }
#define LIST(name, bits, offsets, book) [bits][offsets][book] = {multiply_##name, widen_##name},
#define FOR_KINDS(DO)                                                                             \
    DO(2_1, 2, 1, 0) DO(3_0, 3, 0, 0) DO(4_0, 4, 0, 0) DO(4_1, 4, 1, 0) DO(mxfp4, 4, 0, E2M1)     \
    DO(iq4, 4, 0, IQ4) DO(5_0, 5, 0, 0) DO(5_1, 5, 1, 0) DO(6_0, 6, 0, 0) DO(8_0, 8, 0, 0)        \
    DO(8_1, 8, 1, 0)

FOR_KINDS(DEFINE)
static const struct kind {
    __typeof__(multiply_4_0) *multiply;
    __typeof__(widen_4_0) *widen;
} kinds[][2][3] = {FOR_KINDS(LIST)};

INLINE const struct kind *kind_of(const struct linear *layer) {
    return &kinds[layer->bits][layer->offsets][layer->codebook];
}

void multiply_rounded(const struct linear *layer, floats sums[], const char *rounded, i64 rows,
                      i64 panel, i64 streams, i64 apart) {
    i64 blocks = blocks_of(layer), bytes = blocks * block_bytes(layer->bits, layer->offsets);
    memset(sums, 0, 2 * streams * rows * sizeof(floats));
    kind_of(layer)->multiply(sums, layer->weight + panel * bytes, rounded, blocks, rows, streams,
                             apart * bytes);
}

void widen_panel(const struct linear *layer, i64 panel, float *weights) {
    i64 blocks = blocks_of(layer), bytes = block_bytes(layer->bits, layer->offsets);
    for (i64 b = 0; b < blocks; b++) {
        const char *block = layer->weight + (panel * blocks + b) * bytes;
        for (i64 line = 0; line < bytes; line += 64) __builtin_prefetch(block + AHEAD_BYTES + line);
        kind_of(layer)->widen(weights, *layer, block, b * BLOCK_INPUTS);
    }
}
