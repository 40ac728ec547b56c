#pragma once
#include "vectors.h"

/* in, out, mask: [count]. For 0 <= p < 1. */
EXPORT void dropout(const float *in, float *out, uint8_t *mask, i64 count, double p, i64 seed);

/* out = in * mask * scale, each [count]. `out` may be `in`. */
EXPORT void dropout_backward(const float *in, const uint8_t *mask, float *out, i64 count, double scale);
