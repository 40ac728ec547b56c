/* What the methods of convolution share: the geometry of a pass over images, and the division of work. */
#pragma once
#include "convolution.h"
#include "matrices.h"
#include "scratch.h"

#ifndef MAX
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#endif
#define LINE 16                 /* floats in a cache line */
#define MOST_SHARED (1 << 22)   /* floats of scratch that may be spent on sharing work between threads */
#define PARALLEL_PRODUCTS 100000 /* fewer multiplications stay on one thread */

INLINE int within(i64 at, i64 size) { return (uint64_t)at < (uint64_t)size; }
INLINE i64 volume(const i64 *size) { return size[0] * size[1] * size[2]; }
/* The size of equal pieces of `size`, as few as a limit of `most` allows. */
INLINE i64 even_piece(i64 size, i64 most) { return ceil_div(size, ceil_div(size, MAX(most, 1))); }

INLINE int all_of(ints x) {
#if defined(__AVX2__) && WIDTH == 8
    return __builtin_ia32_movmskps256((floats)x) == 255;
#else
    UNROLLED for (int half = WIDTH / 2; half; half /= 2) x &= __builtin_shuffle(x, (ints)LANES ^ half);
    return x[0];
#endif
}

INLINE void prefetch_rows(const float *from, i64 rows, i64 pitch, i64 length) {
    for (i64 i = 0; i < rows; i++)
        for (i64 j = 0; j < length; j += LINE) __builtin_prefetch(from + i * pitch + j, 0, 2);
}

/* Keeps the compiler from loading a value again for each use. */
INLINE floats in_register(floats x) {
#if defined(__AVX512F__) || (defined(__AVX2__) && WIDTH == 8)
    __asm__("" : "+v"(x));
#endif
    return x;
}

typedef struct {
    float *data;
    i64 channels, size[3], pixels, channels_last;
} Images;

INLINE Images images_of(const Convolution *s, int is_y, const float *data) {
    const i64 *size = is_y ? s->out : s->in;
    return (Images){(float *)data, is_y ? s->outputs : s->channels, {size[0], size[1], size[2]}, volume(size),
                    s->channels_last};
}

INLINE i64 threads_for(const Convolution *s) {
    const double products = (double)s->images * volume(s->out) * s->outputs * (s->channels / s->groups) * volume(s->kernel);
    return products < PARALLEL_PRODUCTS ? 1 : omp_get_max_threads();
}

typedef struct {
    int32_t shift[3], index; /* from a point of the grid to the pixel that is read; the place in a filter */
} Tap;

/* Point g of a grid reads `from` at g * step + shift for each tap, and writes `to` at g * phases + phase. A transposed
   convolution of stride s is s plain ones, its phases, each with some of the taps; so no zeros are multiplied. */
typedef struct {
    Images from, to;
    i64 grid[3], step[3], phases[3], low[3], high[3]; /* low and high bound the shifts */
    const Tap *taps;
    const int32_t *first; /* phase p has the taps from first[p] to first[p + 1], by rising shifts */
} Pass;

/* Declares a Pass, with its tables on the stack. */
#define PASS(name, s, transposed, from, to)                       \
    Tap name##_taps[volume(s->kernel)];                           \
    int32_t name##_first[(transposed ? volume(s->stride) : 1) + 2]; \
    const Pass name = pass_of(s, transposed, from, to, name##_taps, name##_first)

static __attribute__((unused)) Pass pass_of(const Convolution *s, int transposed, const float *from, const float *to,
                                            Tap *taps, int32_t *first) {
    Pass p = {images_of(s, transposed, from), images_of(s, !transposed, to), .taps = taps, .first = first};
    const i64 longest = MAX(s->kernel[0], MAX(s->kernel[1], s->kernel[2]));
    int32_t phase[3][longest], shift[3][longest];
    for (int d = 0; d < 3; d++) {
        const i64 phases = p.phases[d] = transposed ? s->stride[d] : 1;
        p.step[d] = transposed ? 1 : s->stride[d], p.grid[d] = ceil_div(p.to.size[d], phases);
        for (i64 k = 0; k < s->kernel[d]; k++) {
            const i64 at = (transposed ? s->kernel[d] - 1 - k : k) * s->dilation[d] - s->padding[d];
            phase[d][k] = (at % phases + phases) % phases;
            shift[d][k] = transposed ? (phase[d][k] - at) / phases : at;
        }
        p.low[d] = shift[d][0], p.high[d] = shift[d][s->kernel[d] - 1];
    }
    /* A counting sort by phase: count, then place. */
    memset(first, 0, (volume(p.phases) + 2) * sizeof *first);
    for (int placing = 0; placing < 2; placing++) {
        for (int32_t z = 0, index = 0; z < s->kernel[0]; z++)
            for (i64 y = 0; y < s->kernel[1]; y++)
                for (i64 x = 0; x < s->kernel[2]; x++, index++) {
                    int32_t *at = first + (phase[0][z] * p.phases[1] + phase[1][y]) * p.phases[2] + phase[2][x];
                    const int32_t place = transposed ? volume(s->kernel) - 1 - index : index;
                    if (placing) taps[at[1]++] = (Tap){{shift[0][z], shift[1][y], shift[2][x]}, place};
                    else at[2]++;
                }
        for (i64 i = 0; i < volume(p.phases) && !placing; i++) first[i + 2] += first[i + 1];
    }
    return p;
}

/* to[size] = the sum of parts[count][pitch], in a fixed order. To be called by all threads of a team. */
static __attribute__((unused)) void sum_parts(const float *parts, i64 count, i64 pitch, float *to, i64 size) {
#pragma omp for nowait
    for (i64 i = 0; i < size; i += WIDTH) {
        floats sum = splat(0);
        for (i64 part = 0; part < count; part++) sum += load_some(parts + part * pitch + i, size - i, 0);
        store_some(to + i, size - i, sum);
    }
}
