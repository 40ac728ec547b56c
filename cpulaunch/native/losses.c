#include "losses.h"

#include "logarithms.h"
#include "scratch.h"

#define PIECE 1024 /* elements, with a sum of their own: so the total does not depend on the threads */

double binary_cross_entropy(const float *x, const float *target, float *out, i64 count, i64 team) {
    float *sums = scratch_floats(ceil_div(count, PIECE));
    if (!sums) return NAN;
#pragma omp parallel for if (team)
    for (i64 start = 0; start < count; start += PIECE) {
        floats sum = {0};
        for (i64 i = start; i < MIN(start + PIECE, count); i += WIDTH) {
            const floats p = load_some(x + i, count - i, 0), y = load_some(target + i, count - i, 0);
            const floats loss = (y - 1) * larger(splat(-100), log1p_of(-p)) - y * larger(splat(-100), log_of(p));
            sum += choose((p >= 0) & (p <= 1) & (y >= 0) & (y <= 1), loss, splat(NAN));
            if (out) store_some(out + i, count - i, loss);
        }
        sums[start / PIECE] = sum_of(sum);
    }
    double total = 0;
    for (i64 piece = 0; piece < ceil_div(count, PIECE); piece++) total += sums[piece];
    return total;
}

void binary_cross_entropy_backward(const float *gradient, double scale, const float *x, const float *target, float *out,
                                   i64 count, i64 team) {
#pragma omp parallel for if (team)
    for (i64 i = 0; i < count; i += WIDTH) {
        const floats p = load_some(x + i, count - i, 0), y = load_some(target + i, count - i, 0);
        const floats g = (float)scale * (gradient ? load_some(gradient + i, count - i, 0) : splat(1));
        store_some(out + i, count - i, g * (p - y) / larger(splat(1e-12f), (1 - p) * p));
    }
}
