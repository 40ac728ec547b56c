/* Tiles of 4 outputs along a sequence, at the points 0, +-1, +-2, +-1/2 and infinity. A plane is 4 taps of the filter, and
   takes 7 products in place of 16; the last may have a fifth tap, for an eighth. Short filters get tiles of 6.
   With a dilation of d, a sequence is an image of d columns, and the filter runs down them. */
#include "winograd.h"

INLINE void of_input(floats *x) {
    const floats even_1 = x[2] + x[6] - 4.25f * x[4], odd_1 = x[1] + x[5] - 4.25f * x[3];
    const floats even_2 = x[6] + .25f * x[2] - 1.25f * x[4], odd_2 = .5f * x[1] - 2.5f * x[3] + 2 * x[5];
    const floats even_half = x[6] + 4 * x[2] - 5 * x[4], odd_half = 2 * x[1] - 2.5f * x[3] + .5f * x[5];
    x[0] += 5.25f * (x[4] - x[2]) - x[6], x[7] += 5.25f * (x[3] - x[5]) - x[1];
    x[1] = even_1 + odd_1, x[2] = even_1 - odd_1, x[3] = even_2 + odd_2, x[4] = even_2 - odd_2;
    x[5] = even_half + odd_half, x[6] = even_half - odd_half;
}

static const float PAIRS[3] = {1, 2, .5f};
static const float SCALES[8] = {1, -2.f / 9, -2.f / 9, 1.f / 90, 1.f / 90, 32.f / 45, 32.f / 45, 1};

/* The values of a polynomial with `count` coefficients. */
INLINE void evaluate(int count, const floats *x, floats *values) {
    values[0] = x[0], values[7] = x[count - 1];
    UNROLLED for (int pair = 0; pair < 3; pair++) {
        floats parts[2] = {x[0], PAIRS[pair] * x[1]};
        float power = PAIRS[pair];
        UNROLLED for (int i = 2; i < count; i++) power *= PAIRS[pair], parts[i % 2] += power * x[i];
        values[1 + 2 * pair] = parts[0] + parts[1], values[2 + 2 * pair] = parts[0] - parts[1];
    }
}

/* The transpose of `evaluate`. */
INLINE void combine(int count, const floats *values, floats *x) {
    UNROLLED for (int pair = 0; pair < 3; pair++) {
        const floats parts[2] =
            {values[1 + 2 * pair] + values[2 + 2 * pair], values[1 + 2 * pair] - values[2 + 2 * pair]};
        float power = 1;
        UNROLLED for (int i = 0; i < count; i++, power *= PAIRS[pair])
            x[i] = pair ? x[i] + power * parts[i % 2] : parts[i % 2];
    }
    x[0] += values[0], x[count - 1] += values[7];
}

static i64 box_pixels(const Scheme *w, const i64 *size) { return ((size[0] + w->planes - 2) * w->tile + 8) * size[3]; }

/* Copies array[vectors][rows][columns of the block]. */
static void move_rows(int reading, const Scheme *w, const Images *images, const Block *block, i64 image, i64 channel,
                      i64 count, i64 shift, i64 rows, floats *array) {
    const i64 columns = block->size[3], together = columns == w->dilation ? rows : 1;
    for (i64 j = 0; j < count; j += WIDTH)
        for (i64 row = 0; row < rows; row += together, array += together * columns) {
            const i64 start = (block->origin[0] * w->tile + row) * w->dilation + block->origin[3] + shift;
            const Box box = {block->origin[1] + image, channel + j, {0, 0, start}, {1, 1, together * columns}};
            (reading ? read_box : write_box)(images, &box, array);
        }
}

/* Runs the statement for each `tile` and vector `j`, with its first point `at`, between `before` and `after` for each
   image. Tiles are `length` rows long. */
#define EACH_TILE(matrices, planes, length, before, after, ...)                                                          \
    const i64 tiles = block->size[0] + planes, rows = (tiles - 1) * w->tile + length, row = block->size[3];            \
    const i64 apart = w->tile * row, all = w->points == 8;                                                             \
    for (i64 image = 0; image < block->size[1]; image++) {                                                             \
        before;                                                                                                        \
        for (i64 plane = 0; plane < tiles; plane++)                                                                    \
            for (i64 column = 0; column < row; column++)                                                               \
                for (i64 j = 0; j * WIDTH < count; j++) {                                                              \
                    floats *const tile = array + j * rows * row + plane * apart + column, x[8];                        \
                    float *at = matrices.data + ((plane * block->size[1] + image) * row + column) * matrices.pitch + j * WIDTH; \
                    __VA_ARGS__;                                                                                       \
                }                                                                                                      \
        after;                                                                                                         \
    }

INLINE void store_points(int all, float *at, i64 matrix, const floats *values) {
    UNROLLED for (int i = 0; i < 8; i++) if (i < 7 || all) store(advance(&at, matrix), values[i]);
}

INLINE void load_points(int all, float *at, i64 matrix, floats *values) {
    UNROLLED for (int i = 0; i < 8; i++) values[i] = i < 7 || all ? load(advance(&at, matrix)) : splat(0);
}

static void inputs(const Scheme *w, const Block *block, i64 channel, i64 count, floats *array, Points to) {
    EACH_TILE(to, w->planes - 1, 8,
              move_rows(1, w, &w->pass->from, block, image, channel, count, w->pass->low[2], rows, array), , {
        UNROLLED for (int i = 0; i < 8; i++) x[i] = tile[i * row];
        of_input(x);
        store_points(all, at, to.matrix, x);
    })
}

INLINE void gradients_of(int length, const Scheme *w, const Block *block, i64 channel, i64 count, floats *array,
                         Points to) {
    EACH_TILE(to, 0, length, move_rows(1, w, &w->pass->to, block, image, channel, count, 0, rows, array), , {
        floats values[8];
        UNROLLED for (int i = 0; i < length; i++) x[i] = tile[i * row];
        evaluate(length, x, values);
        store_points(all, at, to.matrix, values);
    })
}

static void gradients(const Scheme *w, const Block *block, i64 channel, i64 count, floats *array, Points to) {
    if (w->tile == 4) gradients_of(4, w, block, channel, count, array, to);
    else gradients_of(6, w, block, channel, count, array, to);
}

INLINE float outputs_of(int length, const Scheme *w, const Block *block, i64 channel, i64 count, floats *array,
                        Points from, const float *bias) {
    floats check = splat(0);
    EACH_TILE(from, 0, length, , move_rows(0, w, &w->pass->to, block, image, channel, count, 0, rows, array), {
        floats values[8];
        load_points(all, at, from.matrix, values);
        combine(length, values, x);
        UNROLLED for (int i = 0; i < length; i++) tile[i * row] = x[i] + load(bias + j * WIDTH);
        check += (x[0] + x[length - 1]) * 0;
    })
    return sum_of(check);
}

static float outputs(const Scheme *w, const Block *block, i64 channel, i64 count, floats *array, Points from,
                     const float *bias) {
    return w->tile == 4 ? outputs_of(4, w, block, channel, count, array, from, bias)
                        : outputs_of(6, w, block, channel, count, array, from, bias);
}

INLINE i64 taps_in(const Scheme *w, i64 plane) { return plane < w->planes - 1 ? 4 : w->taps - 4 * plane; }

static void filters(const Scheme *w, const float *taps, i64 step, i64 count, Points to) {
    for (i64 z = 0; z < w->planes; z++)
        for (i64 j = 0; j < count; j += WIDTH) {
            floats x[5], values[8];
            UNROLLED for (int i = 0; i < 5; i++)
                x[i] = i < taps_in(w, z) ? load(taps + (4 * z + i) * step + j) : splat(0);
            evaluate(5, x, values);
            if (w->tile == 6) values[7] = x[2];
            UNROLLED for (int i = 0; i < 8; i++) values[i] *= SCALES[i];
            store_points(w->points == 8, to.data + z * w->points * to.matrix + j, to.matrix, values);
        }
}

static float filter_gradients(const Scheme *w, Points from, i64 count, float *taps) {
    floats check = splat(0);
    for (i64 z = 0; z < w->planes; z++)
        for (i64 j = 0; j < count; j += WIDTH) {
            floats x[5], values[8];
            load_points(w->points == 8 && z == w->planes - 1, from.data + z * w->points * from.matrix + j, from.matrix,
                        values);
            UNROLLED for (int i = 0; i < 8; i++) values[i] *= SCALES[i];
            combine(5, values, x);
            if (w->tile == 6) x[2] += values[7];
            UNROLLED for (int i = 0; i < 5; i++) if (i < taps_in(w, z)) store(taps + (4 * z + i) * LINE + j, x[i]);
            check += (x[0] + x[4]) * 0;
        }
    return sum_of(check);
}

Scheme scheme_for_sequences(const Convolution *s, const Pass *p) {
    const i64 taps = s->kernel[2], tile = taps <= 3 ? 6 : 4, dilation = s->dilation[2];
    return (Scheme){p, taps == 3 || taps % 4 == 1 ? 8 : 7, ceil_div(taps - 1, 4), 7,
                    {ceil_div(p->to.size[2], tile * dilation), s->images, 1, dilation}, 96 / MIN(dilation, 8),
                    taps, tile, dilation, box_pixels, inputs, gradients, outputs, filters, filter_gradients};
}
