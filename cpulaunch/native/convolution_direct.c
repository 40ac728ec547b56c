/* Any convolution as matrix products, with pixels along the vectors. A task copies what a block of pixels reads into a
   matrix that stays in its cache, with a row for each channel and tap. The weight needs no copy. */
#include "filters.h"

#define BLOCK_FLOATS 36864 /* in that matrix */
#define MOST_PIXELS 1024   /* in a block */
#define MOST_ROWS 288      /* of the matrix at a time, and of the weight in one task */
#define COPY_COST 6        /* of a row of the matrix, in rows of the weight that are multiplied with it */
#define FETCH_COST 24      /* of an element of the weight, in pixels that are multiplied with it */

/* Consecutive points of the grid, counted across images. */
typedef struct {
    i64 first, count;
} Block;

typedef struct {
    i64 span, size, in_span, count; /* no block crosses the end of a span */
} Blocks;

static Blocks blocks_of(i64 images, i64 points, i64 most) {
    const i64 span = points >= 256 ? points : images * points, size = round_up(even_piece(span, most), PANEL);
    return (Blocks){span, size, ceil_div(span, size), ceil_div(span, size) * (images * points / span)};
}

INLINE Block block_at(const Blocks *blocks, i64 index) {
    const i64 at = index % blocks->in_span * blocks->size;
    return (Block){index / blocks->in_span * blocks->span + at, MIN(blocks->size, blocks->span - at)};
}

/* Where a vector of points reads channel 0 with no shift. */
typedef struct {
    ints offsets;
    i64 low, high; /* bound what its loads touch */
    int step;   /* 1 or 2 if that is the distance between all offsets, else 0 */
    int masked; /* whether some tap of some lane is outside the image */
} Source;

/* A block as one phase reads it. */
typedef struct {
    Source sources[MOST_PIXELS / WIDTH];
    i64 vectors, tap_count;
    const Tap *taps;
    ints *masks; /* [vectors][tap_count] */
} Reader;

INLINE ints inside(ints at, i64 shift, i64 size) { return (words)(at + (int32_t)shift) < (uint32_t)size; }

INLINE floats gather(const float *from, ints offsets, ints mask) {
#if defined(__AVX512F__)
    return __builtin_ia32_gathersiv16sf(splat(0), from, offsets, __builtin_ia32_ptestmd512(mask, mask, -1), 4);
#elif defined(__AVX2__) && WIDTH == 8
    return __builtin_ia32_gathersiv8sf(splat(0), from, offsets, (floats)mask, 4);
#else
    floats lanes = splat(0);
    for (int i = 0; i < WIDTH; i++)
        if (mask[i]) lanes[i] = from[offsets[i]];
    return lanes;
#endif
}

static void start_reading(const Pass *p, i64 phase, Block block, Reader *r) {
    const i64 *size = p->from.size, *grid = p->grid;
    r->taps = p->taps + p->first[phase], r->tap_count = p->first[phase + 1] - p->first[phase];
    r->vectors = ceil_div(block.count, WIDTH);
    int32_t point[4]; /* z, y, x, image */
    uint32_t rest = block.first;
    for (int d = 2; d >= 0; d--) point[d] = rest % (uint32_t)grid[d], rest /= (uint32_t)grid[d];
    point[3] = rest;
    for (i64 v = 0; v < r->vectors; v++) {
        ints at[4] = {0};
        for (int32_t lane = 0, run; lane < WIDTH; lane += run) { /* a row of the grid at a time */
            run = MIN(WIDTH - lane, grid[2] - point[2]);
            UNROLLED for (int d = 0; d < 4; d++)
                at[d] = (ints)choose((ints)LANES < lane, (floats)at[d],
                                     (floats)(point[d] + (d == 2) * ((ints)LANES - lane)));
            if ((point[2] += run) == grid[2] && (point[2] = 0, ++point[1] == grid[1]))
                if (point[1] = 0, ++point[0] == grid[0]) point[0] = 0, point[3]++;
        }
        const ints used = first_lanes(block.count - v * WIDTH);
        ints whole = used, offsets = at[3] * (int32_t)p->from.channels;
        UNROLLED for (int d = 0; d < 3; d++) {
            at[d] *= (int32_t)p->step[d], offsets = offsets * (int32_t)size[d] + at[d];
            whole &= inside(at[d], p->low[d], size[d]) & inside(at[d], p->high[d], size[d]);
        }
        const ints apart = offsets - offsets[0];
        const int step = all_of((apart == (ints)LANES) | ~used) ? 1 : all_of((apart == 2 * (ints)LANES) | ~used) ? 2 : 0;
        offsets = (apart & used) + offsets[0];
        i64 low = offsets[0], high = low + (step ? step * WIDTH : 4);
        for (int lane = 1; lane < WIDTH && !step; lane++)
            low = MIN(low, offsets[lane]), high = MAX(high, offsets[lane] + 4);
        r->sources[v] = (Source){offsets, low, high, step, !all_of(whole)};
        for (i64 t = 0; t < r->tap_count && r->sources[v].masked; t++) {
            const int32_t *shift = r->taps[t].shift;
            r->masks[v * r->tap_count + t] =
                used & inside(at[0], shift[0], size[0]) & inside(at[1], shift[1], size[1])
                    & inside(at[2], shift[2], size[2]);
        }
    }
}

INLINE floats load_every(int step, const float *from) {
    if (step == 1) return load(from);
    return __builtin_shuffle(load(from), load(from + WIDTH - 1), 2 * (ints)LANES - ((ints)LANES >= WIDTH / 2));
}

/* Up to four rows whose taps are neighbours. A quad for each lane costs less than a gather for each row. */
INLINE void read_neighbours(const Source *source, const float *from, i64 count, const ints *masks, float *to,
                            i64 pitch) {
    floats four[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        quad quads[WIDTH / 4];
        UNROLLED for (int q = 0; q < WIDTH / 4; q++)
            quads[q] = *(const quad *)(from + ((const int32_t *)&source->offsets)[4 * q + i]);
        four[i] = joined(quads);
    }
    transpose_quads(four);
    UNROLLED for (int i = 0; i < 4; i++)
        if (i < count) store(to + i * pitch, source->masked ? (floats)((ints)four[i] & masks[i]) : four[i]);
}

/* Copies `rows` rows of the matrix, from row `first` of the group that starts at `channel`. Pixel j of row i goes to
   to[j / PANEL * panel + i * pitch + j % PANEL]. */
static void read_rows(const Pass *p, i64 images, const Reader *r, i64 channel, i64 first, i64 rows, float *to, i64 pitch,
                      i64 panel) {
    const i64 *size = p->from.size, tap_count = r->tap_count, end = images * p->from.channels * p->from.pixels;
    const i64 together = tap_count < 4 ? 8 : 32; /* few channels at a time, since they share cache sets */
    const float *data = p->from.data;
    i64 tap = first % tap_count;
    channel += first / tap_count;
    for (i64 row = 0; row < rows; row += together) {
        const i64 count = MIN(together, rows - row);
        i64 offsets[32], taps[32], runs[32], low = INT64_MAX, high = INT64_MIN;
        for (i64 i = 0; i < count; i++) {
            const int32_t *shift = r->taps[taps[i] = tap].shift;
            offsets[i] = ((channel * size[0] + shift[0]) * size[1] + shift[1]) * size[2] + shift[2];
            low = MIN(low, offsets[i]), high = MAX(high, offsets[i]);
            if (++tap == tap_count) tap = 0, channel++;
        }
        for (i64 i = count - 1; i >= 0; i--)
            runs[i] = i + 1 < count && taps[i + 1] && offsets[i + 1] == offsets[i] + 1 ? MIN(runs[i + 1] + 1, 4) : 1;
        for (i64 v = 0; v < r->vectors; v++) {
            const Source *source = r->sources + v;
            const ints *masks = r->masks + v * tap_count;
            /* Lanes are loaded and then masked, so all have to lie within the tensor. */
            const int safe = source->low + low >= 0 && source->high + high <= end, step = safe ? source->step : 0;
            float *at = to + v / TILE_VECTORS * panel + v % TILE_VECTORS * WIDTH + row * pitch;
            const float *from = data + source->low;
#define COPY(value) for (i64 i = 0; i < count; i++, at += pitch) store(at, (floats)(value))
            if (step == 1 && !source->masked) COPY(load(from + offsets[i]));
            else if (step == 1) COPY((ints)load(from + offsets[i]) & masks[taps[i]]);
            else if (step == 2 && !source->masked) COPY(load_every(2, from + offsets[i]));
            else if (step == 2) COPY((ints)load_every(2, from + offsets[i]) & masks[taps[i]]);
            else if (safe && tap_count > 1)
                for (i64 i = 0; i < count; i += runs[i])
                    read_neighbours(source, data + offsets[i], runs[i], masks + taps[i], at + i * pitch, pitch);
            else COPY(gather(data + offsets[i], source->offsets, source->masked ? masks[taps[i]] : ~(ints){0}));
        }
    }
}

/* The block in the images themselves, if it is whole vectors of one image. */
INLINE float *in_place(const Images *images, i64 channel, Block block) {
    const i64 image = block.first / images->pixels, at = block.first % images->pixels;
    if (block.count % WIDTH || at + block.count > images->pixels) return NULL;
    return images->data + (image * images->channels + channel) * images->pixels + at;
}

/* Copies the block of `rows` channels to or from matrix[rows][pitch]. */
static void move_block(int reading, const Images *images, i64 channel, i64 rows, Block block, float *matrix, i64 pitch) {
    const i64 pixels = images->pixels;
    i64 image = block.first / pixels, at = block.first % pixels;
    for (i64 i = 0; i < rows && reading; i++) store(matrix + i * pitch + (block.count - 1) / WIDTH * WIDTH, splat(0));
    for (i64 done = 0, run; done < block.count; done += run, image++, at = 0) {
        run = MIN(block.count - done, pixels - at);
        float *theirs = images->data + (image * images->channels + channel) * pixels + at, *ours = matrix + done;
        for (i64 i = 0; i < rows; i++, theirs += pixels, ours += pitch) {
            float *to = reading ? ours : theirs, *from = reading ? theirs : ours;
            if (run >= WIDTH)
                for (i64 j = 0; j < run; j += WIDTH) store(to + MIN(j, run - WIDTH), load(from + MIN(j, run - WIDTH)));
            else if (run >= 4)
                for (i64 j = 0; j < run; j += 4) *(quad *)(to + MIN(j, run - 4)) = *(quad *)(from + MIN(j, run - 4));
            else
                to[0] = from[0], to[run / 2] = from[run / 2], to[run - 1] = from[run - 1];
        }
    }
}

/* Writes sums[together][rows][pitch], which are neighbouring phases, to their pixels. */
static void write_phases(const Pass *p, i64 phase, i64 together, i64 channel, i64 rows, Block block, const float *sums,
                         i64 pitch) {
    const i64 *size = p->to.size, *grid = p->grid, *phases = p->phases, step = phases[2];
    const ints zip = ((ints)LANES >> 1) + ((ints)LANES & 1) * WIDTH;
    for (i64 done = 0, run; done < block.count; done += run) {
        const uint32_t point = block.first + done, line = point / (uint32_t)grid[2], plane = line / (uint32_t)grid[1];
        const i64 x = point % (uint32_t)grid[2] * step + phase % step;
        const i64 y = line % (uint32_t)grid[1] * phases[1] + phase / step % phases[1];
        const i64 z = plane % (uint32_t)grid[0] * phases[0] + phase / step / phases[1],
            image = plane / (uint32_t)grid[0];
        run = MIN(block.count - done, grid[2] - point % (uint32_t)grid[2]);
        if (z >= size[0] || y >= size[1]) continue;
        const i64 length = MIN(run * step, size[2] - x);
        float *to = p->to.data + (((image * p->to.channels + channel) * size[0] + z) * size[1] + y) * size[2] + x;
        for (i64 i = 0; i < rows; i++, to += p->to.pixels) {
            const float *even = sums + i * pitch + done, *odd = even + rows * pitch;
            i64 j = 0;
            for (; together == 2 && 2 * j + WIDTH <= length; j += WIDTH / 2)
                store(to + 2 * j, __builtin_shuffle(load(even + j), load(odd + j), zip));
            for (; j * step < length; j++) {
                to[j * step] = even[j];
                if (together == 2 && 2 * j + 1 < length) to[2 * j + 1] = odd[j];
            }
        }
    }
}

/* c[m, vectors] = a[m, k] b[k, vectors], where b is in panels. Rows of c are written from end to end. */
static __attribute__((noinline)) void multiply_panels(i64 m, i64 vectors, i64 k, const float *a, i64 a_row,
                                                      const float *b,
                                                      i64 panel, float *c, i64 c_row, int add, const float *bias) {
    for (i64 i = 0, rows; i < m; i += rows) {
        rows = rows_of_tile(m - i);
        const float *right = b;
        for (i64 j = 0; j < vectors; j += TILE_VECTORS, right += panel) {
            const i64 count = MIN(vectors - j, TILE_VECTORS);
            ANY_TILE(rows, count, k, a + i * a_row, a_row, 1, right, PANEL, c + i * c_row + j * WIDTH, c_row, add,
                     bias ? bias + i : NULL);
        }
    }
}

/* to[phase][channels][outputs of the group][taps of the phase]. To be called by all threads of a team. */
static void transpose_weight(const Convolution *s, const Pass *p, const float *weight, float *to) {
    const i64 channels = s->channels / s->groups, outputs = s->outputs / s->groups, taps = volume(s->kernel);
#pragma omp for collapse(3)
    for (i64 group = 0; group < s->groups; group++)
        for (i64 c = 0; c < channels; c += LINE)
            for (i64 o = 0; o < outputs; o += LINE) {
                const i64 rows = MIN(LINE, outputs - o), columns = MIN(LINE, channels - c), pitch = channels * taps;
                const float *from = weight + (group * outputs + o) * pitch + c * taps;
                for (i64 phase = 0; phase < volume(p->phases); phase++) {
                    const i64 first = p->first[phase], count = p->first[phase + 1] - first;
                    float *at = to + first * s->channels * outputs + ((group * channels + c) * outputs + o) * count;
                    if (taps == 1 && count) transpose(rows, columns, from, pitch, at, outputs, rows, 1);
                    for (i64 j = 0; j < columns && taps > 1; j++)
                        for (i64 t = 0; t < count; t++) {
                            const float *tap = from + j * taps + p->taps[first + t].index;
                            for (i64 i = 0; i < rows; i++) at[(j * outputs + i) * count + t] = tap[i * pitch];
                        }
                }
            }
}

INLINE i64 most_pixels(i64 wanted, i64 taps) { /* a block's masks take as much room as one channel's rows */
    return MAX(MIN(MIN(wanted, MOST_PIXELS), 2 * BLOCK_FLOATS / taps) / PANEL, 1) * PANEL;
}

Status convolve_direct(const Convolution *s, i64 transposed, const float *from, const float *weight, const float *bias,
                       float *to) {
    PASS(p, s, transposed, from, to);
    const i64 threads = threads_for(s), phases = volume(p.phases), together = p.phases[2] == 2 ? 2 : 1;
    const i64 channels = p.from.channels / s->groups, outputs = p.to.channels / s->groups,
        kinds = s->groups * phases / together;
    i64 taps = 1;
    for (i64 phase = 0; phase < phases; phase++) taps = MAX(taps, p.first[phase + 1] - p.first[phase]);
    const i64 depth = even_piece(channels * taps, MOST_ROWS);

    /* Smaller blocks fetch the weight more often, and fewer rows copy the matrix more often. */
    Blocks blocks = {0};
    i64 rows = 0, least = INT64_MAX;
    const i64 held = phases > 1 ? together * MIN(outputs, MOST_ROWS) / 2 : 0;
    for (i64 most = most_pixels(BLOCK_FLOATS / MAX(depth, held), taps); most; most = most * 2 / 3 / PANEL * PANEL) {
        const Blocks tried = blocks_of(s->images, volume(p.grid), most);
        for (i64 parts = 1; parts < 2 * threads; parts += ceil_div(parts, 3)) {
            const i64 height = round_up(even_piece(outputs, MIN(MOST_ROWS, ceil_div(outputs, parts))), TILE_ROWS);
            const i64 turns = ceil_div(kinds * tried.count * ceil_div(outputs, height), threads);
            const i64 cost = turns * (tried.size * (height + COPY_COST) + height * FETCH_COST);
            if (cost < least) least = cost, blocks = tried, rows = MIN(height, outputs);
            if (turns > 4 || height == TILE_ROWS) break;
        }
    }

    const i64 panel = (depth + 1) * PANEL, pitch = blocks.size + LINE, matrix_size = blocks.size / PANEL * panel;
    const i64 own = round_up(matrix_size + together * rows * pitch + taps * blocks.size, LINE);
    const i64 shared = transposed ? round_up(s->channels * channels * volume(s->kernel), LINE) : 0;
    float *const scratch = scratch_floats(shared + threads * own);
    if (!scratch) return OUT_OF_MEMORY;
#pragma omp parallel if (threads > 1)
    {
        float *const matrix = scratch + shared + omp_get_thread_num() * own, *const sums = matrix + matrix_size;
        Reader reader;
        reader.masks = (ints *)(sums + together * rows * pitch);
        if (transposed) transpose_weight(s, &p, weight, scratch);
#pragma omp for collapse(4) nowait
        for (i64 group = 0; group < s->groups; group++)
            for (i64 index = 0; index < blocks.count; index++)
                for (i64 row = 0; row < outputs; row += rows)
                    for (i64 phase = 0; phase < phases; phase += together) {
                        const Block block = block_at(&blocks, index);
                        const i64 output = group * outputs + row, m = MIN(rows, outputs - row);
                        float *const direct = phases == 1 ? in_place(&p.to, output, block) : NULL;
                        for (i64 next = 0; next < together; next++) {
                            start_reading(&p, phase + next, block, &reader);
                            const i64 k = channels * reader.tap_count, c_row = direct ? p.to.pixels : pitch;
                            const float *a =
                                (transposed ? scratch : weight) + p.first[phase + next] * p.to.channels * channels;
                            float *c = direct ? direct : sums + next * m * pitch;
                            for (i64 done = 0; done < MAX(k, 1); done += depth) { /* a phase with no taps gets the bias */
                                const i64 count = MIN(depth, k - done);
                                if (count) read_rows(&p, s->images, &reader, group * channels, done, count, matrix,
                                                     PANEL, panel);
                                multiply_panels(m, reader.vectors, count, a + output * k + done, k, matrix, panel, c,
                                                c_row,
                                                done > 0, bias ? bias + output : NULL);
                            }
                        }
                        if (phases > 1) write_phases(&p, phase, together, output, m, block, sums, pitch);
                        else if (!direct) move_block(0, &p.to, output, m, block, sums, pitch);
                    }
    }
    return DONE;
}

/* The weight's gradient is dot products of rows, so it needs no transposes and suits any number of channels. */
#define DOT_ROWS (WIDTH == 16 ? 6 : 4)
#define DOT_COLUMNS (WIDTH == 16 ? 4 : 3)

/* The sums of four vectors. */
INLINE quad sums_of(floats *x) {
    transpose_quads(x);
    const Quads total = {(x[0] + x[1]) + (x[2] + x[3])};
    quad sums = total.quads[0];
    UNROLLED for (int q = 1; q < WIDTH / 4; q++) sums += total.quads[q];
    return sums;
}

/* c[m, n] = a[m, length] b[n, length]^T, added to c if `add`. Rows past the end repeat the last, and are dropped. */
static __attribute__((noinline)) void multiply_rows(i64 m, i64 n, i64 length, const float *a, i64 a_row, const float *b,
                                                    i64 b_row, float *c, i64 c_row, int add) {
    for (i64 top = 0; top < m; top += DOT_ROWS)
        for (i64 left = 0; left < n; left += DOT_COLUMNS) {
            const float *rows[DOT_ROWS], *columns[DOT_COLUMNS];
            floats sums[DOT_ROWS][4];
            UNROLLED for (int i = 0; i < DOT_ROWS; i++) {
                rows[i] = a + MIN(top + i, m - 1) * a_row;
                UNROLLED for (int j = 0; j < 4; j++) sums[i][j] = splat(0);
            }
            UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) columns[j] = b + MIN(left + j, n - 1) * b_row;
            for (i64 k = 0; k < length; k += WIDTH) {
                floats right[DOT_COLUMNS];
                UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) right[j] = in_register(load(columns[j] + k));
                UNROLLED for (int i = 0; i < DOT_ROWS; i++) {
                    const floats value = in_register(load(rows[i] + k));
                    UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) sums[i][j] += value * right[j];
                }
            }
            quad totals[DOT_ROWS];
            UNROLLED for (int i = 0; i < DOT_ROWS; i++) totals[i] = sums_of(sums[i]);
            UNROLLED for (int i = 0; i < DOT_ROWS; i++) {
                float *to = c + (top + i) * c_row + left;
                UNROLLED for (int j = 0; j < DOT_COLUMNS; j++)
                    if (top + i < m && left + j < n) to[j] = add ? to[j] + totals[i][j] : totals[i][j];
            }
        }
}

Status weight_gradient_direct(const Convolution *s, const float *x, const float *dy, float *dweight) {
    PASS(p, s, 0, x, dy);
    const i64 threads = threads_for(s), channels = s->channels / s->groups, outputs = s->outputs / s->groups;
    const i64 taps = volume(s->kernel), k = channels * taps, size = s->outputs * k;
    const Blocks blocks = blocks_of(s->images, p.to.pixels, most_pixels(512, taps));

    /* A task is a rectangle of the gradient, and one of `parts` of the blocks, whose results have to be added up. */
    i64 parts = 0, rows = 0, columns = 0, least = INT64_MAX;
    for (i64 down = 1; down < 2 * threads; down += ceil_div(down, 3))
        for (i64 across = 1; across * down < 2 * threads; across += ceil_div(across, 3)) {
            const i64 height = round_up(even_piece(outputs, MIN(MOST_ROWS, ceil_div(outputs, down))), DOT_ROWS);
            const i64 width = round_up(ceil_div(k, across), DOT_COLUMNS);
            const i64 rectangles = s->groups * ceil_div(outputs, height) * ceil_div(k, width);
            const i64 tried = MAX(MIN(MIN(threads / rectangles, blocks.count), MOST_SHARED / size), 1);
            const i64 work = ceil_div(blocks.count, tried) * blocks.size * (height + COPY_COST) * (width + COPY_COST);
            const i64 cost =
                ceil_div(rectangles * tried, threads) * (work + (tried > 1) * 2 * FETCH_COST * height * width);
            if (cost < least) least = cost, parts = tried, rows = MIN(height, outputs), columns = width;
            if (rectangles >= threads || width == DOT_COLUMNS) break;
        }

    const i64 pitch = blocks.size + LINE, depth = round_up(even_piece(columns, BLOCK_FLOATS / blocks.size), DOT_COLUMNS);
    const i64 own = round_up((depth + rows) * pitch + taps * blocks.size, LINE),
        part_size = parts > 1 ? round_up(size, LINE) : 0;
    float *const scratch = scratch_floats(parts * part_size + threads * own);
    if (!scratch) return OUT_OF_MEMORY;
#pragma omp parallel if (threads > 1)
    {
        float *const matrix = scratch + parts * part_size + omp_get_thread_num() * own,
            *const copy = matrix + depth * pitch;
        Reader reader;
        reader.masks = (ints *)(copy + rows * pitch);
#pragma omp for collapse(4)
        for (i64 part = 0; part < parts; part++)
            for (i64 group = 0; group < s->groups; group++)
                for (i64 row = 0; row < outputs; row += rows)
                    for (i64 column = 0; column < k; column += columns) {
                        const i64 output = group * outputs + row, m = MIN(rows, outputs - row),
                            end = MIN(k, column + columns);
                        const i64 first = part * blocks.count / parts;
                        float *c = (parts > 1 ? scratch + part * part_size : dweight) + output * k;
                        for (i64 index = first; index < (part + 1) * blocks.count / parts; index++) {
                            const Block block = block_at(&blocks, index);
                            const float *direct = in_place(&p.to, output, block);
                            if (!direct) move_block(1, &p.to, output, m, block, copy, pitch);
                            start_reading(&p, 0, block, &reader);
                            for (i64 done = column; done < end; done += depth) {
                                const i64 n = MIN(depth, end - done);
                                read_rows(&p, s->images, &reader, group * channels, done, n, matrix, pitch, PANEL);
                                multiply_rows(m, n, block.count, direct ? direct : copy, direct ? p.to.pixels : pitch,
                                              matrix,
                                              pitch, c + done, k, index > first);
                            }
                        }
                    }
        if (parts > 1) sum_parts(scratch, parts, part_size, dweight, size);
    }
    return DONE;
}
