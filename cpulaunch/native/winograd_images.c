/* F(4 x 4, 3 x 3): a tile of 4 x 4 outputs takes 36 products in place of 144. A volume is a stack of planes. */
#include "winograd.h"

/* Polynomials are evaluated at 0, +-A, +-B and infinity. These round several times less than 1 and 2 would. */
#define A 0.625f
#define B 1.5f
#define AT_0 (1 / (A * A * B * B))
#define AT_A (1 / (2 * A * A * (A * A - B * B)))
#define AT_B (1 / (2 * B * B * (B * B - A * A)))

/* Each transform acts on one line, whose elements are `s` apart, in place. The `back` ones are transposes. */
INLINE void of_input(floats *x, int s) {
    floats even_a = x[4 * s] - B * B * x[2 * s], odd_a = x[3 * s] - B * B * x[s];
    floats even_b = x[4 * s] - A * A * x[2 * s], odd_b = x[3 * s] - A * A * x[s];
    x[0] = A * A * B * B * x[0] + (x[4 * s] - (A * A + B * B) * x[2 * s]);
    x[5 * s] = A * A * B * B * x[s] + (x[5 * s] - (A * A + B * B) * x[3 * s]);
    x[s] = even_a + A * odd_a, x[2 * s] = even_a - A * odd_a;
    x[3 * s] = even_b + B * odd_b, x[4 * s] = even_b - B * odd_b;
}

INLINE void of_weight(floats *x, int s) {
    floats middle = x[s], even_a = AT_A * (x[0] + A * A * x[2 * s]), even_b = AT_B * (x[0] + B * B * x[2 * s]);
    x[0] *= AT_0, x[5 * s] = x[2 * s];
    x[s] = even_a + AT_A * A * middle, x[2 * s] = even_a - AT_A * A * middle;
    x[3 * s] = even_b + AT_B * B * middle, x[4 * s] = even_b - AT_B * B * middle;
}

INLINE void back_to_weight(floats *x, int s) {
    floats even_a = AT_A * (x[s] + x[2 * s]), even_b = AT_B * (x[3 * s] + x[4 * s]);
    x[0] = AT_0 * x[0] + even_a + even_b;
    x[s] = AT_A * A * (x[s] - x[2 * s]) + AT_B * B * (x[3 * s] - x[4 * s]);
    x[2 * s] = A * A * even_a + B * B * even_b + x[5 * s];
}

INLINE void to_output(floats *x, int s) {
    floats even_a = x[s] + x[2 * s], odd_a = x[s] - x[2 * s], even_b = x[3 * s] + x[4 * s], odd_b = x[3 * s] - x[4 * s];
    x[0] += even_a + even_b;
    x[s] = A * odd_a + B * odd_b;
    x[2 * s] = A * A * even_a + B * B * even_b;
    x[3 * s] = A * A * A * odd_a + (B * B * B * odd_b + x[5 * s]);
}

INLINE void back_from_output(floats *x, int s) {
    floats even_a = x[0] + A * A * x[2 * s], odd_a = x[s] + A * A * x[3 * s];
    floats even_b = x[0] + B * B * x[2 * s], odd_b = x[s] + B * B * x[3 * s];
    x[5 * s] = x[3 * s];
    x[s] = even_a + A * odd_a, x[2 * s] = even_a - A * odd_a;
    x[3 * s] = even_b + B * odd_b, x[4 * s] = even_b - B * odd_b;
}

/* A square of `from` x `from` vectors becomes one of `to` x `to`. READ gives them and WRITE takes them as `value`, both
   row by row, for y and x. Points are in the order of columns, since each transform turns the square over. */
#define TRANSFORM(line, from, to, READ, WRITE)                                \
    do {                                                                      \
        floats square[36];                                                    \
        UNROLLED for (int y = 0; y < from; y++) {                             \
            UNROLLED for (int x = 0; x < from; x++) square[6 * y + x] = READ; \
            line(square + 6 * y, 1);                                          \
        }                                                                     \
        UNROLLED for (int y = 0; y < to; y++) {                               \
            line(square + y, 6);                                              \
            UNROLLED for (int x = 0; x < to; x++) {                           \
                const floats value = square[6 * x + y];                       \
                WRITE;                                                        \
            }                                                                 \
        }                                                                     \
    } while (0)

static i64 box_pixels(const Scheme *w, const i64 *size) { return (4 * size[2] + 2) * (4 * size[3] + 2); }

/* Runs the statement for each `tile` and vector `j`, with its first point `at`, between `before` and `after` for each
   box. Boxes start at `low` from the tiles, and are larger by `margin` and by `planes`. */
#define EACH_TILE(points, low, planes, margin, before, after, ...)                                                      \
    const i64 height = 4 * block->size[2] + margin, row = 4 * block->size[3] + margin;                                  \
    for (i64 plane = 0; plane < block->size[0] + planes; plane++)                                                       \
        for (i64 image = 0; image < block->size[1]; image++) {                                                          \
            Box box = {block->origin[1] + image, channel,                                                               \
                       {block->origin[0] + plane + low[0], 4 * block->origin[2] + low[1], 4 * block->origin[3] + low[2]}, \
                       {1, height, row}};                                                                               \
            before;                                                                                                     \
            for (i64 down = 0; down < block->size[2]; down++)                                                           \
                for (i64 across = 0; across < block->size[3]; across++, points.data += points.pitch)                    \
                    for (i64 j = 0; j * WIDTH < count; j++) {                                                           \
                        floats *const tile = array + (j * height + 4 * down) * row + 4 * across;                        \
                        float *at = points.data + j * WIDTH;                                                            \
                        __VA_ARGS__;                                                                                    \
                    }                                                                                                   \
            after;                                                                                                      \
        }

static const i64 NO_SHIFT[3];

static void inputs(const Scheme *w, const Block *block, i64 channel, i64 count, floats *array, Points to) {
    EACH_TILE(to, w->pass->low, w->planes - 1, 2, read_boxes(&w->pass->from, box, count, array), ,
              TRANSFORM(of_input, 6, 6, tile[y * row + x], store(advance(&at, to.matrix), value)))
}

static void gradients(const Scheme *w, const Block *block, i64 channel, i64 count, floats *array, Points to) {
    EACH_TILE(to, NO_SHIFT, 0, 0, read_boxes(&w->pass->to, box, count, array), ,
              TRANSFORM(back_from_output, 4, 6, tile[y * row + x], store(advance(&at, to.matrix), value)))
}

/* Each of the 36 products reaches a corner of its tile, so the corners show whether all are finite. */
static float outputs(const Scheme *w, const Block *block, i64 channel, i64 count, floats *array, Points from,
                     const float *bias) {
    floats check = splat(0);
    EACH_TILE(from, NO_SHIFT, 0, 0, , write_boxes(&w->pass->to, box, count, array),
              TRANSFORM(to_output, 6, 4, load(advance(&at, from.matrix)),
                        tile[y * row + x] = value + load(bias + j * WIDTH); if (y % 3 == 0 && x % 3 == 0) check += value * 0))
    return sum_of(check);
}

static void filters(const Scheme *w, const float *taps, i64 step, i64 count, Points to) {
    for (i64 z = 0; z < w->planes; z++, taps += 9 * step)
        for (i64 j = 0; j < count; j += WIDTH) {
            float *at = to.data + z * 36 * to.matrix + j, *tap = (float *)taps + j;
            TRANSFORM(of_weight, 3, 6, load(advance(&tap, step)), store(advance(&at, to.matrix), value));
        }
}

static float filter_gradients(const Scheme *w, Points from, i64 count, float *taps) {
    floats check = splat(0);
    for (i64 z = 0; z < w->planes; z++, taps += 9 * LINE)
        for (i64 j = 0; j < count; j += WIDTH) {
            float *at = from.data + z * 36 * from.matrix + j;
            TRANSFORM(back_to_weight, 6, 3, load(advance(&at, from.matrix)),
                      store(taps + (3 * y + x) * LINE + j, value); if (y != 1 && x != 1) check += value * 0);
        }
    return sum_of(check);
}

Scheme scheme_for_images(const Convolution *s, const Pass *p) {
    const i64 *size = p->to.size, planes = s->kernel[0];
    return (Scheme){p, 36, planes, 36, {size[0], s->images, ceil_div(size[1], 4), ceil_div(size[2], 4)},
                    planes > 1 ? 8 : 1,
                    9 * planes, 4, 1, box_pixels, inputs, gradients, outputs, filters, filter_gradients};
}
