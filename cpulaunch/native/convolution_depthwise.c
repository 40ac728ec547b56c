/* Convolutions with one filter for each channel, with channels along the vectors. A task copies a box of one vector of
   channels. Tables then say where its pixels and taps are, so one loop serves all strides, dilations and dimensions. */
#include "boxes.h"

#define PIECE 4                        /* neighbouring points; the sums of two pieces are in registers */
#define BOX_PIXELS (4096 / WIDTH + 64) /* that a task writes or reads, beside the margin */

typedef struct {
    i64 points[3], read[3], written[3], counts[3]; /* sizes of a box on the grid, in `from` and in `to`; boxes in an image */
    i64 pairs, apart; /* of pieces; floats between the targets of neighbouring points */
    int32_t *sources, *targets, *shifts; /* of each piece in the two arrays, and of each tap, in floats */
} Layout;

static Layout layout_of(const Pass *p, i64 vectors, i64 threads) {
    Layout l;
    i64 most = BOX_PIXELS / MIN(4, volume(p->step) * volume(p->phases));
    most = MIN(most, MAX(32, vectors * volume(p->grid) / (2 * threads)));
    /* A box is several margins deep, lest the margin be most of what is copied. */
    i64 least[3];
    for (int d = 0; d < 3; d++)
        least[d] = even_piece(p->grid[d], MIN(4 * (p->high[d] - p->low[d]) / p->step[d], d ? 16 : 4));
    l.points[2] = even_piece(p->grid[2], MAX(most / (least[0] * least[1]), MAX(64, 2 * (p->high[2] - p->low[2]))));
    l.points[2] = round_up(l.points[2], PIECE);
    l.points[1] = even_piece(p->grid[1], MAX(most / (least[0] * l.points[2]), least[1]));
    l.points[0] = even_piece(p->grid[0], MAX(most / (l.points[1] * l.points[2]), least[0]));
    for (int d = 0; d < 3; d++) {
        l.read[d] = (l.points[d] - 1) * p->step[d] + p->high[d] - p->low[d] + 1;
        l.written[d] = l.points[d] * p->phases[d], l.counts[d] = ceil_div(p->grid[d], l.points[d]);
    }
    l.pairs = ceil_div(volume(l.points), 2 * PIECE), l.apart = p->phases[2] * WIDTH;
    return l;
}

INLINE i64 place(const i64 *size, i64 z, i64 y, i64 x) { return ((z * size[1] + y) * size[2] + x) * WIDTH; }

/* A piece that only fills the last pair has its target past the end of the box. */
static void fill_tables(const Pass *p, const Layout *l, i64 taps) {
    i64 i = 0;
    for (i64 z = 0; z < l->points[0]; z++)
        for (i64 y = 0; y < l->points[1]; y++)
            for (i64 x = 0; x < l->points[2]; x += PIECE, i++) {
                l->sources[i] = place(l->read, z * p->step[0], y * p->step[1], x * p->step[2]);
                l->targets[i] = place(l->written, z * p->phases[0], y * p->phases[1], x * p->phases[2]);
            }
    if (i % 2) l->sources[i] = 0, l->targets[i] = volume(l->written) * WIDTH;
    for (i64 t = 0; t < taps; t++) {
        const int32_t *shift = p->taps[t].shift;
        l->shifts[t] = place(l->read, shift[0] - p->low[0], shift[1] - p->low[1], shift[2] - p->low[2]);
    }
}

/* One phase of a box. Its taps come in runs of neighbours, which share the pixels that they load. */
typedef struct {
    const float *from;
    float *pixels; /* in the box of `to` */
    floats *taps;
    i64 first, end;
    floats bias;
    const float *later[2]; /* is fetched meanwhile, `lines` at each pair of pieces */
    i64 lines[2];
} Work;

/* Pixel j of a piece's window is tap k of point i. */
#define EACH_PRODUCT(statement)                                                                       \
    UNROLLED for (int half = 0; half < 2; half++) UNROLLED for (int j = 0; j < window; j++) {         \
        const floats pixel = in_register(load(at[half] + shifts[t] + j * (run > 1 ? 1 : step) * WIDTH)); \
        UNROLLED for (int i = 0; i < PIECE; i++) {                                                    \
            const int k = run > 1 ? j - i * step : j - i;                                             \
            if (k >= 0 && k < run) statement;                                                         \
        }                                                                                             \
    }

/* Filters into the pixels, or adds their products with `from` to the taps. */
INLINE void work_on(int correlating, int run, i64 step, const Layout *l, const Work *w) {
    const int32_t *shifts = l->shifts, *sources = l->sources, *targets = l->targets;
    const int window = run > 1 ? (PIECE - 1) * step + run : PIECE;
    const i64 first = w->first, end = w->end, apart = l->apart;
    floats *const taps = w->taps;
    for (i64 pair = 0; pair < l->pairs; pair++, sources += 2, targets += 2) {
        UNROLLED for (int i = 0; i < 2; i++)
            prefetch_rows(w->later[i] + pair * w->lines[i] * LINE, 1, 0, w->lines[i] * LINE);
        const float *at[2] = {w->from + sources[0], w->from + sources[1]};
        float *to[2] = {w->pixels + targets[0], w->pixels + targets[1]};
        floats values[2][PIECE], some[7];
        UNROLLED for (int i = 0; i < 2 * PIECE; i++)
            values[i / PIECE][i % PIECE] = correlating ? load(to[i / PIECE] + i % PIECE * apart) : splat(0);
        for (i64 t = first; t < end; t += run) {
            UNROLLED for (int k = 0; k < run; k++) some[k] = correlating ? splat(0) : taps[t + k];
            if (correlating) {
                EACH_PRODUCT(some[k] += values[half][i] * pixel)
                UNROLLED for (int k = 0; k < run; k++) taps[t + k] += some[k];
            } else {
                EACH_PRODUCT(values[half][i] += some[k] * pixel)
            }
        }
        const floats bias = w->bias;
        UNROLLED for (int i = 0; i < 2 * PIECE; i++)
            if (!correlating) store(to[i / PIECE] + i % PIECE * apart, values[i / PIECE][i % PIECE] + bias);
    }
}

static __attribute__((noinline)) void work(int correlating, i64 step, const Layout *l, const Work *w) {
    i64 row = 1; /* of taps that are neighbours */
    while (w->first + row < w->end && l->shifts[w->first + row] == l->shifts[w->first] + row * WIDTH) row++;
#define RUN(run, STEP) \
    if (row % run == 0 && step == STEP) return correlating ? work_on(1, run, STEP, l, w) : work_on(0, run, STEP, l, w)
    RUN(7, 1);
    RUN(5, 1);
    RUN(3, 1);
    RUN(2, 1);
    RUN(5, 2);
    RUN(3, 2);
    RUN(1, step);
}

INLINE i64 band(const Images *images, i64 rows) {
    return images->channels_last ? MIN(rows * images->size[2], images->pixels) : images->pixels;
}

/* Where this task's share of the next band of pixels begins. It is only prefetched, and may lie past the end. */
INLINE const float *later(const Images *images, const Box *box, i64 band) {
    const i64 pixel =
        box->image * images->pixels + (images->channels_last ? MAX(box->origin[1], 0) * images->size[2] : 0);
    return images->data + (pixel + band) * images->channels + box->channel * band;
}

/* Sets the boxes of `from` and of `to`. */
static void place_boxes(const Pass *p, const Layout *l, uint32_t rest, i64 vector, Box *boxes) {
    for (int d = 2; d >= 0; d--) {
        i64 point = 0;
        if (l->counts[d] > 1) point = rest % (uint32_t)l->counts[d] * l->points[d], rest /= (uint32_t)l->counts[d];
        boxes[0].origin[d] = point * p->step[d] + p->low[d], boxes[0].size[d] = l->read[d];
        boxes[1].origin[d] = point * p->phases[d], boxes[1].size[d] = l->written[d];
    }
    boxes[0].image = boxes[1].image = rest, boxes[0].channel = boxes[1].channel = vector * WIDTH;
}

/* Filters `from` into `to`, and correlates it with `other`, which is shaped as `to`, into `dweight`. Either may be NULL. */
static Status run(const Convolution *s, int transposed, const float *from, const float *weight, const float *bias,
                  float *to, const float *other, float *dweight) {
    PASS(p, s, transposed, from, to);
    const Images others = images_of(s, !transposed, other);
    const i64 threads = threads_for(s), channels = s->channels, vectors = ceil_div(channels, WIDTH),
        taps = volume(s->kernel);
    Layout l = layout_of(&p, s->images * vectors, threads);
    const i64 tasks = s->images * volume(l.counts) * vectors, filters_size = vectors * taps * WIDTH;
    /* A thread's tasks are neighbours in memory. In planar images it meets few channels, and keeps sums for those only. */
    const uint32_t inner = s->channels_last ? vectors : 1, each = ceil_div(tasks, threads),
        period = tasks / vectors * inner;
    const i64 kept = s->channels_last ? vectors : MIN(vectors, each / period + 2);
    const i64 shared = round_up(filters_size + 4 * l.pairs + taps, LINE);
    const i64 own = round_up((volume(l.read) + 4 * volume(l.written) + (kept + 1) * taps) * WIDTH, LINE);
    /* The processor does not foresee small planar images, nor a vector out of each pixel. */
    const i64 fetching = s->channels_last ? l.counts[2] * p.grid[0] == 1 : volume(l.counts) == 1;
    const i64 steps = l.pairs * volume(p.phases) * LINE,
        bands[2] = {band(&p.from, l.points[1] * p.step[1]), band(&p.to, l.written[1])};
    const i64 lines[2] = {fetching * ceil_div(WIDTH * bands[0], steps), fetching * ceil_div(WIDTH * bands[1], steps)};
    float *const scratch = scratch_floats(shared + threads * own);
    if (!scratch) return OUT_OF_MEMORY;
    l.sources = (int32_t *)(scratch + filters_size), l.targets = l.sources + 2 * l.pairs,
        l.shifts = l.targets + 2 * l.pairs;
    fill_tables(&p, &l, taps);
#pragma omp parallel if (threads > 1)
    {
#pragma omp for
        for (i64 v = 0; v < vectors; v++)
            for (i64 c = v * WIDTH; c < (v + 1) * WIDTH && to; c++)
                for (i64 t = 0; t < taps; t++)
                    scratch[(v * taps + t) * WIDTH + c % WIDTH] = c < channels ? weight[c * taps + p.taps[t].index] : 0;
#pragma omp for
        for (i64 part = 0; part < threads; part++) {
            floats *const totals = (floats *)(scratch + shared + part * own), *const sums = totals + kept * taps;
            floats *const read = sums + taps, *const written = read + volume(l.read),
                *const plain = written + 2 * volume(l.written);
            const i64 first_vector = part * each / period;
            if (dweight) memset(totals, 0, (kept + 1) * taps * sizeof(floats));
            if (dweight) memset(plain + volume(l.written), 0, volume(l.written) * sizeof(floats));
            for (uint32_t task = part * each; task < MIN(tasks, (part + 1) * each); task++) {
                const i64 v = task / period + task % inner;
                Box boxes[2];
                place_boxes(&p, &l, task % period / inner, v, boxes);
                read_box(&p.from, boxes, read);
                if (dweight) read_box(&others, boxes + 1, plain);
                Work w = {(float *)read, .later = {later(&p.from, boxes, bands[0])}, .lines = {lines[0], lines[1]}};
                w.bias = bias ? load_some(bias + v * WIDTH, channels - v * WIDTH, 0) : splat(0);
                for (i64 z = 0, phase = 0; z < p.phases[0]; z++)
                    for (i64 y = 0; y < p.phases[1]; y++)
                        for (i64 x = 0; x < p.phases[2]; x++, phase++) {
                            w.first = p.first[phase], w.end = p.first[phase + 1];
                            w.pixels = (float *)written + place(l.written, z, y, x),
                                w.taps = (floats *)scratch + v * taps;
                            w.later[1] = later(&p.to, boxes + 1, bands[1]) + phase * l.pairs * lines[1] * LINE;
                            if (to) work(0, p.step[2], &l, &w);
                            w.pixels = (float *)plain + place(l.written, z, y, x), w.taps = sums;
                            w.later[1] = later(&others, boxes + 1, bands[1]) + phase * l.pairs * lines[1] * LINE;
                            if (dweight) work(1, p.step[2], &l, &w);
                            w.later[0] += l.pairs * lines[0] * LINE;
                        }
                if (to) write_box(&p.to, boxes + 1, written);
                floats *total = totals + (v - first_vector) * taps;
                for (i64 t = 0; t < taps && dweight; t++) total[t] += sums[t], sums[t] = splat(0);
            }
        }
#pragma omp for nowait
        for (i64 v = 0; v < (dweight ? vectors : 0); v++)
            for (i64 t = 0, first = v / inner * period / each,
                 last = ((v / inner + 1) * period - 1) / each; t < taps; t++) {
                floats sum = splat(0);
                for (i64 part = first; part <= last; part++)
                    sum += ((floats *)(scratch + shared + part * own))[(v - part * each / period) * taps + t];
                for (i64 c = v * WIDTH; c < MIN(channels, (v + 1) * WIDTH); c++)
                    dweight[c * taps + p.taps[t].index] = sum[c % WIDTH];
            }
    }
    return DONE;
}

Status convolve_depthwise(const Convolution *s, i64 transposed, const float *from, const float *weight,
                          const float *bias, float *to) {
    return run(s, transposed, from, weight, bias, to, NULL, NULL);
}

Status weight_gradient_depthwise(const Convolution *s, const float *x, const float *dy, float *dweight,
                                 const float *weight, float *dx) {
    return run(s, 1, dy, weight, NULL, dx, x, dweight);
}
