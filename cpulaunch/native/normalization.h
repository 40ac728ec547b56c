/* Batch norm in training, which instance norm is too. `in`, `out` and their gradients are [batch, channels, pixels], and
   all else is [channels]. Weights, biases and running statistics may be NULL. */
#pragma once
#include "vectors.h"

EXPORT Status batch_norm(const float *in, const float *weight, const float *bias, float *running_mean, float *running_variance,
                         double momentum, double epsilon, float *out, float *mean, float *inverse_deviation, i64 batch,
                         i64 channels, i64 pixels);

/* Any of the three results may be NULL. */
EXPORT Status batch_norm_backward(const float *gradient, const float *in, const float *weight, const float *mean,
                                  const float *inverse_deviation, float *in_gradient, float *weight_gradient,
                                  float *bias_gradient, i64 batch, i64 channels, i64 pixels);
