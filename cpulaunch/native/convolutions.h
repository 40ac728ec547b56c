/* The sizes of a convolution over channels-last images, as convolutions.py passes them. */
#pragma once
#include "matrices.h"

typedef struct {
    i64 images, height, width, channels;
    i64 out_height, out_width, out_channels;
    i64 kernel_height, kernel_width, stride_y, stride_x, pad_y, pad_x, dilation_y, dilation_x;
} Shape;

INLINE int within(i64 at, i64 size) { return (uint64_t)at < (uint64_t)size; }

/* Adds up `parts` arrays of `taps` rows of `columns`, with one more row for the bias, into the gradients of a
   weight[columns][taps] and of a bias. To be called by all threads of a team. */
INLINE void sum_parts(const float *sums, i64 parts, i64 part_size, i64 taps, i64 columns, float *dweight, float *dbias) {
    const i64 row = round_up(columns, WIDTH);
#pragma omp for collapse(2) nowait
    for (i64 column = 0; column < columns; column += WIDTH)
        for (i64 tap = 0; tap <= taps; tap++) {
            floats sum = splat(0);
            for (i64 part = 0; part < parts; part++) sum += load(sums + part * part_size + tap * row + column);
            for (i64 lane = 0; lane < MIN(WIDTH, columns - column); lane++)
                *(tap < taps ? dweight + (column + lane) * taps + tap : dbias + column + lane) = sum[lane];
        }
}
