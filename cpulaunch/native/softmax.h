#pragma once
#include "vectors.h"

/* Every tensor: [rows, width]. */
EXPORT void log_softmax(const float *in, float *out, i64 rows, i64 width);
EXPORT void log_softmax_backward(const float *gradient, const float *result, float *out, i64 rows, i64 width);

/* Gives each row its share of the loss, and an ignored one the target -1. Returns the shares' sum before any division,
   or 0 if a target is out of range. targets, shares: [rows]. weights: [width], or NULL. */
EXPORT double cross_entropy_shares(i64 *targets, const float *weights, i64 ignored, i64 mean, float *shares, i64 rows,
                                   i64 width);

/* Each row's loss times its share, and, if `slopes` is given, the gradient of that. A negative target is ignored.
   logits, slopes: [rows, width]. targets, shares, losses: [rows]. */
EXPORT void cross_entropy(const float *logits, const i64 *targets, const float *shares, double smoothing, float *losses,
                          float *slopes, i64 rows, i64 width);
