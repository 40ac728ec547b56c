/* Pooling, interpolation and padding. In all of them, each axis says by itself which inputs an output reads. */
#pragma once
#include "vectors.h"

enum { WINDOW, ADAPTIVE, NEAREST, NEAREST_EXACT, LINEAR, CUBIC, REFLECT, REPLICATE };
enum { BY_WINDOW = -1, BY_INPUTS = 0 }; /* what an average is divided by, besides a positive number */

typedef struct {
    i64 kind, inputs, outputs;
    i64 padding; /* before the first input */
    i64 size, stride, dilation, divisor; /* of a WINDOW */
    i64 align_corners;
} Axis;

/* "Inputs" below are [planes, depth.inputs, height.inputs, width.inputs], and "outputs" likewise. A plane is under 2^31. */
typedef struct {
    Axis depth, height, width;
} Grid;

/* Weighted sums or averages, from inputs to outputs. If `backward`, from the outputs' gradients to the inputs'. */
EXPORT Status resample(const float *from, float *to, const Grid *grid, i64 planes, i64 backward);

/* Outputs, and their places in the plane of inputs: the first of the largest, or the last NaN. No window is empty. */
EXPORT Status max_pool(const float *in, float *out, i64 *places, const Grid *grid, i64 planes);

/* `gradient` and `places` are [planes, outputs], and `in_gradient` is [planes, inputs]. */
EXPORT void max_pool_backward(const float *gradient, const i64 *places, float *in_gradient, i64 planes, i64 inputs, i64 outputs);
