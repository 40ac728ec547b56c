/* Two passes over a channel, the second from the cache: 1. sums, in double precision; 2. the result. */
#include "normalization.h"

#include "scratch.h"
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define HALF (WIDTH / 2)
typedef double doubles __attribute__((vector_size(8 * HALF)));
typedef struct { double plain, centered; } Sums; /* of a and of a * (in - center), where a is the gradient or in - center */
/* out = (in - center) * scale + shift, or ((in - center) * slope + gradient - shift) * scale. */
typedef struct { float center, scale, shift, slope; } Line;

typedef struct {
    i64 batch, channels, pixels;
    const float *in, *gradient, *weight, *bias;
    float *out, *mean, *inverse_deviation, *running_mean, *running_variance, *weight_gradient, *bias_gradient;
    double momentum, epsilon;
} Norm;

INLINE doubles load_doubles(const float *from) {
#if defined(__AVX512F__)
    return _mm512_cvtps_pd(_mm256_loadu_ps(from));
#elif defined(__AVX2__) && WIDTH == 8
    return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
    doubles wide;
    UNROLLED for (int i = 0; i < HALF; i++) wide[i] = from[i];
    return wide;
#endif
}

/* Forward, any element serves: it makes a flat channel's variance exactly 0. */
INLINE float center_of(const Norm *n, i64 channel, int backward) {
    const float first = n->in[channel * n->pixels];
    return backward ? n->mean[channel] : isfinite(first) ? first : 0;
}

/* Visits elements `first` to `last` of a channel, as runs of `count` that begin `at` an offset into the tensor. */
#define EACH_RUN(n, channel, first, last)                                                                          \
    for (i64 left = (last) - (first), skipped = (first) % n->pixels, count,                                        \
             at = ((first) / n->pixels * n->channels + (channel)) * n->pixels + skipped;                           \
         (count = MIN(left, n->pixels - skipped)) > 0; left -= count, at += n->channels * n->pixels - skipped, skipped = 0)

INLINE Sums sums_of(const Norm *n, i64 channel, i64 first, i64 last, int backward) {
    const double center = center_of(n, channel, backward);
    doubles plain[4] = {{0}}, centered[4] = {{0}};
    Sums sums = {0, 0};
#define ADD(k)                                                                                   \
    {                                                                                            \
        const doubles x = load_doubles(n->in + at + i + k * HALF) - center;                      \
        const doubles a = backward ? load_doubles(n->gradient + at + i + k * HALF) : x;          \
        plain[k] += a, centered[k] += a * x;                                                     \
    }
    EACH_RUN(n, channel, first, last) {
        i64 i = 0;
        for (; i + 4 * HALF <= count; i += 4 * HALF) {
            /* Runs are too short for the processor's own prefetching, and this pass has time to fetch for the next. */
            __builtin_prefetch(n->in + at + i + MIN(n->pixels, 256), 0, 2);
            if (backward) __builtin_prefetch(n->gradient + at + i + MIN(n->pixels, 256), 0, 2);
            if (n->out) __builtin_prefetch(n->out + at + i, 1, 2);
            UNROLLED for (int k = 0; k < 4; k++) ADD(k)
        }
        for (; i + HALF <= count; i += HALF) ADD(0)
        for (; i < count; i++) {
            const double x = n->in[at + i] - center, a = backward ? n->gradient[at + i] : x;
            sums.plain += a, sums.centered += a * x;
        }
    }
    UNROLLED for (int k = 1; k < 4; k++) plain[0] += plain[k], centered[0] += centered[k];
    UNROLLED for (int i = 0; i < HALF; i++) sums.plain += plain[0][i], sums.centered += centered[0][i];
    return sums;
}

/* One of a channel's parts `records` its statistics or gradients. */
INLINE Line forward_line(const Norm *n, i64 c, Sums sums, int records) {
    const double count = n->batch * n->pixels, offset = sums.plain / count, mean = center_of(n, c, 0) + offset;
    const double excess = sums.centered - sums.plain * offset, squares = excess < 0 ? 0 : excess;
    const double inverse = squares == 0 && n->epsilon == 0 ? 0 : 1 / sqrt(squares / count + n->epsilon);
    const double scale = inverse * (n->weight ? n->weight[c] : 1), kept = 1 - n->momentum;
    if (records) {
        n->mean[c] = mean, n->inverse_deviation[c] = inverse;
        if (n->running_mean) n->running_mean[c] = n->momentum * mean + kept * n->running_mean[c];
        if (n->running_variance) n->running_variance[c] = n->momentum * squares / (count - 1) + kept * n->running_variance[c];
    }
    return (Line){mean, scale, (n->bias ? n->bias[c] : 0) - (mean - (float)mean) * scale, 0};
}

INLINE Line backward_line(const Norm *n, i64 c, Sums sums, int records) {
    const double count = n->batch * n->pixels, inverse = n->inverse_deviation[c];
    if (records && n->weight_gradient) n->weight_gradient[c] = sums.centered * inverse;
    if (records && n->bias_gradient) n->bias_gradient[c] = sums.plain;
    return (Line){n->mean[c], inverse * (n->weight ? n->weight[c] : 1), sums.plain / count,
                  -sums.centered * inverse * inverse / count};
}

INLINE void finish(const Norm *n, i64 channel, i64 first, i64 last, Sums sums, int backward) {
    const Line line = backward ? backward_line(n, channel, sums, !first) : forward_line(n, channel, sums, !first);
    const float *in = n->in, *gradient = n->gradient;
    float *out = n->out;
#define APPLY(at, count)                                                                                              \
    {                                                                                                                 \
        const floats x = load_some(in + (at), count, 0) - line.center;                                                \
        store_some(out + (at), count,                                                                                 \
                   backward ? (x * line.slope + (load_some(gradient + (at), count, 0) - line.shift)) * line.scale     \
                            : x * line.scale + line.shift);                                                           \
    }
    if (out) EACH_RUN(n, channel, first, last) {
        for (i64 i = 0; i + WIDTH < count; i += WIDTH) APPLY(at + i, WIDTH)
        APPLY(at + count - MIN(count, WIDTH), count) /* it may overlap the one before */
    }
}

/* A thread's share. Channels are cut into parts where whole ones would leave threads idle. */
INLINE void normalize(const Norm *n, i64 parts, Sums *partial, int backward) {
    const i64 count = n->batch * n->pixels, step = round_up(ceil_div(count, parts), 16);
#pragma omp for schedule(static) nowait
    for (i64 item = 0; item < n->channels * parts; item++) {
        const i64 channel = item / parts, first = item % parts * step;
        const Sums sums = sums_of(n, channel, first, MIN(first + step, count), backward);
        if (parts == 1) finish(n, channel, 0, count, sums, backward);
        else partial[item] = sums;
    }
    if (parts == 1) return;
#pragma omp barrier
#pragma omp for schedule(static) nowait
    for (i64 item = 0; item < n->channels * parts; item++) {
        const i64 channel = item / parts, first = item % parts * step;
        Sums sums = {0, 0};
        for (const Sums *part = partial + channel * parts; part < partial + (channel + 1) * parts; part++)
            sums.plain += part->plain, sums.centered += part->centered;
        finish(n, channel, first, MIN(first + step, count), sums, backward);
    }
}

static Status run(Norm n) {
    const i64 threads = omp_get_max_threads();
    i64 parts = 1;
    while (8 * n.channels * parts < 7 * round_up(n.channels * parts, threads)) parts++;
    Sums *partial = (Sums *)scratch_floats(n.channels * parts * sizeof(Sums) / sizeof(float));
    if (!partial) return OUT_OF_MEMORY;
#pragma omp parallel firstprivate(n) if (n.batch * n.channels > 1)
    if (n.gradient) normalize(&n, parts, partial, 1);
    else normalize(&n, parts, partial, 0);
    return DONE;
}

Status batch_norm(const float *in, const float *weight, const float *bias, float *running_mean, float *running_variance,
                  double momentum, double epsilon, float *out, float *mean, float *inverse_deviation, i64 batch, i64 channels,
                  i64 pixels) {
    return run((Norm){batch, channels, pixels, .in = in, .weight = weight, .bias = bias, .out = out, .mean = mean,
                      .inverse_deviation = inverse_deviation, .running_mean = running_mean,
                      .running_variance = running_variance, .momentum = momentum, .epsilon = epsilon});
}

Status batch_norm_backward(const float *gradient, const float *in, const float *weight, const float *mean,
                           const float *inverse_deviation, float *in_gradient, float *weight_gradient, float *bias_gradient,
                           i64 batch, i64 channels, i64 pixels) {
    return run((Norm){batch, channels, pixels, .in = in, .gradient = gradient, .weight = weight, .out = in_gradient,
                      .mean = (float *)mean, .inverse_deviation = (float *)inverse_deviation,
                      .weight_gradient = weight_gradient, .bias_gradient = bias_gradient});
}
