#pragma once
#include "vectors.h"

/* in, gradient, out: [count]. `out` may be one of the others. */
EXPORT void gelu(i64 by_tanh, const float *in, float *out, i64 count);
EXPORT void gelu_backward(i64 by_tanh, const float *in, const float *gradient, float *out, i64 count);
