/* Activations that cost torch far more than their memory traffic. */
#pragma once
#include "vectors.h"

enum { SILU, MISH, ELU, TANH };

/* All are [count], and `out` may be `in`. With a `gradient`, which only SILU and MISH take, `out` is the input's.
   Below zero, ELU is (e^(x * rate) - 1) * negative, and above it x * positive. */
EXPORT void activate(i64 kind, const float *in, const float *gradient, float *out, i64 count, float negative, float positive,
                     float rate);

/* `slopes` is [channels], and all else [planes, pixels], where planes go through the channels in turn. */
EXPORT void prelu_backward(const float *gradient, const float *in, const float *slopes, float *in_gradient,
                           float *slope_terms, i64 planes, i64 channels, i64 pixels);

/* `out`, which may be `in`, is [count]. `inside` gets a bit for each element that lies strictly between the bounds, in an
   order of its own, and is [count / 8] rounded up to 64. */
EXPORT void hardtanh(const float *in, float *out, uint8_t *inside, i64 count, float low, float high);

/* The gradient where a bit is set, and 0 elsewhere. A NULL gradient stands for ones. */
EXPORT void hardtanh_backward(const float *gradient, const uint8_t *inside, float *out, i64 count);
