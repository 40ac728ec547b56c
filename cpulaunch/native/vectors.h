/* Vectors of the widest kind that the build's flags allow, in GCC's portable notation. */
#pragma once
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__) || defined(EMULATE_16_LANES) /* the second tests that code on other processors */
#define WIDTH 16
#define LANES {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
#elif defined(__AVX2__)
#define WIDTH 8
#define LANES {0, 1, 2, 3, 4, 5, 6, 7}
#else
#define WIDTH 4
#define LANES {0, 1, 2, 3}
#endif

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
/* Fewer elements stay on one thread, as in torch. A region takes the whole team or one thread, since GNU OpenMP
   ends and restarts threads whenever a team's size changes. */
#define PARALLEL_FROM 32769

typedef int64_t i64;
typedef enum { DONE, OUT_OF_MEMORY } Status;
typedef float floats __attribute__((vector_size(4 * WIDTH), aligned(4)));
typedef int32_t ints __attribute__((vector_size(4 * WIDTH), aligned(4)));
typedef uint32_t words __attribute__((vector_size(4 * WIDTH), aligned(4)));

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats load(const float *from) { return *(const floats *)from; }
INLINE void store(float *to, floats x) { *(floats *)to = x; }

/* `where` is the result of a comparison. */
INLINE floats choose(ints where, floats yes, floats no) { return (floats)((where & (ints)yes) | (~where & (ints)no)); }

INLINE ints first_lanes(i64 count) { return (ints)LANES < (int32_t)(count > 0 ? count : 0); }

/* These two touch no more than `count` elements, for the end of a row. */
INLINE floats load_some(const float *from, i64 count, float padding) {
    if (__builtin_expect(count >= WIDTH, 1)) return load(from);
#if defined(__AVX512F__)
    return __builtin_ia32_loadups512_mask(from, splat(padding), count > 0 ? (1u << count) - 1 : 0);
#elif WIDTH == 8
    return choose(first_lanes(count), __builtin_ia32_maskloadps256((const void *)from, first_lanes(count)), splat(padding));
#else
    floats lanes = splat(padding);
    for (i64 i = 0; i < count; i++) lanes[i] = from[i];
    return lanes;
#endif
}

INLINE void store_some(float *to, i64 count, floats x) {
    if (__builtin_expect(count >= WIDTH, 1)) return store(to, x);
#if defined(__AVX512F__)
    __builtin_ia32_storeups512_mask(to, x, count > 0 ? (1u << count) - 1 : 0);
#else /* AVX2's masked store is slow on AMD's processors */
    for (i64 i = 0; i < count; i++) to[i] = x[i];
#endif
}

/* `b` if either is NaN. */
INLINE floats larger(floats a, floats b) {
#if defined(__AVX512F__)
    return __builtin_ia32_maxps512_mask(a, b, b, -1, 4);
#elif WIDTH == 8
    return __builtin_ia32_maxps256(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE float sum_of(floats x) {
    UNROLLED for (int half = WIDTH / 2; half; half /= 2) x += __builtin_shuffle(x, (ints)LANES ^ half);
    return x[0];
}

INLINE float max_of(floats x) {
    UNROLLED for (int half = WIDTH / 2; half; half /= 2) x = larger(x, __builtin_shuffle(x, (ints)LANES ^ half));
    return x[0];
}

/* Splits x <= 88 into n ln 2 + r. Returns e^r - 1, by Taylor's series, and sets `power` to 2^n, or 0 under 2^-126. */
INLINE floats exp_parts(floats x, floats *power) {
    const float rounder = 0x1.8p23f + 127; /* adding it leaves n, as a biased exponent, in the low bits */
    x = larger(splat(-88), x);
    floats shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    floats r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
    *power = (floats)((words)shifted << 23);
    floats series = ((((r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + .5f;
    return series * (r * r) + r;
}

/* e^x for x <= 88. */
INLINE floats exp_of(floats x) {
    floats power, rest = exp_parts(x, &power);
    return rest * power + power;
}

INLINE floats minus_abs(floats x) { return (floats)((words)x | 0x80000000u); }

INLINE floats sigmoid_of(floats x) {
    floats small = exp_of(minus_abs(x));
    return choose(x < 0, small, splat(1)) / (1 + small);
}

INLINE floats tanh_of(floats x) {
    floats power, rest = exp_parts(2 * minus_abs(x), &power);
    floats less_one = rest * power + (power - 1); /* keeps its digits near 0 */
    return (floats)(((words)(less_one / (less_one + 2)) & 0x7fffffffu) | ((words)x & 0x80000000u));
}
