// Vectors as wide as the processor's, in the compiler's portable vector extensions.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#if defined(__AVX512F__) && LANES == 16
#define AVX512
#endif
#ifdef __AVX__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__  // Given a count, it unrolls before inlining has made the bounds constant.
#define FOR_UNROLLED _Pragma("clang loop unroll(full)") for
#else
#define FOR_UNROLLED _Pragma("GCC unroll 32") for
#endif
#define FOR_UNROLLED_TWICE _Pragma("GCC unroll 2") for
#define FOR_UNROLLED_OFTEN _Pragma("GCC unroll 8") for
#define EXPORT __attribute__((visibility("default")))
#define LOG2_E 1.44269504f

typedef int64_t i64;
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

// In PAIRS, two bfloat16 numbers that follow each other in a sum count as one: see pairs.h.
// INT8 and INT4 are for KV, which is multiplied in SHORTS: such pairs of 16-bit integers.
// Blocks are integer weights, whose inputs are rounded to 8 bits or left whole.
enum format {
    FLOAT32, BFLOAT16, FLOAT16, PAIRS, SHORTS, INT8, INT4, ROUNDED_BLOCKS, WIDENED_BLOCKS
};

INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 larger(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 divide_up(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE bool in_pairs(enum format format) { return format == PAIRS || format == SHORTS; }
INLINE i64 size_of(enum format format) { return format == FLOAT32 || in_pairs(format) ? 4 : 2; }

INLINE floats load(const void *source) {
    floats vector;
    memcpy(&vector, source, sizeof vector);
    return vector;
}

INLINE void store(void *target, floats vector) { memcpy(target, &vector, sizeof vector); }
INLINE floats splat(float value) { return value - (floats){0}; }

// For a few vectors' worth, where calling memcpy would cost more than the copy.
INLINE void copy(char *target, const char *source, i64 bytes) {
    i64 at = 0, step = sizeof(floats);
    for (; at + step <= bytes; at += step) {
        floats vector = load(source + at);
        __asm__("" ::: "memory");  // Or the compiler turns the loop back into memcpy.
        store(target + at, vector);
    }
    if (at < bytes) memcpy(target + at, source + at, bytes - at);
}

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

INLINE floats maximum(floats a, floats b) {
#ifdef AVX512
    return _mm512_max_ps(a, b);
#elif defined(__AVX__) && LANES == 8
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE floats magnitude(floats x) { return (floats)((ints)x & INT32_MAX); }

INLINE float lane_sum(floats vector) {
    float sum = 0;
    FOR_UNROLLED (int lane = 0; lane < LANES; lane++) sum += vector[lane];
    return sum;
}

INLINE float lane_maximum(floats vector) {
    float most = vector[0];
    FOR_UNROLLED (int lane = 1; lane < LANES; lane++) {
        most = vector[lane] > most ? vector[lane] : most;
    }
    return most;
}

// For magnitudes below 2^22, with ties to even.
INLINE floats nearest(floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

// 2^x for x <= 0, within 2e-7 of it. Exactly 0 far below, which keeps denormals out of products.
INLINE floats power_of_two(floats x) {
    const float rounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    floats rounded = x + rounder;
    floats f = x - (rounded - rounder);
    floats p = (f * 1.32647273e-3f + 9.67151299e-3f) * f + 5.55073358e-2f;
    p = ((p * f + 0.240222424f) * f + 0.693147004f) * f + 1.0f;
    return (floats)(~(words)(x < -80.0f) & ((words)p + ((words)rounded << 23)));
}

INLINE floats sigmoid(floats x) {
    floats small = power_of_two(magnitude(x) * -LOG2_E);
    return choose(x < 0.0f, small, splat(1)) / (1.0f + small);
}

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ints){__VA_ARGS__})
#endif

// Lanes come in quads, and shuffles within a quad are the cheap ones.
#define ALTERNATE(at) at, at + 2, LANES + at, LANES + at + 2
#define QUAD(at) at, at + 1, at + 2, at + 3
#if LANES == 4
#define OF_LANES(odd) ALTERNATE(odd)
#define OF_QUADS(odd) QUAD(4 * odd)
#elif LANES == 8
#define OF_LANES(odd) ALTERNATE(odd), ALTERNATE(4 + odd)
#define OF_QUADS(odd) QUAD(4 * odd), QUAD(8 + 4 * odd)
#else
#define OF_LANES(odd) ALTERNATE(odd), ALTERNATE(4 + odd), ALTERNATE(8 + odd), ALTERNATE(12 + odd)
#define OF_QUADS(odd) QUAD(4 * odd), QUAD(8 + 4 * odd), QUAD(16 + 4 * odd), QUAD(24 + 4 * odd)
#endif

// Lane i of the result is the sum of sources[i].
INLINE floats lane_sums(const floats sources[LANES]) {
    floats vectors[LANES];
    FOR_UNROLLED (int i = 0; i < LANES; i++) vectors[i] = sources[i];
    FOR_UNROLLED (int left = LANES / 2; left >= 1; left /= 2) {
        FOR_UNROLLED (int i = 0; i < left; i++) {
            floats a = vectors[2 * i], b = vectors[2 * i + 1];
            vectors[i] = left >= LANES / 4
                             ? SHUFFLE(a, b, OF_LANES(0)) + SHUFFLE(a, b, OF_LANES(1))
                             : SHUFFLE(a, b, OF_QUADS(0)) + SHUFFLE(a, b, OF_QUADS(1));
        }
    }
    return vectors[0];
}

// The lanes of two vectors in turn, from lane `at` on.
#define ZIP_2(at) at, LANES + at, at + 1, LANES + at + 1
#if LANES == 4
#define ZIP(at) ZIP_2(at)
#elif LANES == 8
#define ZIP(at) ZIP_2(at), ZIP_2(at + 2)
#else
#define ZIP(at) ZIP_2(at), ZIP_2(at + 2), ZIP_2(at + 4), ZIP_2(at + 6)
#endif

INLINE void transpose_square(floats rows[LANES]) {
    FOR_UNROLLED (int done = 1; done < LANES; done *= 2) {
        floats zipped[LANES];
        FOR_UNROLLED (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP(0));
            zipped[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP(LANES / 2));
        }
        FOR_UNROLLED (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}

// Copies `height` rows of `width` numbers into as many columns.
INLINE void transpose(float *target, i64 target_stride, const float *source, i64 source_stride,
                      i64 height, i64 width) {
    for (i64 row = 0; row < height; row += LANES) {
        for (i64 column = 0; column < width; column += LANES) {
            const float *from = source + row * source_stride + column;
            float *to = target + column * target_stride + row;
            if (row + LANES <= height && column + LANES <= width) {
                floats square[LANES];
                FOR_UNROLLED (int i = 0; i < LANES; i++) square[i] = load(from + i * source_stride);
                transpose_square(square);
                FOR_UNROLLED (int i = 0; i < LANES; i++) store(to + i * target_stride, square[i]);
                continue;
            }
            for (i64 i = 0; i < smaller(LANES, height - row); i++) {
                for (i64 j = 0; j < smaller(LANES, width - column); j++) {
                    memcpy(to + j * target_stride + i, from + i * source_stride + j, sizeof(float));
                }
            }
        }
    }
}

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE void widen(float *restrict target, const void *source, i64 count, enum format format) {
    const uint16_t *restrict halves = source;
    if (format == FLOAT32) {
        memcpy(target, source, 4 * count);
    } else if (format == BFLOAT16) {
        for (i64 i = 0; i < count; i++) target[i] = from_bits((uint32_t)halves[i] << 16);
    } else {
        // Moves the exponent and fraction into place, then corrects the exponent's bias.
        for (i64 i = 0; i < count; i++) {
            uint32_t half = halves[i];
            target[i] = from_bits((half & 0x8000) << 16 | (half & 0x7fff) << 13) * 0x1p112f;
        }
    }
}

INLINE floats load_float16(const void *source) {
#ifdef AVX512
    return _mm512_cvtph_ps(_mm256_loadu_si256(source));
#elif defined(__F16C__) && LANES == 8
    return _mm256_cvtph_ps(_mm_loadu_si128(source));
#else
    float numbers[LANES];
    widen(numbers, source, LANES, FLOAT16);
    return load(numbers);
#endif
}

// The nearest, with ties to even.
INLINE uint32_t to_bfloat16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Stores as float32 or bfloat16.
INLINE void narrow(void *target, const float *restrict source, i64 count, enum format format) {
    if (format == FLOAT32) {
        memcpy(target, source, 4 * count);
        return;
    }
    uint16_t *restrict halves = target;
    for (i64 i = 0; i < count; i++) halves[i] = to_bfloat16(source[i]);
}
