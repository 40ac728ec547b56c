/* Convolutions in up to three dimensions, by three methods. Unused dimensions come first, with a size of 1.

   x[images, channels, in...] and y[images, outputs, out...] are contiguous, or both channels-last, and have under 2^31
   elements. weight[outputs, channels / groups, kernel...] is contiguous. A bias may be NULL. */
#pragma once
#include "vectors.h"

typedef struct {
    i64 images, channels, outputs, groups, channels_last;
    i64 in[3], out[3], kernel[3], stride[3], padding[3], dilation[3];
} Convolution;

/* These read x from `from` and write y to `to`. With `transposed` they read y and write x, which is the gradient of
   a convolution's input as well as a transposed convolution. The bias has a value for each channel of `to`. */

/* Any convolution, but not channels-last. */
EXPORT Status convolve_direct(const Convolution *shape, i64 transposed, const float *from, const float *weight,
                              const float *bias, float *to);
/* One filter for each channel. */
EXPORT Status convolve_depthwise(const Convolution *shape, i64 transposed, const float *from, const float *weight,
                                 const float *bias, float *to);
/* One group, no stride and under 64 taps: a sequence, or filters that end in 3 x 3 and are not dilated. A value that is
   not finite would spread over its tile: then finite[0] becomes 0, and the result is not to be used. */
EXPORT Status convolve_winograd(const Convolution *shape, i64 transposed, const float *from, const float *weight,
                                const float *bias, float *to, i64 *finite);

/* The weight's gradient, from x and the gradient of y. */
EXPORT Status weight_gradient_direct(const Convolution *shape, const float *x, const float *dy, float *dweight);
EXPORT Status weight_gradient_winograd(const Convolution *shape, const float *x, const float *dy, float *dweight,
                                       i64 *finite);
/* Also writes the gradient of x, which needs the same copy of dy, unless `dx` is NULL. */
EXPORT Status weight_gradient_depthwise(const Convolution *shape, const float *x, const float *dy, float *dweight,
                                        const float *weight, float *dx);
