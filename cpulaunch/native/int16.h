#pragma once
#include "vectors.h"

/* A line is a row of the left matrix or a column of the right one, and the product sums over channels. */
typedef struct {
    i64 batch, line, channel;
} Int16Strides;

/* In a and b, either lines or channels are adjacent. The bias has adjacent columns, which count as its channels. */
typedef struct {
    i64 batches, m, n, k;
    Int16Strides a, b, bias;
} Int16Shape;

/* out[batches, m, n] = a[batches, m, k] b[batches, n, k] + bias[batches, m, n]. `out` is contiguous, and `bias` may be
   NULL. Returns 0, with `out` undefined, for numbers that are left to fp32, or without memory. */
EXPORT i64 int16_product(const Int16Shape *shape, const float *a, const float *b, const float *bias, float *out);
