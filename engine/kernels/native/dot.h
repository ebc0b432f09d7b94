// Sums of products of a block's unsigned weight codes and a row's signed input codes.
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
#define VNNI_INSTRUCTION X86(dpbusd_epi32)
#elif defined(X86) && defined(__AVXVNNI__) && LANES == 8
#define VNNI_INSTRUCTION _mm256_dpbusd_avx_epi32
#endif

#ifndef DOT
#if defined(VNNI_INSTRUCTION)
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
#elif defined(VNNI_INSTRUCTION)
    return (ints)VNNI_INSTRUCTION((X86_INTEGERS)sums, (X86_INTEGERS)weights, (X86_INTEGERS)inputs);
#else
    FOR_UNROLLED (int i = 0; i < 4; i++) {
        sums += (ints)(weights >> 8 * i & 0xff) * ((ints)(inputs << (24 - 8 * i)) >> 24);
    }
    return sums;
#endif
}

INLINE floats dot(const words weights[], const words inputs[], const int steps, const int bits) {
#if DOT == DOT_VNNI || DOT == DOT_SDOT
    ints sums = {0};
    FOR_UNROLLED (int s = 0; s < steps; s++) sums = add_byte_products(sums, weights[s], inputs[s]);
    return __builtin_convertvector(sums, floats);
#elif DOT == DOT_AVX2
    ints sums = {0};
    shorts partial = {0};
    FOR_UNROLLED (int s = 0; s < steps; s++) {
        X86_INTEGERS w = (X86_INTEGERS)weights[s], x = (X86_INTEGERS)inputs[s];
        if (bits == 8) {
            sums += (ints)X86(madd_epi16)(w, x);
            continue;
        }
        partial += (shorts)X86(maddubs_epi16)(w, x);
        if ((s + 1) % (128 >> bits) == 0 || s + 1 == steps) {  // One more step could overflow.
            sums += (ints)X86(madd_epi16)((X86_INTEGERS)partial, X86(set1_epi16)(1));
            partial = (shorts){0};
        }
    }
    return __builtin_convertvector(sums, floats);
#else
    floats sums[2] = {0};
    FOR_UNROLLED (int s = 0; s < steps; s++) sums[s % 2] += (floats)weights[s] * (floats)inputs[s];
    return sums[0] + sums[1];
#endif
}
