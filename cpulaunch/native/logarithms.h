#pragma once
#include <float.h>

#include "vectors.h"

INLINE floats log_of(floats x) {
    const ints denormal = x < FLT_MIN;
    /* x = 2^n m, with m between the roots of a half and of 2 */
    const ints bits = (ints)choose(denormal, x * 0x1p23f, x) - 0x3f3504f3;
    const floats n = (floats)((bits >> 23) - (denormal & 23) + 0x4b400000) - 0x1.8p23f;
    const floats less_one = (floats)((bits & 0x7fffff) + 0x3f3504f3) - 1;
    const floats t = less_one / (less_one + 2), u = t * t; /* log m = 2 atanh t */
    const floats series = (((u * (2.f / 9) + 2.f / 7) * u + 2.f / 5) * u + 2.f / 3) * u;
    const floats usual = n * 0.69314718f + (2 * t + t * series);
    return choose((x > 0) & (x < INFINITY), usual, choose(x == 0, splat(-INFINITY), choose(x < 0, splat(NAN), x)));
}

/* log(1 + x) for x from -1 to 1. The second term is what rounding took from 1 + x. */
INLINE floats log1p_of(floats x) {
    const floats sum = 1 + x;
    return log_of(sum) + (x - (sum - 1)) / larger(splat(FLT_MIN), sum);
}
