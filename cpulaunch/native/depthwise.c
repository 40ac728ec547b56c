/* The weight's gradient in convolutions with one filter for each channel. A task copies a band of rows of one vector
   of channels, with its padding, so that the loops over taps need no bounds. */
#include "convolutions.h"

#define TAPS 9 /* sums in registers */

/* Fills band[rows][columns] with `count` channels of `image`, from row `top` on. */
static void copy_band(const Shape *s, const float *image, i64 count, i64 top, floats *band, i64 rows, i64 columns) {
    for (i64 y = top; y < top + rows; y++)
        for (i64 x = -s->pad_x; x < columns - s->pad_x; x++)
            *band++ = within(y, s->height) && within(x, s->width)
                          ? load_some(image + (y * s->width + x) * s->channels, count, 0)
                          : splat(0);
}

INLINE i64 span(i64 outputs, i64 stride, i64 kernel, i64 dilation) {
    return (outputs - 1) * stride + (kernel - 1) * dilation + 1;
}

void weight_gradient(const Shape *s, const float *in, const float *dout, float *dweight, float *dbias, float *scratch,
                     i64 scratch_size, i64 rows) {
    const i64 channels = s->channels, taps = s->kernel_height * s->kernel_width, row = round_up(channels, WIDTH);
    const i64 height = s->out_height, width = s->out_width, stride_x = s->stride_x;
    const i64 columns = span(width, stride_x, s->kernel_width, s->dilation_x);
    i64 offsets[taps + TAPS];
    for (i64 tap = 0; tap < taps + TAPS; tap++)
        offsets[tap] = tap < taps ? tap / s->kernel_width * s->dilation_y * columns + tap % s->kernel_width * s->dilation_x : 0;
#pragma omp parallel
    {
        float *totals = scratch + omp_get_thread_num() * scratch_size;
        floats *douts = (floats *)(totals + (taps + 1) * row), *band = douts + rows * width;
        memset(totals, 0, (taps + 1) * row * sizeof(float));
#pragma omp for collapse(3)
        for (i64 image = 0; image < s->images; image++)
            for (i64 top = 0; top < height; top += rows)
                for (i64 c = 0; c < channels; c += WIDTH) {
                    const i64 count = channels - c, made = MIN(rows, height - top);
                    copy_band(s, in + image * s->height * s->width * channels + c, count, top * s->stride_y - s->pad_y,
                              band, span(made, s->stride_y, s->kernel_height, s->dilation_y), columns);
                    const float *from = dout + (image * height + top) * width * channels + c;
                    floats total = splat(0);
                    for (i64 i = 0; i < made * width; i++) total += douts[i] = load_some(from + i * channels, count, 0);
                    *(floats *)(totals + taps * row + c) += total;
                    for (i64 tap = 0; tap < taps; tap += TAPS) {
                        floats sums[TAPS];
                        UNROLLED for (int i = 0; i < TAPS; i++) sums[i] = splat(0);
                        for (i64 y = 0; y < made; y++)
                            for (i64 x = 0; x < width; x++) {
                                const floats *at = band + y * s->stride_y * columns + x * stride_x;
                                UNROLLED for (int i = 0; i < TAPS; i++) sums[i] += douts[y * width + x] * at[offsets[tap + i]];
                            }
                        UNROLLED for (int i = 0; i < TAPS; i++)
                            if (tap + i < taps) *(floats *)(totals + (tap + i) * row + c) += sums[i];
                    }
                }
        sum_parts(scratch, omp_get_num_threads(), scratch_size, taps, channels, dweight, dbias);
    }
}
