/* 3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, "Fast algorithms for convolutional neural
   networks", 2016), with channels along the vectors. A tile of 4 x 4 outputs takes 36 products in place of 144.
   A volume is a stack of planes, and a filter's planes add up as its channels do. */
#include "boxes.h"

/* Polynomials are evaluated at 0, +-A, +-B and infinity. These round several times less than 1 and 2 would. */
#define A 0.625f
#define B 1.5f
#define AT_0 (1 / (A * A * B * B))
#define AT_A (1 / (2 * A * A * (A * A - B * B)))
#define AT_B (1 / (2 * B * B * (B * B - A * A)))
#define CHUNK 64 /* channels in one product */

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

/* A block of tiles has four axes: planes, images, rows, columns. Planes come first, so that a filter's next plane
   reads the same transformed tiles from a later row on. */
typedef struct {
    i64 origin[4], size[4];
} Block;

typedef struct {
    i64 all[4], size[4], counts[4];
    i64 count, tiles, read, array; /* blocks; the most tiles that one writes and reads; floats for its box in one plane */
} Blocks;

static Blocks blocks_of(const Convolution *s, const Images *to, i64 most) {
    Blocks b = {.all = {to->size[0], s->images, ceil_div(to->size[1], 4), ceil_div(to->size[2], 4)}, .count = 1};
    b.size[0] = even_piece(b.all[0], s->kernel[0] > 1 ? MIN(8, most / 2) : 1);
    b.tiles = b.size[0];
    for (int d = 3; d; d--) b.tiles *= b.size[d] = even_piece(b.all[d], most / b.tiles);
    for (int d = 0; d < 4; d++) b.count *= b.counts[d] = ceil_div(b.all[d], b.size[d]);
    b.read = b.tiles / b.size[0] * (b.size[0] + s->kernel[0] - 1);
    b.array = round_up((4 * b.size[2] + 2) * (4 * b.size[3] + 2) * WIDTH, LINE);
    return b;
}

static Block block_at(const Blocks *b, i64 index) {
    Block block;
    for (int i = 0; i < 4; i++) {
        const int d = i < 2 ? 3 - i : i - 2; /* in the order of memory */
        block.origin[d] = index % b->counts[d] * b->size[d], index /= b->counts[d];
        block.size[d] = MIN(b->size[d], b->all[d] - block.origin[d]);
    }
    return block;
}

INLINE i64 in_plane(const Block *block) { return volume(block->size + 1); }

/* Runs the statement for each tile of a block and one vector of channels, between `before` and `after` for its box.
   Boxes start at `low` from the tiles, and are larger by `margin` and by `planes`. */
#define EACH_TILE(block, channel, low, planes, margin, before, after, ...)                                       \
    for (i64 plane = 0; plane < block->size[0] + planes; plane++)                                                \
        for (i64 image = 0; image < block->size[1]; image++) {                                                   \
            const i64 row = 4 * block->size[3] + margin;                                                         \
            const Box box = {block->origin[1] + image, channel,                                                  \
                             {block->origin[0] + plane + low[0], 4 * block->origin[2] + low[1], 4 * block->origin[3] + low[2]}, \
                             {1, 4 * block->size[2] + margin, row}};                                             \
            before;                                                                                              \
            for (i64 down = 0; down < block->size[2]; down++)                                                    \
                for (floats *tile = array + 4 * down * row, *end = tile + 4 * block->size[3]; tile < end; tile += 4) { \
                    __VA_ARGS__;                                                                                 \
                }                                                                                                \
            after;                                                                                               \
        }

/* Transformed tiles are 36 matrices, `matrix` apart, with a row of `pitch` for each tile. */
static const i64 NO_SHIFT[3];

static void transform_inputs(const Pass *p, const Block *block, i64 channel, floats *array, float *to, i64 pitch, i64 matrix) {
    EACH_TILE(block, channel, p->low, p->high[0] - p->low[0], 2, read_box(&p->from, &box, array), ,
              TRANSFORM(of_input, 6, 6, tile[y * row + x], store(to + (6 * y + x) * matrix, value)); to += pitch)
}

static void transform_gradients(const Pass *p, const Block *block, i64 channel, floats *array, float *to, i64 pitch, i64 matrix) {
    EACH_TILE(block, channel, NO_SHIFT, 0, 0, read_box(&p->to, &box, array), ,
              TRANSFORM(back_from_output, 4, 6, tile[y * row + x], store(to + (6 * y + x) * matrix, value)); to += pitch)
}

/* Returns 0 if all is finite, else NaN. Each of the 36 products reaches a corner of its tile. */
static float write_outputs(const Pass *p, const Block *block, i64 channel, floats *array, const float *from, i64 pitch,
                           i64 matrix, const float *bias) {
    const floats offset = bias ? load_some(bias + channel, p->to.channels - channel, 0) : splat(0);
    floats check = splat(0);
    EACH_TILE(block, channel, NO_SHIFT, 0, 0, , write_box(&p->to, &box, array),
              TRANSFORM(to_output, 6, 4, load(from + (6 * y + x) * matrix),
                        tile[y * row + x] = value + offset; if (y % 3 == 0 && x % 3 == 0) check += value * 0); from += pitch)
    return sum_of(check);
}

/* to[planes][36][matrix], for `channels` rows of `count` outputs. A transposed convolution turns the filters around. */
static void transform_filters(const Convolution *s, int transposed, const float *weight, i64 channel, i64 channels,
                              i64 output, i64 count, float *to, i64 matrix) {
    const i64 planes = s->kernel[0], taps = 9 * planes, pitch = s->channels * taps, row = round_up(count, WIDTH);
    const i64 together = transposed ? 1 : 4;
    floats filters[4 * taps];
    for (i64 o = 0; o < count; o += WIDTH)
        for (i64 c = 0; c < channels; c += together) {
            const i64 lanes = MIN(WIDTH, count - o), found = MIN(together, channels - c);
            const float *from = weight + (transposed ? (channel + c) * pitch + (output + o) * taps : (output + o) * pitch + (channel + c) * taps);
            transpose(lanes, found * taps, from, transposed ? taps : pitch, (float *)filters, WIDTH, WIDTH, 1);
            for (i64 i = 0; i < found; i++)
                for (i64 z = 0; z < planes; z++) {
                    const i64 step = transposed ? -1 : 1;
                    const floats *filter = filters + (transposed ? taps - 1 : i * taps) + 9 * z * step;
                    float *at = to + z * 36 * matrix + (c + i) * row + o;
                    TRANSFORM(of_weight, 3, 6, filter[(3 * y + x) * step], store(at + (6 * y + x) * matrix, value));
                }
        }
}

/* Marks the pixels that are 0 in all channels, and returns whether there are any. Most are settled by a few channels. */
static int find_blanks(const Images *images, i64 image, i64 first, i64 end, uint8_t *blank) {
    const i64 channels = images->channels, pixels = images->pixels;
    const float *data = images->data + image * channels * pixels;
    int any = 0;
    for (i64 at = first; at < end; at += images->channels_last ? 1 : WIDTH) {
        ints zero = images->channels_last ? ~(ints){0} : first_lanes(end - at);
        if (images->channels_last) {
            for (i64 c = 0; c < channels && all_of(zero); c += WIDTH) zero = load_some(data + at * channels + c, channels - c, 0) == 0;
            any |= blank[at] = all_of(zero) != 0;
            continue;
        }
        for (i64 c = 0; c < channels && (c % 8 || !all_of(~zero)); c++) zero &= load_some(data + c * pixels + at, end - at, 0) == 0;
        for (i64 i = 0; i < MIN(WIDTH, end - at) && !all_of(~zero); i++) any |= blank[at + i] = zero[i] != 0;
    }
    return any;
}

/* Rounding errors spread over a tile. Where a filter covers only zeros (a mask, a background, the outside of a receptive
   field), this puts the exact result back. To be called by all threads of a team, with `blank` and `any` cleared. */
static void restore_zeros(const Convolution *s, const Pass *p, const float *bias, uint8_t *blank, int *any) {
    const i64 *in = p->from.size, *out = p->to.size, pixels = p->from.pixels, outputs = p->to.channels;
#pragma omp for collapse(2)
    for (i64 image = 0; image < s->images; image++)
        for (i64 first = 0; first < pixels; first += 1024)
            if (find_blanks(&p->from, image, first, MIN(pixels, first + 1024), blank + image * pixels))
                __atomic_store_n(any, 1, __ATOMIC_RELAXED);
    if (!*any) return;
#pragma omp for collapse(3) nowait
    for (i64 image = 0; image < s->images; image++)
        for (i64 z = 0; z < out[0]; z++)
            for (i64 y = 0; y < out[1]; y++)
                for (i64 x = 0, start = 0; x <= out[2]; x++) {
                    int exact = x < out[2];
                    for (const Tap *tap = p->taps; exact && tap < p->taps + p->first[1]; tap++) {
                        const i64 plane = z + tap->shift[0], row = y + tap->shift[1], column = x + tap->shift[2];
                        if (within(plane, in[0]) && within(row, in[1]) && within(column, in[2]))
                            exact = blank[image * pixels + (plane * in[1] + row) * in[2] + column];
                    }
                    if (exact) continue;
                    const i64 pixel = (z * out[1] + y) * out[2], last = s->channels_last;
                    float *to = p->to.data + image * outputs * p->to.pixels;
                    for (i64 o = 0; o < outputs && start < x; o++)
                        for (i64 i = pixel + start; i < pixel + x; i++) to[last ? i * outputs + o : o * p->to.pixels + i] = bias ? bias[o] : 0;
                    start = x + 1;
                }
}

/* The smaller of the two transformed operands is made first and shared, and each task makes its part of the other. */
Status convolve_winograd(const Convolution *s, i64 transposed, const float *from, const float *weight, const float *bias,
                         float *to, i64 *finite) {
    PASS(p, s, transposed, from, to);
    const i64 threads = threads_for(s), channels = p.from.channels, outputs = p.to.channels, planes = s->kernel[0];
    const i64 chunk = round_up(even_piece(channels, CHUNK), WIDTH), chunks = ceil_div(channels, chunk);
    const i64 tiles = blocks_of(s, &p.to, 1).count;
    const int share_filters = tiles > outputs && 36 * planes * channels * outputs <= MOST_SHARED / 2;
    const Blocks blocks = blocks_of(s, &p.to, share_filters ? MIN(channels * planes > 32 ? 24 * planes : 48, MAX(6, tiles / threads)) : 72);
    const i64 inputs_matrix = blocks.read * chunk + LINE, inputs_size = chunks * 36 * inputs_matrix;
    const i64 round = share_filters ? blocks.count : even_piece(blocks.count, MIN(threads, MOST_SHARED / inputs_size));
    const i64 panel = MIN(round_up(outputs, WIDTH), share_filters ? PANEL : MIN(PANEL, round_up(ceil_div(outputs * round, threads), WIDTH)));
    const i64 panels = ceil_div(outputs, panel), shares = share_filters ? MIN(panels, ceil_div(threads, blocks.count)) : panels;
    const i64 filters_matrix = chunk * panel + LINE, filters_size = planes * 36 * filters_matrix, sums_matrix = blocks.tiles * panel + LINE;
    const i64 blanks = s->images * p.from.pixels;
    const i64 shared = round_up(MAX(share_filters ? panels * chunks * filters_size : round * inputs_size, blanks / 4 + 1), LINE);
    const i64 own = round_up(blocks.array + 36 * sums_matrix + (share_filters ? inputs_size : filters_size), LINE);
    float *const scratch = scratch_floats(shared + threads * own), check = 0;
    if (!scratch) return OUT_OF_MEMORY;
    int any_blank = 0;
#pragma omp parallel if (threads > 1) reduction(+ : check)
    {
        floats *const array = (floats *)(scratch + shared + omp_get_thread_num() * own);
        float *const sums = (float *)array + blocks.array, *const private = sums + 36 * sums_matrix;
#define INPUTS(inputs, c) \
    transform_inputs(&p, &block, c, array, inputs + c / chunk * 36 * inputs_matrix + c % chunk, chunk, inputs_matrix)
#define FILTERS(o) (scratch + (o / panel * chunks + c / chunk) * filters_size)
        if (share_filters) {
#pragma omp for collapse(2)
            for (i64 o = 0; o < outputs; o += panel)
                for (i64 c = 0; c < channels; c += 4) {
                    const i64 count = MIN(panel, outputs - o);
                    transform_filters(s, transposed, weight, c, MIN(4, channels - c), o, count,
                                      FILTERS(o) + c % chunk * round_up(count, WIDTH), filters_matrix);
                }
        }
        for (i64 first = 0; first < blocks.count; first += round) {
            const i64 count = MIN(round, blocks.count - first);
            if (!share_filters) {
#pragma omp for collapse(2)
                for (i64 index = 0; index < count; index++)
                    for (i64 c = 0; c < channels; c += LINE) {
                        const Block block = block_at(&blocks, first + index);
                        for (i64 next = c; next < MIN(channels, c + LINE); next += WIDTH) INPUTS(scratch + index * inputs_size, next);
                    }
            }
#pragma omp for collapse(2) schedule(guided)
            for (i64 index = 0; index < count; index++)
                for (i64 share = 0; share < shares; share++) {
                    const Block block = block_at(&blocks, first + index);
                    float *const inputs = share_filters ? private : scratch + index * inputs_size;
                    for (i64 c = 0; c < channels && share_filters; c += WIDTH) INPUTS(inputs, c);
                    for (i64 o = share * panels / shares * panel; o < (share + 1) * panels / shares * panel; o += panel) {
                        const i64 made = MIN(panel, outputs - o), n = round_up(made, WIDTH), rows = in_plane(&block);
                        for (i64 c = 0; c < channels; c += chunk) {
                            const i64 k = MIN(chunk, channels - c);
                            float *const filters = share_filters ? FILTERS(o) : private;
                            if (!share_filters) transform_filters(s, transposed, weight, c, k, o, made, filters, filters_matrix);
                            for (i64 i = 0; i < 36; i++)
                                for (i64 z = 0; z < planes; z++)
                                    multiply(block.size[0] * rows, n, k, inputs + (c / chunk * 36 + i) * inputs_matrix + z * rows * chunk,
                                             chunk, 1, filters + (z * 36 + i) * filters_matrix, n, sums + i * sums_matrix, n, c || z);
                        }
                        for (i64 j = 0; j < n; j += WIDTH) check += write_outputs(&p, &block, o + j, array, sums + j, n, sums_matrix, bias);
                    }
                }
        }
#pragma omp for
        for (i64 image = 0; image < s->images; image++) memset((uint8_t *)scratch + image * p.from.pixels, 0, p.from.pixels);
        restore_zeros(s, &p, bias, (uint8_t *)scratch, &any_blank);
    }
    *finite = check == 0;
    return DONE;
}

/* Writes the gradients of `channels` x `count` filters, from sums[planes][36][matrix]. Returns NaN unless they are finite. */
static float write_filters(const Convolution *s, const float *sums, i64 matrix, i64 channels, i64 count, float *to) {
    const i64 planes = s->kernel[0], taps = 9 * planes, pitch = s->channels * taps, row = round_up(count, WIDTH);
    floats filters[WIDTH * taps], check = splat(0);
    for (i64 o = 0; o < count; o += WIDTH)
        for (i64 c = 0; c < channels; c += WIDTH) {
            const i64 found = MIN(WIDTH, channels - c);
            for (i64 i = 0; i < found; i++)
                for (i64 z = 0; z < planes; z++)
                    TRANSFORM(back_to_weight, 6, 3, load(sums + (z * 36 + 6 * y + x) * matrix + (c + i) * row + o),
                              filters[i * taps + 9 * z + 3 * y + x] = value; if (y != 1 && x != 1) check += value * 0);
            transpose(found * taps, MIN(WIDTH, count - o), (float *)filters, WIDTH, to + o * pitch + c * taps, pitch, found * taps, 1);
        }
    return sum_of(check);
}

/* A task is a rectangle of channels and outputs, and one of `parts` of the blocks, whose results have to be added up. */
Status weight_gradient_winograd(const Convolution *s, const float *x, const float *dy, float *dweight, i64 *finite) {
    PASS(p, s, 0, x, dy);
    const i64 threads = threads_for(s), planes = s->kernel[0], taps = 9 * planes, size = s->outputs * s->channels * taps;
    const Blocks blocks = blocks_of(s, &p.to, 48);
    i64 parts = 0, rows = 0, columns = 0, least = INT64_MAX;
    for (i64 most = CHUNK * CHUNK; most >= LINE * LINE; most /= 2) {
        const i64 width = round_up(even_piece(s->outputs, most > CHUNK * LINE ? CHUNK : most / LINE), LINE < s->outputs ? LINE : WIDTH);
        const i64 height = round_up(even_piece(s->channels, MIN(CHUNK, most / width)), WIDTH);
        const i64 rectangles = ceil_div(s->channels, height) * ceil_div(s->outputs, width);
        for (i64 tried = 1; tried <= MAX(1, MIN(MIN(threads, blocks.count), MOST_SHARED / size)); tried++) {
            /* In products of a tile: a channel's transform costs about 8, and a filter's 8 tiles. */
            const i64 work = ceil_div(blocks.count, tried) * blocks.tiles * (planes * height * width + 8 * (height + width));
            const i64 cost = ceil_div(rectangles * tried, threads) * (work + (tried > 1 ? 16 : 8) * planes * height * width);
            if (cost < least) least = cost, parts = tried, rows = height, columns = width;
        }
    }
    const i64 inputs_matrix = blocks.read * rows + LINE, gradients_matrix = blocks.tiles * columns + LINE;
    const i64 sums_matrix = rows * columns + LINE, part_size = parts > 1 ? round_up(size, LINE) : 0;
    const i64 own = round_up(blocks.array + 36 * (inputs_matrix + gradients_matrix + planes * sums_matrix), LINE);
    float *const scratch = scratch_floats(parts * part_size + threads * own), check = 0;
    if (!scratch) return OUT_OF_MEMORY;
#pragma omp parallel if (threads > 1) reduction(+ : check)
    {
        floats *const array = (floats *)(scratch + parts * part_size + omp_get_thread_num() * own);
        float *const inputs = (float *)array + blocks.array, *const gradients = inputs + 36 * inputs_matrix;
        float *const sums = gradients + 36 * gradients_matrix;
#pragma omp for collapse(3)
        for (i64 part = 0; part < parts; part++)
            for (i64 o = 0; o < s->outputs; o += columns)
                for (i64 c = 0; c < s->channels; c += rows) {
                    const i64 m = MIN(rows, s->channels - c), made = MIN(columns, s->outputs - o), n = round_up(made, WIDTH);
                    const i64 first = part * blocks.count / parts;
                    for (i64 index = first; index < (part + 1) * blocks.count / parts; index++) {
                        const Block block = block_at(&blocks, index);
                        for (i64 j = 0; j < m; j += WIDTH) transform_inputs(&p, &block, c + j, array, inputs + j, rows, inputs_matrix);
                        for (i64 j = 0; j < n; j += WIDTH) transform_gradients(&p, &block, o + j, array, gradients + j, n, gradients_matrix);
                        for (i64 i = 0; i < 36; i++)
                            for (i64 z = 0; z < planes; z++)
                                multiply(m, n, block.size[0] * in_plane(&block), inputs + i * inputs_matrix + z * in_plane(&block) * rows, 1,
                                         rows, gradients + i * gradients_matrix, n, sums + (z * 36 + i) * sums_matrix, n, index > first);
                    }
                    float *const to = parts > 1 ? scratch + part * part_size : dweight;
                    check += write_filters(s, sums, sums_matrix, m, made, to + (o * s->channels + c) * taps);
                }
        if (parts > 1) sum_parts(scratch, parts, part_size, dweight, size);
    }
    *finite = check == 0;
    return DONE;
}
