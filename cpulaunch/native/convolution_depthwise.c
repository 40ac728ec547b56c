/* Convolutions with one filter for each channel, with channels along the vectors. A task copies a box of one vector of
   channels. Tables then say where its pixels and taps are, so one loop serves all strides, dilations and dimensions. */
#include "boxes.h"

#define GROUP 8                        /* pixels whose sums are in registers */
#define BOX_PIXELS (4096 / WIDTH + 64) /* that a task writes or reads, beside the margin */

typedef struct {
    i64 points[3], read[3], written[3], counts[3]; /* sizes of a box on the grid, in `from` and in `to`; boxes in an image */
    i64 groups;
    int32_t *sources, *targets, *shifts; /* of each point in the two arrays, and of each tap, in floats */
} Layout;

static Layout layout_of(const Pass *p, i64 vectors, i64 threads) {
    Layout l;
    i64 most = BOX_PIXELS / MIN(4, volume(p->step) * volume(p->phases));
    most = MIN(most, MAX(32, vectors * volume(p->grid) / (2 * threads)));
    /* A box is several margins deep, lest the margin be most of what is copied. */
    i64 least[3];
    for (int d = 0; d < 3; d++) least[d] = even_piece(p->grid[d], MIN(4 * (p->high[d] - p->low[d]) / p->step[d], d ? 16 : 4));
    l.points[2] = even_piece(p->grid[2], MAX(most / (least[0] * least[1]), MAX(64, 2 * (p->high[2] - p->low[2]))));
    l.points[1] = even_piece(p->grid[1], MAX(most / (least[0] * l.points[2]), least[1]));
    l.points[0] = even_piece(p->grid[0], MAX(most / (l.points[1] * l.points[2]), least[0]));
    for (int d = 0; d < 3; d++) {
        l.read[d] = (l.points[d] - 1) * p->step[d] + p->high[d] - p->low[d] + 1;
        l.written[d] = l.points[d] * p->phases[d], l.counts[d] = ceil_div(p->grid[d], l.points[d]);
    }
    l.groups = ceil_div(volume(l.points), GROUP);
    return l;
}

INLINE i64 place(const i64 *size, i64 z, i64 y, i64 x) { return ((z * size[1] + y) * size[2] + x) * WIDTH; }

/* Points that only fill the last group have their target past the end of the box. */
static void fill_tables(const Pass *p, const Layout *l, i64 taps) {
    i64 i = 0;
    for (i64 z = 0; z < l->points[0]; z++)
        for (i64 y = 0; y < l->points[1]; y++)
            for (i64 x = 0; x < l->points[2]; x++, i++) {
                l->sources[i] = place(l->read, z * p->step[0], y * p->step[1], x * p->step[2]);
                l->targets[i] = place(l->written, z * p->phases[0], y * p->phases[1], x * p->phases[2]);
            }
    for (; i < l->groups * GROUP; i++) l->sources[i] = 0, l->targets[i] = volume(l->written) * WIDTH;
    for (i64 t = 0; t < taps; t++) {
        const int32_t *shift = p->taps[t].shift;
        l->shifts[t] = place(l->read, shift[0] - p->low[0], shift[1] - p->low[1], shift[2] - p->low[2]);
    }
}

static __attribute__((noinline)) void filter(const Layout *l, const float *from, i64 first, i64 end, const floats *weight,
                                             const floats *bias, float *to) {
    const int32_t *shifts = l->shifts, *sources = l->sources, *targets = l->targets;
    for (i64 group = l->groups; group; group--, sources += GROUP, targets += GROUP) {
        const float *at[GROUP];
        floats sums[GROUP];
        UNROLLED for (int i = 0; i < GROUP; i++) at[i] = from + sources[i], sums[i] = splat(0);
        for (i64 t = first; t < end; t++) UNROLLED for (int i = 0; i < GROUP; i++) sums[i] += weight[t] * load(at[i] + shifts[t]);
        UNROLLED for (int i = 0; i < GROUP; i++) store(to + targets[i], sums[i] + *bias);
    }
}

static __attribute__((noinline)) void correlate(const Layout *l, const float *from, i64 first, i64 end, const float *other,
                                                floats *sums) {
    const int32_t *shifts = l->shifts, *sources = l->sources, *targets = l->targets;
    for (i64 group = l->groups; group; group--, sources += GROUP, targets += GROUP) {
        const float *at[GROUP];
        floats values[GROUP];
        UNROLLED for (int i = 0; i < GROUP; i++) at[i] = from + sources[i], values[i] = load(other + targets[i]);
        for (i64 t = first; t < end; t++) {
            floats sum = values[0] * load(at[0] + shifts[t]);
            UNROLLED for (int i = 1; i < GROUP; i++) sum += values[i] * load(at[i] + shifts[t]);
            sums[t] += sum;
        }
    }
}

/* Filters `from` into `to`, and correlates it with `other`, which is shaped as `to`, into `dweight`. Either may be NULL. */
static Status run(const Convolution *s, int transposed, const float *from, const float *weight, const float *bias, float *to,
                  const float *other, float *dweight) {
    PASS(p, s, transposed, from, to);
    const Images others = images_of(s, !transposed, other);
    const i64 threads = threads_for(s), channels = s->channels, vectors = ceil_div(channels, WIDTH), taps = volume(s->kernel);
    Layout l = layout_of(&p, s->images * vectors, threads);
    const i64 boxes = volume(l.counts), tasks = s->images * boxes * vectors, filters_size = vectors * taps * WIDTH;
    /* A thread's tasks are neighbours in memory. In planar images it meets few channels, and keeps sums for those only. */
    const i64 inner = s->channels_last ? vectors : 1, each = ceil_div(tasks, threads), period = tasks / vectors * inner;
    const i64 kept = s->channels_last ? vectors : MIN(vectors, each / period + 2);
    const i64 shared = round_up(filters_size + 2 * l.groups * GROUP + taps, LINE);
    const i64 own = round_up((volume(l.read) + 4 * volume(l.written) + (kept + 1) * taps) * WIDTH, LINE);
    float *const scratch = scratch_floats(shared + threads * own);
    if (!scratch) return OUT_OF_MEMORY;
    l.sources = (int32_t *)(scratch + filters_size), l.targets = l.sources + l.groups * GROUP, l.shifts = l.targets + l.groups * GROUP;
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
            floats *const read = sums + taps, *const written = read + volume(l.read), *const plain = written + 2 * volume(l.written);
            if (dweight) memset(totals, 0, (kept + 1) * taps * sizeof(floats));
            if (dweight) memset(plain + volume(l.written), 0, volume(l.written) * sizeof(floats));
            for (i64 task = part * each; task < MIN(tasks, (part + 1) * each); task++) {
                const i64 v = task / period + task % inner, index = task % period / inner;
                Box source = {index / boxes, v * WIDTH}, target = source;
                for (i64 d = 2, rest = index; d >= 0; rest /= l.counts[d--]) {
                    const i64 point = rest % l.counts[d] * l.points[d];
                    source.origin[d] = point * p.step[d] + p.low[d], source.size[d] = l.read[d];
                    target.origin[d] = point * p.phases[d], target.size[d] = l.written[d];
                }
                read_box(&p.from, &source, read);
                if (dweight) read_box(&others, &target, plain);
                const floats offset = bias ? load_some(bias + v * WIDTH, channels - v * WIDTH, 0) : splat(0);
                const int32_t *first = p.first;
                for (i64 z = 0; z < p.phases[0]; z++)
                    for (i64 y = 0; y < p.phases[1]; y++)
                        for (i64 x = 0; x < p.phases[2]; x++, first++) {
                            const i64 at = place(l.written, z, y, x);
                            if (to) filter(&l, (float *)read, first[0], first[1], (floats *)scratch + v * taps, &offset, (float *)written + at);
                            if (dweight) correlate(&l, (float *)read, first[0], first[1], (float *)plain + at, sums);
                        }
                if (to) write_box(&p.to, &target, written);
                floats *total = totals + (v - part * each / period) * taps;
                for (i64 t = 0; t < taps && dweight; t++) total[t] += sums[t], sums[t] = splat(0);
            }
        }
#pragma omp for nowait
        for (i64 v = 0; v < (dweight ? vectors : 0); v++)
            for (i64 t = 0, first = v / inner * period / each, last = ((v / inner + 1) * period - 1) / each; t < taps; t++) {
                floats sum = splat(0);
                for (i64 part = first; part <= last; part++)
                    sum += ((floats *)(scratch + shared + part * own))[(v - part * each / period) * taps + t];
                for (i64 c = v * WIDTH; c < MIN(channels, (v + 1) * WIDTH); c++) dweight[c * taps + p.taps[t].index] = sum[c % WIDTH];
            }
    }
    return DONE;
}

Status convolve_depthwise(const Convolution *s, i64 transposed, const float *from, const float *weight, const float *bias,
                          float *to) {
    return run(s, transposed, from, weight, bias, to, NULL, NULL);
}

Status weight_gradient_depthwise(const Convolution *s, const float *x, const float *dy, float *dweight,
                                 const float *weight, float *dx) {
    return run(s, 1, dy, weight, NULL, dx, x, dweight);
}
