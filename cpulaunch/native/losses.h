#pragma once
#include "vectors.h"

/* Binary cross entropy, of x[count] against target[count]. With `team` false it stays on one thread. */

/* Writes each element's loss to out[count], or if `out` is NULL returns their sum. Returns NaN if an element of either
   lies outside 0 to 1. */
EXPORT double binary_cross_entropy(const float *x, const float *target, float *out, i64 count, i64 team);

/* out[count] gets x's gradient, from scale * gradient[count], or from `scale` alone if `gradient` is NULL. */
EXPORT void binary_cross_entropy_backward(const float *gradient, double scale, const float *x, const float *target,
                                          float *out, i64 count, i64 team);
