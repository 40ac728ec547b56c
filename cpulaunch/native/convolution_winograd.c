/* The products of Winograd's method, and their division among threads. Channels lie along the vectors. */
#include "winograd.h"

#define CHUNK 64  /* channels in one product */
#define SCAN 1024 /* pixels that one task searches for zeros */

typedef struct {
    i64 size[4], counts[4];
    i64 count, tiles, read, array; /* blocks; the most tiles that one writes and reads; floats for its boxes */
} Blocks;

static Scheme scheme_for(const Convolution *s, const Pass *p) {
    return s->kernel[1] == 3 ? scheme_for_images(s, p) : scheme_for_sequences(s, p);
}

static Blocks blocks_of(const Scheme *w, i64 most) {
    Blocks b = {.count = 1};
    b.tiles = b.size[0] = even_piece(w->all[0], MIN(most, w->deepest * ceil_div(most, 96)));
    for (int d = 3; d; d--) b.tiles *= b.size[d] = even_piece(w->all[d], most / b.tiles);
    for (int d = 0; d < 4; d++) b.count *= b.counts[d] = ceil_div(w->all[d], b.size[d]);
    b.read = b.tiles / b.size[0] * (b.size[0] + w->planes - 1), b.array = w->box_pixels(w, b.size) * LINE;
    return b;
}

/* Small enough to stay in a core's cache, and so many that no thread waits long for the last. */
static Blocks blocks_in_cache(const Scheme *w, i64 channels, i64 threads) {
    const i64 usual = w->points < 36 ? 96 : w->planes > 1 ? 72 : channels > 32 ? 24 : 48;
    Blocks best = blocks_of(w, MAX(TILE_ROWS, MIN(usual, MOST_SHARED / 8 / (w->points * channels))));
#define COST(b) (ceil_div(b.count, threads) * (b.tiles + b.read + 8))
    for (i64 most = best.tiles * 3 / 4; most >= TILE_ROWS && best.count < 8 * threads; most = most * 3 / 4) {
        const Blocks tried = blocks_of(w, most);
        if (COST(tried) < COST(best)) best = tried;
    }
    return best;
}

static Block block_at(const Scheme *w, const Blocks *b, i64 index) {
    Block block;
    for (int i = 0; i < 4; i++) {
        const int d = i < 2 ? 3 - i : i - 2; /* in the order of memory */
        block.origin[d] = index % b->counts[d] * b->size[d], index /= b->counts[d];
        block.size[d] = MIN(b->size[d], w->all[d] - block.origin[d]);
    }
    return block;
}

INLINE i64 in_plane(const Block *block) { return volume(block->size + 1); }
INLINE i64 first_plane(const Scheme *w, i64 point) { return point < w->common ? 0 : w->planes - 1; }
INLINE Points moved(Points points, i64 floats) { return (Points){points.data + floats, points.pitch, points.matrix}; }

/* Transforms the filters from `channels` to `count` outputs. A transposed convolution turns them around. */
static void transform_filters(const Convolution *s, const Scheme *w, int transposed, const float *weight, i64 channel,
                              i64 channels, i64 output, i64 count, Points to) {
    const i64 taps = w->taps, pitch = s->channels * taps, together = transposed ? 1 : 4;
    const i64 channel_step = transposed ? pitch : taps, output_step = transposed ? taps : pitch;
    floats filters[4 * taps * LINE / WIDTH];
    for (i64 o = 0; o < count; o += LINE)
        for (i64 c = 0; c < channels; c += together) {
            const i64 lanes = MIN(LINE, count - o), found = MIN(together, channels - c);
            const float *from = weight + (channel + c) * channel_step + (output + o) * output_step;
            if (transposed) prefetch_rows(from + 4 * pitch, 1, 0, lanes * taps);
            else prefetch_rows(from + 8 * taps, lanes, pitch, 4 * taps);
            transpose(lanes, found * taps, from, output_step, (float *)filters, LINE, round_up(lanes, WIDTH), 1);
            for (i64 i = 0; i < found; i++)
                w->filters(w, (float *)filters + (transposed ? taps - 1 : i * taps) * LINE, transposed ? -LINE : LINE,
                           lanes,
                           moved(to, (c + i) * to.pitch + o));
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
            for (i64 c = 0; c < channels && all_of(zero); c += WIDTH)
                zero = load_some(data + at * channels + c, channels - c, 0) == 0;
            any |= blank[at] = all_of(zero) != 0;
            continue;
        }
        for (i64 c = 0; c < channels && ((c > 1 && c % 8) || !all_of(~zero)); c++)
            zero &= load_some(data + c * pixels + at, end - at, 0) == 0;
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
        for (i64 first = 0; first < pixels; first += SCAN)
            if (find_blanks(&p->from, image, first, MIN(pixels, first + SCAN), blank + image * pixels))
                __atomic_store_n(any, 1, __ATOMIC_RELAXED);
    if (!*any) return;
#pragma omp for collapse(3) nowait
    for (i64 image = 0; image < s->images; image++)
        for (i64 line = 0; line < out[0] * out[1]; line++)
            for (i64 first = 0; first < out[2]; first += SCAN)
                for (i64 z = line / out[1], y = line % out[1], x = first,
                     start = x; x <= MIN(out[2], first + SCAN); x++) {
                    int exact = x < MIN(out[2], first + SCAN);
                    for (const Tap *tap = p->taps; exact && tap < p->taps + p->first[1]; tap++) {
                        const i64 plane = z + tap->shift[0], row = y + tap->shift[1], column = x + tap->shift[2];
                        if (within(plane, in[0]) && within(row, in[1]) && within(column, in[2]))
                            exact = blank[image * pixels + (plane * in[1] + row) * in[2] + column];
                    }
                    if (exact) continue;
                    const i64 pixel = line * out[2], last = s->channels_last;
                    float *to = p->to.data + image * outputs * p->to.pixels;
                    for (i64 o = 0; o < outputs && start < x; o++)
                        for (i64 i = pixel + start; i < pixel + x; i++)
                            to[last ? i * outputs + o : o * p->to.pixels + i] = bias ? bias[o] : 0;
                    start = x + 1;
                }
}

/* The smaller of the two transformed operands is made first and shared, and each task makes its part of the other. */
Status convolve_winograd(const Convolution *s, i64 transposed, const float *from, const float *weight, const float *bias,
                         float *to, i64 *finite) {
    PASS(p, s, transposed, from, to);
    const Scheme w = scheme_for(s, &p);
    const i64 threads = threads_for(s), channels = p.from.channels, outputs = p.to.channels, planes = w.planes;
    const i64 chunk = round_up(even_piece(channels, CHUNK), channels > WIDTH ? LINE : WIDTH),
        chunks = ceil_div(channels, chunk);
    const int share_filters =
        blocks_of(&w, 1).count > outputs && w.points * planes * channels * outputs <= MOST_SHARED / 2;
    const Blocks blocks =
        share_filters ? blocks_in_cache(&w, channels, threads) : blocks_of(&w, w.points < 36 ? 288 : 72);
    const i64 inputs_matrix = blocks.read * chunk + LINE, inputs_size = chunks * w.points * inputs_matrix;
    const i64 round = share_filters ? blocks.count : even_piece(blocks.count, MIN(threads, MOST_SHARED / inputs_size));
    const i64 panel =
        MIN(PANEL, round_up(share_filters ? outputs : MIN(outputs, ceil_div(outputs * round, threads)), WIDTH));
    const i64 panels = ceil_div(outputs, panel),
        shares = share_filters ? MIN(panels, ceil_div(threads, blocks.count)) : panels;
    const i64 filters_matrix = chunk * panel + LINE, filters_size = planes * w.points * filters_matrix;
    const i64 sums_matrix = blocks.tiles * panel + LINE, blanks = s->images * p.from.pixels;
    const i64 shared =
        round_up(MAX(share_filters ? panels * chunks * filters_size : round * inputs_size, blanks / 4 + 1), LINE);
    const i64 own = round_up(blocks.array + w.points * sums_matrix + (share_filters ? inputs_size : filters_size), LINE);
    float *const scratch = scratch_floats(shared + threads * own), check = 0;
    if (!scratch) return OUT_OF_MEMORY;
    int any_blank = 0;
#pragma omp parallel if (threads > 1) reduction(+ : check)
    {
        floats *const array = (floats *)(scratch + shared + omp_get_thread_num() * own);
        float *const sums = (float *)array + blocks.array, *const private = sums + w.points * sums_matrix;
#define INPUTS(start, c) \
    w.inputs(&w, &block, c, MIN(LINE, channels - c), array, (Points){start + c / chunk * w.points * inputs_matrix + c % chunk, chunk, inputs_matrix})
#define FILTERS(o, c) (scratch + (o / panel * chunks + c / chunk) * filters_size + c % chunk * panel)
        if (share_filters) {
#pragma omp for collapse(2)
            for (i64 o = 0; o < outputs; o += panel)
                for (i64 c = 0; c < channels; c += 4)
                    transform_filters(s, &w, transposed, weight, c, MIN(4, channels - c), o, MIN(panel, outputs - o),
                                      (Points){FILTERS(o, c), panel, filters_matrix});
        }
        for (i64 first = 0; first < blocks.count; first += round) {
            const i64 count = MIN(round, blocks.count - first);
            if (!share_filters) {
#pragma omp for collapse(2)
                for (i64 index = 0; index < count; index++)
                    for (i64 c = 0; c < channels; c += LINE) {
                        const Block block = block_at(&w, &blocks, first + index);
                        INPUTS(scratch + index * inputs_size, c);
                    }
            }
#pragma omp for collapse(2) schedule(guided)
            for (i64 index = 0; index < count; index++)
                for (i64 share = 0; share < shares; share++) {
                    const Block block = block_at(&w, &blocks, first + index);
                    float *const inputs = share_filters ? private : scratch + index * inputs_size;
                    for (i64 c = 0; c < channels && share_filters; c += LINE) INPUTS(inputs, c);
                    for (i64 o = share * panels / shares * panel; o < (share
                                                                       + 1) * panels / shares * panel; o += panel) {
                        const i64 made = MIN(panel, outputs - o), n = round_up(made, WIDTH), rows = in_plane(&block);
                        for (i64 c = 0; c < channels; c += chunk) {
                            const i64 k = MIN(chunk, channels - c);
                            const float *a = inputs + c / chunk * w.points * inputs_matrix;
                            float *const b = share_filters ? FILTERS(o, c) : private;
                            if (!share_filters)
                                transform_filters(s, &w, transposed, weight, c, k, o, made,
                                                  (Points){b, panel, filters_matrix});
                            for (i64 i = 0; i < w.points; i++)
                                for (i64 z = first_plane(&w, i); z < planes; z++)
                                    multiply(block.size[0] * rows, n, k, a + i * inputs_matrix + z * rows * chunk,
                                             chunk, 1,
                                             b + (z * w.points + i) * filters_matrix, panel, sums + i * sums_matrix, n,
                                             c || z > first_plane(&w, i));
                        }
                        for (i64 j = 0; j < made; j += LINE) {
                            float offsets[LINE] = {0};
                            if (bias) memcpy(offsets, bias + o + j, MIN(LINE, made - j) * sizeof(float));
                            check += w.outputs(&w, &block, o + j, MIN(LINE, made - j), array,
                                               (Points){sums + j, n, sums_matrix}, offsets);
                        }
                    }
                }
        }
#pragma omp for
        for (i64 image = 0; image < s->images; image++)
            memset((uint8_t *)scratch + image * p.from.pixels, 0, p.from.pixels);
        restore_zeros(s, &p, bias, (uint8_t *)scratch, &any_blank);
    }
    *finite = check == 0;
    return DONE;
}

/* Writes the gradients of the filters from `channels` to `count` outputs. */
static float write_filters(const Convolution *s, const Scheme *w, Points sums, i64 channels, i64 count, float *to) {
    const i64 taps = w->taps, pitch = s->channels * taps;
    floats filters[LINE * taps * LINE / WIDTH];
    float check = 0;
    for (i64 o = 0; o < count; o += LINE)
        for (i64 c = 0; c < channels; c += LINE) {
            const i64 found = MIN(LINE, channels - c), lanes = MIN(LINE, count - o);
            float *const at = to + o * pitch + c * taps;
            for (i64 i = 0; i < found; i++) {
                prefetch_rows(at + i * pitch, i < lanes, 0, found * taps);
                check += w->filter_gradients(w, moved(sums, (c + i) * sums.pitch + o), lanes,
                                             (float *)filters + i * taps * LINE);
            }
            transpose(found * taps, lanes, (float *)filters, LINE, at, pitch, found * taps, 1);
        }
    return check;
}

/* A task is a rectangle of channels and outputs, and one of `parts` of the blocks, whose results have to be added up. */
Status weight_gradient_winograd(const Convolution *s, const float *x, const float *dy, float *dweight, i64 *finite) {
    PASS(p, s, 0, x, dy);
    const Scheme w = scheme_for(s, &p);
    const i64 threads = threads_for(s), planes = w.planes, size = s->outputs * s->channels * w.taps;
    const i64 tallest = w.points < 36 ? 2 * CHUNK : CHUNK;
    const Blocks blocks =
        blocks_of(&w, MIN(w.points < 36 ? 96 : 48, MAX(16, blocks_of(&w, 1).count * size / 4096 / threads)));
    i64 parts = 0, rows = 0, columns = 0, least = INT64_MAX;
    for (i64 most = tallest * tallest; most >= LINE * LINE; most /= 2) {
        const i64 width = round_up(even_piece(s->outputs, MIN(tallest, most / LINE)), LINE < s->outputs ? LINE : WIDTH);
        const i64 height = round_up(even_piece(s->channels, MIN(tallest, most / width)), WIDTH);
        const i64 rectangles = ceil_div(s->channels, height) * ceil_div(s->outputs, width);
        if (planes * w.points * height * width > 3 * 36 * CHUNK * CHUNK) continue;
        for (i64 turns = 1; turns <= 3; turns++) {
            const i64 tried = MAX(1, MIN(MIN(turns * threads / rectangles, blocks.count), MOST_SHARED / size));
            /* In products of a tile: a channel's transform costs about 8, and a filter's 8 tiles. */
            const i64 work =
                ceil_div(blocks.count, tried) * blocks.tiles * (planes * height * width + 8 * (height + width));
            const i64 cost =
                ceil_div(rectangles * tried, threads) * (work + (tried > 1 ? 16 : 8) * planes * height * width);
            if (cost < least) least = cost, parts = tried, rows = height, columns = width;
        }
    }
    const i64 inputs_matrix = blocks.read * rows + LINE, gradients_matrix = blocks.tiles * columns + LINE;
    const i64 sums_matrix = rows * columns + LINE, part_size = parts > 1 ? round_up(size, LINE) : 0;
    const i64 own = round_up(blocks.array + w.points * (inputs_matrix + gradients_matrix + planes * sums_matrix), LINE);
    float *const scratch = scratch_floats(parts * part_size + threads * own), check = 0;
    if (!scratch) return OUT_OF_MEMORY;
#pragma omp parallel if (threads > 1) reduction(+ : check)
    {
        floats *const array = (floats *)(scratch + parts * part_size + omp_get_thread_num() * own);
        float *const inputs = (float *)array + blocks.array, *const gradients = inputs + w.points * inputs_matrix;
        float *const sums = gradients + w.points * gradients_matrix;
#pragma omp for collapse(3)
        for (i64 part = 0; part < parts; part++)
            for (i64 o = 0; o < s->outputs; o += columns)
                for (i64 c = 0; c < s->channels; c += rows) {
                    const i64 m = MIN(rows, s->channels - c), made = MIN(columns, s->outputs - o),
                        n = round_up(made, WIDTH);
                    const i64 first = part * blocks.count / parts;
                    for (i64 index = first; index < (part + 1) * blocks.count / parts; index++) {
                        const Block block = block_at(&w, &blocks, index);
                        for (i64 j = 0; j < m; j += LINE)
                            w.inputs(&w, &block, c + j, MIN(LINE, m - j), array,
                                     (Points){inputs + j, rows, inputs_matrix});
                        for (i64 j = 0; j < made; j += LINE)
                            w.gradients(&w, &block, o + j, MIN(LINE, made - j), array,
                                        (Points){gradients + j, n, gradients_matrix});
                        for (i64 i = 0; i < w.points; i++)
                            for (i64 z = first_plane(&w, i); z < planes; z++)
                                multiply(m, n, block.size[0] * in_plane(&block),
                                         inputs + i * inputs_matrix + z * in_plane(&block) * rows, 1, rows,
                                         gradients + i * gradients_matrix, n, sums + (z * w.points + i) * sums_matrix,
                                             n, index > first);
                    }
                    float *const to = parts > 1 ? scratch + part * part_size : dweight;
                    check += write_filters(s, &w, (Points){sums, n, sums_matrix}, m, made,
                                           to + (o * s->channels + c) * w.taps);
                }
        if (parts > 1) sum_parts(scratch, parts, part_size, dweight, size);
    }
    *finite = check == 0;
    return DONE;
}
