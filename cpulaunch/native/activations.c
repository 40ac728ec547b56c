#include "activations.h"

#define BLOCK 1024 /* elements that a thread takes at a time */

typedef struct { float negative, positive, rate; } Elu;

/* `b` if either is NaN. */
INLINE floats smaller(floats a, floats b) {
#if defined(__AVX512F__)
    return __builtin_ia32_minps512_mask(a, b, b, -1, 4);
#elif WIDTH == 8
    return __builtin_ia32_minps256(a, b);
#else
    return choose(a < b, a, b);
#endif
}

/* tanh(log(1 + e^x)), which is n / (n + 2) for n = e^x (e^x + 2). `slope` is its derivative. */
INLINE floats mish_gate(floats x, floats *slope) {
    const floats e = exp_of(smaller(splat(20), x)), n = e * (e + 2), inverse = 1 / (n + 2);
    *slope = choose(x > 20, splat(0), 4 * e * (e + 1) * inverse * inverse);
    return n * inverse;
}

/* 1 + e^-x, which overflows as torch's does. A minimax polynomial, good to 1e-7, takes half the time of sigmoid_of. */
INLINE floats sigmoid_inverse(floats x) {
    const float rounder = 0x1.8p23f + 127;
    x = smaller(splat(88), larger(splat(-89), x));
    const floats shifted = rounder - x * 1.44269504f, n = rounder - shifted, r = n * 0x1.62e4p-1f - x + n * 0x1.7f7d1cp-20f;
    const floats series = ((((0.00829030584f * r + 0.0418979891f) * r + 0.166676367f) * r + 0.499991491f) * r + 0.999999707f) * r + 1;
    return series * (floats)((words)shifted << 23) + 1;
}

INLINE floats value_of(int kind, floats x, Elu elu) {
    floats other;
    if (kind == SILU) return x / sigmoid_inverse(x);
    if (kind == MISH) return x * mish_gate(x, &other);
    if (kind == TANH) return tanh_of(x);
    const floats rest = exp_parts(minus_abs(x) * elu.rate, &other);
    return choose(x < 0, (rest * other + (other - 1)) * elu.negative, x * elu.positive);
}

INLINE floats slope_of(int kind, floats x) {
    floats slope;
    if (kind == MISH) {
        const floats gate = mish_gate(x, &slope);
        return gate + x * slope;
    }
    const floats sigmoid = 1 / sigmoid_inverse(x);
    return sigmoid * (x * (1 - sigmoid) + 1);
}

INLINE void run(int kind, const float *in, const float *gradient, float *out, i64 count, Elu elu) {
    if (gradient)
        for (i64 i = 0; i < count; i += WIDTH)
            store_some(out + i, count - i, load_some(gradient + i, count - i, 0) * slope_of(kind, load_some(in + i, count - i, 0)));
    else
        for (i64 i = 0; i < count; i += WIDTH) store_some(out + i, count - i, value_of(kind, load_some(in + i, count - i, 0), elu));
}

void activate(i64 kind, const float *in, const float *gradient, float *out, i64 count, float negative, float positive,
              float rate) {
#pragma omp parallel for if (count >= PARALLEL_FROM)
    for (i64 at = 0; at < count; at += BLOCK) {
        const float *its_gradient = gradient ? gradient + at : NULL;
#define CASE(KIND, gradient) \
    if (kind == KIND) run(KIND, in + at, gradient, out + at, MIN(BLOCK, count - at), (Elu){negative, positive, rate});
        CASE(SILU, its_gradient) CASE(MISH, its_gradient) CASE(ELU, NULL) CASE(TANH, NULL)
    }
}

void prelu_backward(const float *gradient, const float *in, const float *slopes, float *in_gradient, float *slope_terms,
                    i64 planes, i64 channels, i64 pixels) {
#pragma omp parallel for collapse(2) if (planes * pixels >= PARALLEL_FROM)
    for (i64 plane = 0; plane < planes; plane++)
        for (i64 first = 0; first < pixels; first += BLOCK) {
            const float slope = slopes[plane % channels];
            for (i64 i = plane * pixels + first, count = MIN(BLOCK, pixels - first); count > 0; i += WIDTH, count -= WIDTH) {
                const floats x = load_some(in + i, count, 0), g = load_some(gradient + i, count, 0);
                store_some(in_gradient + i, count, choose(x > 0, g, g * slope));
                store_some(slope_terms + i, count, choose(x > 0, splat(0), g * x));
            }
        }
}

/* Each lane of a vector of words holds that lane's bits for 32 vectors of elements. */
void hardtanh(const float *in, float *out, uint8_t *inside, i64 count, float low, float high) {
#pragma omp parallel for if (count >= PARALLEL_FROM)
    for (i64 at = 0; at < count; at += 32 * WIDTH) {
        words bits = {0};
        for (i64 i = at; i < at + 32 * WIDTH; i += WIDTH) {
            const floats x = load_some(in + i, count - i, 0);
            bits = bits + bits - (words)((x > low) & (x < high));
            store_some(out + i, count - i, smaller(splat(high), larger(splat(low), x)));
        }
        *(words *)(inside + at / 8) = bits;
    }
}

void hardtanh_backward(const float *gradient, const uint8_t *inside, float *out, i64 count) {
#pragma omp parallel for if (count >= PARALLEL_FROM)
    for (i64 at = 0; at < count; at += 32 * WIDTH) {
        words bits = *(const words *)(inside + at / 8);
        for (i64 i = at; i < at + 32 * WIDTH; i += WIDTH, bits += bits)
            store_some(out + i, count - i, choose((ints)bits < 0, gradient ? load_some(gradient + i, count - i, 0) : splat(1), splat(0)));
    }
}
