// Sums of products of integers: of unsigned weight codes and signed input codes, or of KV.
// Every path gives the same integers. -DDOT=... chooses one, for tests.
#pragma once

#include "vector.h"

#define DOT_PORTABLE 0
#define DOT_AVX2 1
#define DOT_VNNI 2
#define DOT_SDOT 3

#if defined(__aarch64__) && LANES == 4
#define NEON
#include <arm_neon.h>
#endif

#if defined(AVX512) && defined(__AVX512BW__)
#define X86(name) _mm512_##name
#define X86_INTEGERS __m512i
#elif defined(__AVX2__) && LANES == 8
#define X86(name) _mm256_##name
#define X86_INTEGERS __m256i
#endif

#if defined(X86) && defined(__AVX512VNNI__) && defined(__AVX512VL__)
#define VNNI(name) X86(name##_epi32)
#elif defined(X86) && defined(__AVXVNNI__) && LANES == 8
#define VNNI(name) _mm256_##name##_avx_epi32
#endif

#ifndef DOT
#if defined(VNNI)
#define DOT DOT_VNNI
#elif defined(X86)
#define DOT DOT_AVX2
#elif defined(NEON) && defined(__ARM_FEATURE_DOTPROD)
#define DOT DOT_SDOT
#else
#define DOT DOT_PORTABLE
#endif
#endif

// How many products a lane takes in one step: of bytes, of 16-bit integers, or of floats, which
// hold these sums exactly. AVX2's byte products are summed in 16 bits, which 8-bit codes overflow.
#define PER_STEP(bits) (4 >> (2 * (DOT == DOT_PORTABLE) + (DOT == DOT_AVX2) * ((bits) == 8)))

// Arm's products are of signed bytes, so 8-bit codes are centred first. The others fit as they are.
#define SIGNED(bits) (DOT == DOT_SDOT && (bits) == 8)

typedef int16_t shorts __attribute__((vector_size(4 * LANES)));

// Step `i` of the `4 / per_step` that four codes in each lane make.
INLINE words operand(words quad, const int i, const int per_step) {
    if (per_step == 4) return quad;
    if (per_step == 2) return quad >> 8 * i & 0x00ff00ff;
    return (words)__builtin_convertvector((ints)(quad >> 8 * i & 0xff), floats);
}

INLINE ints add_byte_products(ints sums, words weights, words inputs) {
#if DOT == DOT_SDOT
    return (ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
#elif defined(VNNI)
    return (ints)VNNI(dpbusd)((X86_INTEGERS)sums, (X86_INTEGERS)weights, (X86_INTEGERS)inputs);
#else
    FOR_UNROLLED (int i = 0; i < 4; i++) {
        sums += (ints)(weights >> 8 * i & 0xff) * ((ints)(inputs << (24 - 8 * i)) >> 24);
    }
    return sums;
#endif
}

// Whether pairs of 16-bit integers are multiplied sooner than floats.
#define SHORT_PRODUCTS (DOT == DOT_AVX2 || DOT == DOT_VNNI)
#if SHORT_PRODUCTS
#define IF_SHORT_PRODUCTS(...) __VA_ARGS__
#else
#define IF_SHORT_PRODUCTS(...)
#endif

INLINE ints add_short_products(ints sums, words a, words b) {
#if defined(VNNI)
    return (ints)VNNI(dpwssd)((X86_INTEGERS)sums, (X86_INTEGERS)a, (X86_INTEGERS)b);
#elif defined(X86)
    return sums + (ints)X86(madd_epi16)((X86_INTEGERS)a, (X86_INTEGERS)b);
#else
    sums += ((ints)a >> 16) * ((ints)b >> 16);
    return sums + ((ints)(a << 16) >> 16) * ((ints)(b << 16) >> 16);
#endif
}

// Rounds two vectors to 16-bit integers, and pairs them lane by lane.
INLINE words rounded_pairs(floats first, floats second) {
    return ((words)(first + 0x1.8p23f) & 0xffff) | (words)(second + 0x1.8p23f) << 16;
}

// Keeps a sum in its turn. Compilers would finish one sum after another, and each would then wait
// on its own last step.
#ifdef X86
#define IN_TURN(sum) __asm__ volatile("" : "+v"(sum))
#else
#define IN_TURN(sum)
#endif

// As many rows as leave their sums in registers. At 5 and 6 bits, AVX2 needs two for each.
#define MOST_DOT_ROWS 4
#define DOT_ROWS(bits) (DOT == DOT_AVX2 && LANES == 8 && ((bits) == 5 || (bits) == 6) ? 3 : 4)

// A sum of products as they come: in floats, in 32 bits, or in 16 until they might overflow.
struct sum {
    floats exact;
    ints whole;
    shorts partial;
};

INLINE void add_step(struct sum *sum, words weights, words inputs, const int step, const int steps,
                     const int bits) {
#if DOT == DOT_PORTABLE
    sum->exact += (floats)weights * (floats)inputs;
#elif DOT == DOT_AVX2
    if (bits == 8) {
        sum->whole = add_short_products(sum->whole, weights, inputs);
    } else {
        sum->partial += (shorts)X86(maddubs_epi16)((X86_INTEGERS)weights, (X86_INTEGERS)inputs);
        IN_TURN(sum->partial);
        if ((step + 1) % (128 >> bits) && step + 1 < steps) return;
        sum->whole = add_short_products(sum->whole, (words)sum->partial, (words){0} + 0x10001);
        sum->partial = (shorts){0};
    }
    IN_TURN(sum->whole);
#else
    sum->whole = add_byte_products(sum->whole, weights, inputs);
    IN_TURN(sum->whole);
#endif
}

// Two vectors of weights, times each of some rows whose steps lie `apart` words from the next's.
INLINE void dot(floats results[][2], const int rows, const words weights[][2],
                const uint32_t *inputs, const i64 apart, const int steps, const int bits) {
    struct sum sums[MOST_DOT_ROWS][2] = {0};
    FOR_UNROLLED (int s = 0; s < steps; s++) {
        words own[2] = {weights[s][0], weights[s][1]};
        IN_TURN(own[0]);
        IN_TURN(own[1]);
        FOR_UNROLLED (int r = 0; r < rows; r++) {
            words x = (words){0} + inputs[r * apart + s];
            FOR_UNROLLED (int v = 0; v < 2; v++) add_step(&sums[r][v], own[v], x, s, steps, bits);
        }
    }
    FOR_UNROLLED (int i = 0; i < 2 * rows; i++) {
        const struct sum *sum = &sums[i / 2][i % 2];
        results[i / 2][i % 2] = DOT ? __builtin_convertvector(sum->whole, floats) : sum->exact;
    }
}
