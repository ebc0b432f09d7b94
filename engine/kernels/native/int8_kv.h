// Keys and values in 8 bits. attention/int8_kv.py defines a row: codes, shifts, and a scale.
#pragma once

#include "vector.h"

INLINE i64 row_bytes(i64 dim, enum format format) {
    return format == INT8 ? dim + 4 * divide_up(dim, 32) + 4 : dim * size_of(format);
}

INLINE uint32_t word_at(const char *source) {
    uint32_t word;
    memcpy(&word, source, sizeof word);
    return word;
}

INLINE floats load_int8(const char *source) {
#ifdef AVX512
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)source)));
#elif defined(__AVX2__) && LANES == 8
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)source)));
#else
    floats vector;
    FOR_UNROLLED (int lane = 0; lane < LANES; lane++) vector[lane] = (int8_t)source[lane];
    return vector;
#endif
}

INLINE float int8_scale(const char *row, i64 dim) {
    return from_bits(word_at(row + row_bytes(dim, INT8) - 4));
}

// What a code is worth in LANES components from `d` on, and in their partners in the other half.
INLINE floats int8_steps(const char *row, i64 d, i64 dim) {
    words places;
    FOR_UNROLLED (int lane = 0; lane < LANES; lane++) places[lane] = 2 * lane;
    words shifts = ((words){0} + word_at(row + dim + d / 16 * 4)) >> (places + (uint32_t)d % 16 * 2);
#ifdef AVX512
    floats steps = _mm512_set4_ps(0x1p-6f, 0x1p-4f, 0x1p-2f, 1) * int8_scale(row, dim);
    return _mm512_permutevar_ps(steps, (__m512i)shifts);
#else
    return (floats)((words)splat(1) - ((shifts & 3) << 24)) * int8_scale(row, dim);
#endif
}

INLINE void widen_int8(float *restrict target, const char *row, i64 dim) {
    i64 d = 0, half = dim / 2;
    for (; d + LANES <= half; d += LANES) {
        floats steps = int8_steps(row, d, dim);
        store(target + d, load_int8(row + d) * steps);
        store(target + half + d, load_int8(row + half + d) * steps);
    }
    for (; d < half; d++) {
        int shift = row[dim + d / 4] >> d % 4 * 2 & 3;
        float scale = int8_scale(row, dim) / (1 << 2 * shift);
        target[d] = (int8_t)row[d] * scale, target[half + d] = (int8_t)row[half + d] * scale;
    }
}

INLINE void narrow_int8(char *restrict row, const float *restrict x, i64 dim, bool is_key) {
    i64 half = dim / 2, shift_bytes = row_bytes(dim, INT8) - dim - 4;
    int32_t top_bits = 0, shifts[4 * shift_bytes];
    for (i64 d = 0; d < dim; d++) {
        // As integers, which the compiler may compare in any order.
        int32_t bits = word_at((const char *)(x + d)) & INT32_MAX;
        top_bits = bits > top_bits ? bits : top_bits;
    }
    float top = from_bits(top_bits), scale = top / 127, inverse = top > 1e-30f ? 127 / top : 0;
    memset(shifts, 0, sizeof shifts);
    for (i64 d = 0; d < half; d++) {
        float low = fabsf(x[d]), high = fabsf(x[half + d]), most = low > high ? low : high;
        shifts[d] = is_key * ((4 * most <= top) + (16 * most <= top) + (64 * most <= top));
        float factor = inverse * (1 << 2 * shifts[d]);
        row[d] = (int32_t)rintf(x[d] * factor);
        row[half + d] = (int32_t)rintf(x[half + d] * factor);
    }
    for (i64 i = 0; i < shift_bytes; i++) {
        const int32_t *four = shifts + 4 * i;
        row[dim + i] = four[0] | four[1] << 2 | four[2] << 4 | four[3] << 6;
    }
    memcpy(row + dim + shift_bytes, &scale, sizeof scale);
}
