// Keys and values in 8 bits or in 4. attention/quantized_kv.py defines their rows.
#pragma once

#include "dot.h"

// A key's code times this is a whole number after any shift.
#define KEY_UNIT 64

INLINE bool is_quantized(enum format format) { return format == INT8 || format == INT4; }

INLINE i64 row_bytes(i64 dim, enum format format) {
    return is_quantized(format) ? dim + 4 * divide_up(dim, 32) + 4 : dim * size_of(format);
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

// In each lane's lowest two bits: the shifts of LANES pairs from `d` on.
INLINE words int8_shifts(const char *row, i64 d, i64 dim) {
    words places;
    FOR_UNROLLED (int lane = 0; lane < LANES; lane++) places[lane] = 2 * lane;
    return ((words){0} + word_at(row + dim + d / 16 * 4)) >> (places + (uint32_t)d % 16 * 2);
}

// LANES codes from each of two places, paired as 16-bit integers.
INLINE words load_pairs(const char *first, const char *second) {
#if defined(X86) && LANES == 16
    __m128i a = _mm_loadu_si128((const void *)first), b = _mm_loadu_si128((const void *)second);
    __m256i pairs = _mm256_set_m128i(_mm_unpackhi_epi8(a, b), _mm_unpacklo_epi8(a, b));
    return (words)_mm512_cvtepi8_epi16(pairs);
#elif defined(X86)
    __m128i a = _mm_loadl_epi64((const void *)first), b = _mm_loadl_epi64((const void *)second);
    return (words)_mm256_cvtepi8_epi16(_mm_unpacklo_epi8(a, b));
#else
    return rounded_pairs(load_int8(first), load_int8(second));
#endif
}

// A key's components from `d` on, each with its partner, in its scale over KEY_UNIT.
INLINE words key_pairs(const char *row, i64 d, i64 dim) {
    const uint32_t units = 0x10001 * KEY_UNIT;
    words shifts = int8_shifts(row, d, dim), factors;
#ifdef X86
    FOR_UNROLLED (int lane = 0; lane < LANES; lane++) factors[lane] = units >> lane % 4 * 2;
    factors = (words)X86(permutevar_ps)((floats)factors, (X86_INTEGERS)shifts);
#else
    factors = ((words){0} + units) >> (shifts & 3) * 2;
#endif
    return (words)((shorts)load_pairs(row + d, row + dim / 2 + d) * (shorts)factors);
}

INLINE void widen_int8(float *restrict target, const char *row, i64 dim) {
    i64 d = 0, half = dim / 2;
    for (; d + LANES <= half; d += LANES) {
        floats steps = (floats)((words)splat(1) - ((int8_shifts(row, d, dim) & 3) << 24));
        steps *= int8_scale(row, dim);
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

// In place.
INLINE void hadamard(float *x, i64 dim) {
    i64 size = dim & -dim;
    float scale = 1 / sqrtf(size);
    for (i64 d = 0; d < dim; d += LANES) {
        floats own = load(x + d) * scale;
        ints lanes;
        FOR_UNROLLED (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
        FOR_UNROLLED (int apart = 1; apart < LANES; apart *= 2) {
            floats partners;
            FOR_UNROLLED (int lane = 0; lane < LANES; lane++) partners[lane] = own[lane ^ apart];
            own = partners + choose((lanes & apart) == 0, own, -own);
        }
        store(x + d, own);
    }
    for (i64 apart = LANES; apart < size; apart *= 2) {
        for (i64 d = 0; d < dim; d += LANES) {
            if (d & apart) continue;
            floats low = load(x + d), high = load(x + d + apart);
            store(x + d, low + high), store(x + d + apart, low - high);
        }
    }
}

INLINE floats odd_codes(floats x, float half) {
    return 2 * -maximum(-maximum(nearest(x - 0.5f), splat(-half)), splat(1 - half)) + 1;
}

// Replaces a vector with its codes, which count from 0, and returns their scale.
INLINE float choose_codes(float *x, i64 dim, float half) {
    hadamard(x, dim);
    floats most = splat(1e-30f), squares = splat(0);
    for (i64 d = 0; d < dim; d += LANES) most = maximum(magnitude(load(x + d)), most);
    float top = lane_maximum(most), best_fit = -1, best_reach = 0, best_along = 0;
    for (i64 d = 0; d < dim; d += LANES) {
        floats unit = load(x + d) / top;
        store(x + d, unit), squares += unit * unit;
    }
    for (float reach = half - 0.5f; reach <= half + 1; reach += 0.5f) {
        floats products = splat(0), sizes = splat(0);
        for (i64 d = 0; d < dim; d += LANES) {
            floats odd = odd_codes(load(x + d) * reach, half);
            products += odd * load(x + d), sizes += odd * odd;
        }
        float along = lane_sum(products), fit = along * along / lane_sum(sizes);
        if (fit > best_fit) best_fit = fit, best_reach = reach, best_along = along;
    }
    for (i64 d = 0; d < dim; d += LANES) {
        store(x + d, (odd_codes(load(x + d) * best_reach, half) - 1) / 2 + half);
    }
    return top * lane_sum(squares) / (best_along > 1 ? best_along : 1);
}

// Overwrites the key and the value.
INLINE void narrow_int4(char *restrict row, float *key, float *value, i64 dim) {
    uint32_t scales = to_bfloat16(choose_codes(key, dim, 16));
    scales |= to_bfloat16(choose_codes(value, dim, 8)) << 16;
    for (i64 d = 0; d < dim; d++) row[d] = (int32_t)key[d] >> 1 << 4 | (int32_t)value[d];
    for (i64 d = 0; d < dim; d += 32) {
        uint32_t lowest = 0;
        for (int i = 0; i < 32; i++) lowest |= ((int32_t)key[d + i] & 1u) << (i % 4 * 8 + i / 4);
        memcpy(row + dim + d / 8, &lowest, sizeof lowest);
    }
    memcpy(row + dim + dim / 8, &scales, sizeof scales);
}

// Writes the key and the value as 8-bit rows, which are what the kernels read.
INLINE void int4_to_int8(char *restrict key, char *restrict value, const char *row, i64 dim) {
    typedef uint32_t quads __attribute__((vector_size(32)));
    typedef uint8_t bytes __attribute__((vector_size(32)));
    FOR_UNROLLED_OFTEN (i64 d = 0; d < dim; d += 32) {
        quads codes, lowest = (quads){0} + word_at(row + dim + d / 8);
        memcpy(&codes, row + d, sizeof codes);
        lowest = lowest >> (quads){0, 1, 2, 3, 4, 5, 6, 7} & 0x01010101;
        bytes keys = (bytes)((codes >> 2 & 0x3c3c3c3c) | lowest << 1) - 31;
        bytes values = (bytes)((codes & 0x0f0f0f0f) << 1) - 15;
        memcpy(key + d, &keys, sizeof keys), memcpy(value + d, &values, sizeof values);
        memset(key + dim + d / 8, 0, 4), memset(value + dim + d / 8, 0, 4);
    }
    uint32_t both = word_at(row + dim + dim / 8), scales[] = {both << 16, both & 0xffff0000};
    memcpy(key + dim + dim / 8, scales, 4), memcpy(value + dim + dim / 8, scales + 1, 4);
}
