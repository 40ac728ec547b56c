/* Winograd's method (Lavin and Gray, "Fast algorithms for convolutional neural networks", 2016) sees a tile of the input
   and a filter as polynomials, and multiplies their values at a few points. Each point is one matrix product over the
   channels. A longer filter is several planes, which add up as its channels do. */
#pragma once
#include "boxes.h"

/* Tiles have four axes: planes, images, rows, columns. Planes come first, so that a filter's next plane reads the same
   transformed tiles from a later row on. */
typedef struct {
    i64 origin[4], size[4];
} Block;

/* One matrix for each point, `matrix` apart. A row has channels, and belongs to a tile or to a filter's channel. */
typedef struct {
    float *data;
    i64 pitch, matrix;
} Points;

typedef struct Scheme Scheme;

/* The transforms take up to LINE channels at once, since half a cache line costs as much as a whole one. `array` has room
   for a box of each vector. Those that return a float return 0 if all is finite, and else NaN. */
struct Scheme {
    const Pass *pass;
    i64 points, planes, common; /* the points from `common` on are for the last plane only */
    i64 all[4], deepest;        /* tiles along each axis; the most planes that a block should have, of 96 tiles */
    i64 taps, tile, dilation;
    i64 (*box_pixels)(const Scheme *, const i64 *size);
    void (*inputs)(const Scheme *, const Block *, i64 channel, i64 count, floats *array, Points to);
    void (*gradients)(const Scheme *, const Block *, i64 channel, i64 count, floats *array, Points to);
    float (*outputs)(const Scheme *, const Block *, i64 channel, i64 count, floats *array, Points from, const float *bias);
    /* filters[taps][LINE] holds `count` filters side by side, and `step` leads to the next tap. Planes follow each other. */
    void (*filters)(const Scheme *, const float *filters, i64 step, i64 count, Points to);
    float (*filter_gradients)(const Scheme *, Points from, i64 count, float *filters);
};

Scheme scheme_for_images(const Convolution *s, const Pass *p);
Scheme scheme_for_sequences(const Convolution *s, const Pass *p);

/* Returns *at, and moves it on. The compiler would rather keep an offset for each point, in memory. */
INLINE float *advance(float **at, i64 step) {
    float *now = *at;
    *at += step;
    __asm__("" : "+r"(*at));
    return now;
}
