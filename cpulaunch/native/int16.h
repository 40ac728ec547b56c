#pragma once
#include "vectors.h"

/* [batch, line, channel], by its strides. A line is a row of the left matrix or a column of the right one, and the
   product sums over channels. Either lines or channels are adjacent. */
typedef struct {
    const float *data;
    i64 batch, line, channel;
} Int16Operand;

/* out[batch, m, n] = a[batch, m, k] b[batch, n, k] + bias[batch, m, n]. `out` is contiguous; the bias has adjacent
   columns, or no data. Returns 0, with `out` undefined, for numbers that are left to fp32, or without memory. */
EXPORT i64 int16_product(i64 batches, i64 m, i64 n, i64 k, const Int16Operand *a, const Int16Operand *b,
                         const Int16Operand *bias, float *out);
