/* 3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, "Fast algorithms for convolutional neural
   networks", 2016). A tile of 4 x 4 outputs takes 36 products in place of 144. Channels come in multiples of 16. */
#include "convolutions.h"

/* Polynomials are evaluated at 0, +-A, +-B and infinity. These round several times less than 1 and 2 would. */
#define A 0.625f
#define B 1.5f
#define AT_0 (1 / (A * A * B * B))
#define AT_A (1 / (2 * A * A * (A * A - B * B)))
#define AT_B (1 / (2 * B * B * (B * B - A * A)))
#define GAP 16   /* between the 36 matrices, so that they do not compete for the same cache sets */
#define BLOCK 64 /* channels of each kind in one task of the weight's gradient */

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

/* A square of `from` x `from` vectors, which READ gives for y and x, becomes `to` x `to`, which WRITE takes as `value`. */
#define TRANSFORM(line, from, to, READ, WRITE)                  \
    do {                                                        \
        floats square[36];                                      \
        UNROLLED for (int x = 0; x < from; x++) {               \
            UNROLLED for (int y = 0; y < from; y++) square[6 * y + x] = READ; \
            line(square + x, 6);                                \
        }                                                       \
        UNROLLED for (int y = 0; y < to; y++) {                 \
            line(square + 6 * y, 1);                            \
            UNROLLED for (int x = 0; x < to; x++) {             \
                const floats value = square[6 * y + x];         \
                WRITE;                                          \
            }                                                   \
        }                                                       \
    } while (0)

typedef struct {
    i64 image, y, x;
} Tile;

INLINE i64 tile_count(const Shape *s) { return s->images * ceil_div(s->out_height, 4) * ceil_div(s->out_width, 4); }

INLINE Tile tile_at(const Shape *s, i64 index) {
    const uint32_t across = ceil_div(s->out_width, 4), down = ceil_div(s->out_height, 4), row = (uint32_t)index / across;
    return (Tile){row / down, row % down * 4, (uint32_t)index % across * 4};
}

/* to[36][tiles][channels], for `channels` from where `in` points. */
static void transform_inputs(const Shape *s, const float *in, i64 first, i64 tiles, i64 channels, float *to, i64 matrix) {
    const i64 pixel = s->channels, row = s->width * pixel, height = s->height, width = s->width;
    for (i64 t = 0; t < tiles; t++) {
        const Tile tile = tile_at(s, first + t);
        const i64 top = tile.y - s->pad_y, left = tile.x - s->pad_x;
        const int inside = top >= 0 && left >= 0 && top + 6 <= height && left + 6 <= width;
        const float *from = in + (tile.image * height + top) * row + left * pixel;
        for (i64 c = 0; c < channels; c += WIDTH, from += WIDTH, to += WIDTH)
            if (inside)
                TRANSFORM(of_input, 6, 6, load(from + y * row + x * pixel), store(to + (6 * y + x) * matrix, value));
            else
                TRANSFORM(of_input, 6, 6,
                          within(top + y, height) && within(left + x, width) ? load(from + y * row + x * pixel) : splat(0),
                          store(to + (6 * y + x) * matrix, value));
    }
}

/* `weight` has the strides `steps` for output channel, input channel, y and x, from element `origin` on. `filters` has
   room for its transform. A task is `block` tiles and one of `groups` parts of the output channels. */
void convolve(const Shape *s, const float *in, const float *weight, i64 origin, const i64 *steps, const float *bias,
              float *out, float *filters, float *scratch, i64 scratch_size, i64 block, i64 groups) {
    const i64 channels = s->channels, outputs = s->out_channels, tiles = tile_count(s), row = s->out_width * outputs;
    const i64 panels = ceil_div(outputs, PANEL), filter = channels * PANEL + GAP;
    const i64 inputs_matrix = block * channels + GAP, sums_matrix = block * PANEL + GAP;
#pragma omp parallel
    {
#pragma omp for collapse(2)
        for (i64 panel = 0; panel < panels; panel++)
            for (i64 c = 0; c < channels; c++) {
                const i64 count = MIN(PANEL, outputs - panel * PANEL);
                const float *from = weight + origin + panel * PANEL * steps[0] + c * steps[1];
                float taps[9][PANEL], *to = filters + panel * 36 * filter + c * count;
                for (i64 k = 0; k < count; k++, from += steps[0])
                    UNROLLED for (int i = 0; i < 9; i++) taps[i][k] = from[i / 3 * steps[2] + i % 3 * steps[3]];
                for (i64 k = 0; k < count; k += WIDTH)
                    TRANSFORM(of_weight, 3, 6, load(taps[3 * y + x] + k), store(to + (6 * y + x) * filter + k, value));
            }
        float *inputs = scratch + omp_get_thread_num() * scratch_size, *sums = inputs + 36 * inputs_matrix;
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (i64 first = 0; first < tiles; first += block)
            for (i64 group = 0; group < groups; group++) {
                const i64 count = MIN(block, tiles - first);
                transform_inputs(s, in, first, count, channels, inputs, inputs_matrix);
                for (i64 panel = group * panels / groups; panel < (group + 1) * panels / groups; panel++) {
                    const i64 k0 = panel * PANEL, n = MIN(PANEL, outputs - k0);
                    for (int i = 0; i < 36; i++)
                        multiply(count, n, channels, inputs + i * inputs_matrix, channels, 1,
                                 filters + (panel * 36 + i) * filter, n, sums + i * sums_matrix, n, 0);
                    for (i64 t = 0; t < count; t++) {
                        const Tile tile = tile_at(s, first + t);
                        const i64 down = s->out_height - tile.y, across = s->out_width - tile.x;
                        float *to = out + (tile.image * s->out_height + tile.y) * row + tile.x * outputs + k0;
                        for (i64 k = 0; k < n; k += WIDTH) {
                            const floats offset = bias ? load(bias + k0 + k) : splat(0);
                            TRANSFORM(to_output, 6, 4, load(sums + (6 * y + x) * sums_matrix + t * n + k),
                                      if (y < down && x < across) store(to + y * row + x * outputs + k, value + offset));
                        }
                    }
                }
            }
    }
}

/* A task is BLOCK x BLOCK channels and one of `parts` of the tiles, `block` at a time. `partial` takes their sums. */
void weight_gradient(const Shape *s, const float *in, const float *dout, float *dweight, float *dbias, float *partial,
                     float *scratch, i64 scratch_size, i64 block, i64 parts) {
    const i64 channels = s->channels, outputs = s->out_channels, tiles = tile_count(s), row = s->out_width * outputs;
    const i64 part_size = (9 * channels + 1) * outputs;
#pragma omp parallel
    {
#pragma omp for collapse(3) schedule(dynamic)
        for (i64 part = 0; part < parts; part++)
            for (i64 c0 = 0; c0 < channels; c0 += BLOCK)
                for (i64 k0 = 0; k0 < outputs; k0 += BLOCK) {
                    const i64 m = MIN(BLOCK, channels - c0), n = MIN(BLOCK, outputs - k0);
                    const i64 inputs_matrix = block * m + GAP, douts_matrix = block * n + GAP, sums_matrix = m * n + GAP;
                    float *inputs = scratch + omp_get_thread_num() * scratch_size;
                    float *douts = inputs + 36 * inputs_matrix, *sums = douts + 36 * douts_matrix;
                    floats totals[BLOCK / WIDTH] = {0};
                    const i64 start = part * tiles / parts, end = (part + 1) * tiles / parts;
                    for (i64 first = start; first < end; first += block) {
                        const i64 count = MIN(block, end - first);
                        transform_inputs(s, in + c0, first, count, m, inputs, inputs_matrix);
                        for (i64 t = 0; t < count; t++) {
                            const Tile tile = tile_at(s, first + t);
                            const i64 down = s->out_height - tile.y, across = s->out_width - tile.x;
                            const float *from = dout + (tile.image * s->out_height + tile.y) * row + tile.x * outputs + k0;
                            for (i64 k = 0; k < n; k += WIDTH) {
                                floats total = splat(0), read;
                                TRANSFORM(back_from_output, 4, 6,
                                          (read = y < down && x < across ? load(from + y * row + x * outputs + k) : splat(0),
                                           total += read, read),
                                          store(douts + (6 * y + x) * douts_matrix + t * n + k, value));
                                totals[k / WIDTH] += total;
                            }
                        }
                        for (int i = 0; i < 36; i++)
                            multiply(m, n, count, inputs + i * inputs_matrix, 1, m, douts + i * douts_matrix, n,
                                     sums + i * sums_matrix, n, first > start);
                    }
                    float *to = partial + part * part_size + k0;
                    for (i64 c = 0; c < m; c++)
                        for (i64 k = 0; k < n; k += WIDTH)
                            TRANSFORM(back_to_weight, 6, 3, load(sums + (6 * y + x) * sums_matrix + c * n + k),
                                      store(to + (9 * (c0 + c) + 3 * y + x) * outputs + k, value));
                    for (i64 k = 0; k < n && !c0; k += WIDTH) store(to + 9 * channels * outputs + k, totals[k / WIDTH]);
                }
        sum_parts(partial, parts, part_size, 9 * channels, outputs, dweight, dbias);
    }
}
