// bfloat16 numbers multiplied as they are, two to a lane: twice float32's rate, where a processor
// has the instruction. Elsewhere -DPAIRED=1 emulates it, for tests.
#pragma once

#include "vector.h"

#if defined(AVX512) && defined(__AVX512BF16__)
#define PAIR_INSTRUCTIONS
#endif

// Processors with AMX have the instruction too, but their fast products are AMX's own.
#ifndef PAIRED
#if defined(PAIR_INSTRUCTIONS) && !defined(__AMX_BF16__)
#define PAIRED 1
#else
#define PAIRED 0
#endif
#endif

#if PAIRED
#define IF_PAIRED(...) __VA_ARGS__
#else
#define IF_PAIRED(...)
#endif

INLINE floats add_pair_products(floats sums, words a, words b) {
#ifdef PAIR_INSTRUCTIONS
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#else
    sums += (floats)(a & 0xffff0000) * (floats)(b & 0xffff0000);
    return sums + (floats)(a << 16) * (floats)(b << 16);
#endif
}

// Rounds `count` numbers, and pairs an odd one out with zero. `target` may be `source`.
INLINE void pair_up(uint32_t *target, const float *source, i64 count) {
    i64 i = 0;
#ifdef PAIR_INSTRUCTIONS
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        floats first = load(source + i), second = load(source + i + LANES);
        store(target + i / 2, (floats)_mm512_cvtne2ps_pbh(second, first));
    }
#endif
    for (; i < count; i += 2) {
        uint32_t second = i + 1 < count ? to_bfloat16(source[i + 1]) : 0;
        uint32_t pair = to_bfloat16(source[i]) | second << 16;
        memcpy(target + i / 2, &pair, sizeof pair);
    }
}

// Pairs each number of one bfloat16 row with the same number of another.
INLINE void interleave(uint32_t *restrict target, const void *first, const void *second,
                       i64 count) {
    const uint16_t *restrict low = first, *restrict high = second;
    for (i64 i = 0; i < count; i++) target[i] = low[i] | (uint32_t)high[i] << 16;
}

// Pairs two vectors lane by lane, and drops their low bits.
INLINE words truncated_pairs(floats first, floats second) {
    return (words)first >> 16 | ((words)second & 0xffff0000);
}

// 2^x for x <= 0, as `power_of_two`, but within 1e-4: bfloat16 keeps far less.
INLINE floats rough_power_of_two(floats x) {
#ifdef AVX512
    floats f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF);
    floats p = ((f * 7.80245e-2f + 0.226067f) * f + 0.695834f) * f + 1.0f;
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-80), _CMP_NLT_UQ), p, x);
#else
    return power_of_two(x);
#endif
}
