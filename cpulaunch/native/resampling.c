/* An axis becomes a sparse matrix. Those of depth and height choose whole rows. That of the width becomes shuffles,
   so that one vectorized loop serves every stride and scale, and their gradients too. */
#include "resampling.h"

#include <stdlib.h>

#include "scratch.h"

typedef struct { int32_t source; float weight; } Tap;

/* Result i reads taps[starts[i]] up to taps[starts[i + 1]], and is divided by divisors[i]. */
typedef struct {
    i64 sources, results, *starts;
    Tap *taps;
    float *divisors;
} Matrix;

/* At most one tap for each lane of a vector of results, out of 2 * WIDTH sources from `base` on. Other lanes are -1. */
typedef struct {
    ints lanes;
    floats weights;
    int32_t base, is_last;
} Shuffle;

typedef struct {
    Matrix depth, height, width;
    Shuffle *shuffles;
} Plan;

INLINE i64 clamp(i64 x, i64 end) { return x < 0 ? 0 : MIN(x, end - 1); }

/* Keys' cubic kernel, with torch's -0.75. */
INLINE float cubic(float distance) {
    const float a = -0.75f, x = fabsf(distance);
    return x <= 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : ((a * x - 5 * a) * x + 8 * a) * x - 4 * a;
}

/* Writes an output's taps in ascending order, and returns their end. Coordinates are floats, rounded as torch's are. */
static Tap *taps_of(const Axis *a, i64 output, Tap *tap, float *divisor) {
    const i64 n = a->inputs, shifted = output - a->padding;
    const float scale = !a->align_corners ? (float)n / a->outputs : a->outputs > 1 ? (float)(n - 1) / (a->outputs - 1) : 0;
    const float at = a->align_corners ? scale * output : scale * (output + .5f) - .5f;
    const Tap *first = tap;
    *divisor = 1;
    if (a->kind == WINDOW) {
        const i64 start = output * a->stride - a->padding;
        for (i64 i = start; i < MIN(start + a->size * a->dilation, n); i += a->dilation)
            if (i >= 0) *tap++ = (Tap){i, 1};
        *divisor = a->divisor == BY_WINDOW ? MIN(a->size, n + a->padding - start) : a->divisor ? a->divisor : tap - first;
    } else if (a->kind == ADAPTIVE) {
        for (i64 i = output * n / a->outputs; i < ceil_div((output + 1) * n, a->outputs); i++) *tap++ = (Tap){i, 1};
        *divisor = tap - first;
    } else if (a->kind == LINEAR) {
        const i64 left = clamp(at, n);
        const float share = at < 0 ? 0 : MIN(at - left, 1);
        *tap++ = (Tap){left, 1 - share};
        *tap++ = (Tap){clamp(left + (n != a->outputs), n), share};
    } else if (a->kind == CUBIC) {
        const i64 left = at < 0 ? -1 : (i64)at;
        for (i64 i = -1; i <= 2; i++) *tap++ = (Tap){clamp(left + i, n), cubic(at - left - i)};
    } else if (a->kind == REFLECT) *tap++ = (Tap){shifted < 0 ? -shifted : MIN(shifted, 2 * (n - 1) - shifted), 1};
    else if (a->kind == REPLICATE) *tap++ = (Tap){clamp(shifted, n), 1};
    else *tap++ = (Tap){clamp((output + (a->kind == NEAREST ? 0 : .5f)) * scale, n), 1};
    return tap;
}

/* One block, which `starts` frees. It is NULL if there is no memory. */
static Matrix new_matrix(i64 sources, i64 results, i64 taps) {
    Matrix m = {sources, results, .starts = calloc(results + 2 + taps + results + WIDTH, sizeof(i64))};
    if (m.starts) m.taps = (Tap *)(m.starts + results + 2), m.divisors = (float *)(m.taps + taps);
    return m;
}

static Matrix matrix_of(const Axis *a, int transposed) {
    const i64 most = a->kind == WINDOW ? MIN(a->size, a->inputs) : a->kind == ADAPTIVE ? a->inputs / a->outputs + 2 : 4;
    const Matrix m = new_matrix(a->inputs, a->outputs, most * a->outputs);
    for (i64 i = 0; m.starts && i < m.results; i++) m.starts[i + 1] = taps_of(a, i, m.taps + m.starts[i], m.divisors + i) - m.taps;
    if (!transposed || !m.starts) return m;
    const Matrix t = new_matrix(m.results, m.sources, m.starts[m.results]);
    if (t.starts) { /* a counting sort */
        for (i64 k = 0; k < m.starts[m.results]; k++) t.starts[m.taps[k].source + 2]++;
        for (i64 i = 0; i < t.results; i++) t.starts[i + 2] += t.starts[i + 1];
        for (i64 i = 0; i < m.results; i++)
            for (const Tap *tap = m.taps + m.starts[i]; tap < m.taps + m.starts[i + 1]; tap++)
                t.taps[t.starts[tap->source + 1]++] = (Tap){i, tap->weight / m.divisors[i]};
    }
    free(m.starts);
    return t;
}

/* Each vector of results gets at least one, and each lane meets its taps in their order. */
static Shuffle *shuffles_of(const Matrix *m) {
    Shuffle *all = NULL;
    for (i64 first = 0, count = 0, room = 0; first < m->results; first += WIDTH) {
        const i64 lanes = MIN(WIDTH, m->results - first), *ends = m->starts + first + 1;
        i64 next[WIDTH], left = ends[lanes - 1] - ends[-1];
        memcpy(next, ends - 1, lanes * sizeof(i64));
        do {
            if (count == room) {
                Shuffle *more = realloc(all, (room = 2 * room + 64) * sizeof(Shuffle));
                if (!more) return free(all), NULL;
                all = more;
            }
            Shuffle *s = all + count++;
            *s = (Shuffle){(ints){0} - 1, .base = m->sources - 1};
            for (i64 i = 0; i < lanes; i++)
                if (next[i] < ends[i]) s->base = MIN(s->base, m->taps[next[i]].source);
            for (i64 i = 0; i < lanes; i++)
                if (next[i] < ends[i] && m->taps[next[i]].source - s->base < 2 * WIDTH)
                    s->lanes[i] = m->taps[next[i]].source - s->base, s->weights[i] = m->taps[next[i]++].weight, left--;
            s->is_last = !left;
        } while (left);
    }
    return all;
}

static Plan plan_of(const Grid *g, int backward) {
    Plan p = {matrix_of(&g->depth, backward), matrix_of(&g->height, backward), matrix_of(&g->width, backward), NULL};
    if (p.depth.starts && p.height.starts && p.width.starts) p.shuffles = shuffles_of(&p.width);
    return p;
}

static Status release(Plan *p, int done) {
    free(p->depth.starts), free(p->height.starts), free(p->width.starts), free(p->shuffles);
    return done ? DONE : OUT_OF_MEMORY;
}

/* It may read past the row, but not past `end`. */
INLINE floats shuffled(const float *from, const float *end, ints lanes) {
    if (__builtin_expect(end - from >= 2 * WIDTH, 1)) return __builtin_shuffle(load(from), load(from + WIDTH), lanes);
    return __builtin_shuffle(load_some(from, end - from, 0), load_some(from + WIDTH, end - from - WIDTH, 0), lanes);
}

/* A thread's rows of results follow each other. So a store may spill into the next row, up to `last`. */
typedef struct { i64 row, last, plane, z, y; } Cursor;

INLINE Cursor first_row(const Plan *p, i64 planes) {
    const i64 height = p->height.results, each = p->depth.results * height, thread = omp_get_thread_num();
    const i64 row = planes * each * thread / omp_get_num_threads(), last = planes * each * (thread + 1) / omp_get_num_threads();
    return (Cursor){row, last, row / each, row % each / height, row % height};
}

INLINE void next_row(const Plan *p, Cursor *c) {
    c->row++;
    if (++c->y < p->height.results) return;
    c->y = 0;
    if (++c->z == p->depth.results) c->z = 0, c->plane++;
}

#define EACH_TAP(tap, m, i) for (const Tap *tap = m.taps + m.starts[i], *tap##_end = m.taps + m.starts[i + 1]; tap < tap##_end; tap++)

/* torch's operators stay on one thread for one plane, and interpolate few outputs on one. */
INLINE int is_parallel(const Grid *g, i64 planes) {
    return planes > 1 && (g->width.kind <= ADAPTIVE || planes * g->depth.outputs * g->height.outputs * g->width.outputs >= PARALLEL_FROM);
}

INLINE int is_unit(const Matrix *m) { return m->sources * m->results == 1 && m->starts[1] == 1 && m->taps->weight == 1; }

Status resample(const float *from, float *to, const Grid *grid, i64 planes, i64 backward) {
    Plan p = plan_of(grid, backward);
    if (!p.shuffles) return release(&p, 0);
    const i64 width = p.width.sources, plane = p.depth.sources * p.height.sources * width;
    const int averages = !backward && grid->width.kind <= ADAPTIVE;
    const int mixes = !is_unit(&p.depth) || !is_unit(&p.height);
    const i64 room = mixes ? round_up(width, 16) + 48 : 0;
    float *buffers = scratch_floats(room * omp_get_max_threads() + 1);
    if (!buffers) return release(&p, 0);
#pragma omp parallel firstprivate(p) if (is_parallel(grid, planes))
    for (Cursor c = first_row(&p, planes); c.row < c.last; next_row(&p, &c)) {
        const float *row = from + c.plane * plane, *end = from + planes * plane;
        if (mixes) { /* 1. the weighted sum of the rows that this one reads */
            float *sum = buffers + room * omp_get_thread_num();
            int begun = 0;
            EACH_TAP(z, p.depth, c.z) EACH_TAP(y, p.height, c.y) {
                const float *source = row + (z->source * p.height.sources + y->source) * width, weight = z->weight * y->weight;
                if (end - source < room)
                    for (i64 i = 0; i < width; i++) sum[i] = source[i] * weight + (begun ? sum[i] : -0.f);
                else if (begun)
                    for (i64 i = 0; i < width; i += WIDTH) store(sum + i, load(source + i) * weight + load(sum + i));
                else
                    for (i64 i = 0; i < width; i += WIDTH) store(sum + i, load(source + i) * weight);
                begun = 1;
            }
            if (!begun) memset(sum, 0, width * sizeof(float));
            row = sum, end = sum + room;
        }
        const Shuffle *s = p.shuffles; /* 2. along the row */
        const float divisor = p.depth.divisors[c.z] * p.height.divisors[c.y];
        for (i64 x = 0; x < p.width.results; x += WIDTH) {
            floats sum = splat(backward ? 0.f : -0.f); /* a copy keeps a zero's sign */
            do sum = choose(s->lanes < 0, sum, shuffled(row + s->base, end, s->lanes) * s->weights + sum);
            while (!s++->is_last);
            if (averages) sum /= load(p.width.divisors + x) * divisor;
            store_some(to + c.row * p.width.results + x, (c.last - c.row) * p.width.results - x, sum);
        }
    }
    return release(&p, 1);
}

INLINE void store_places(i64 *to, i64 count, ints places) {
    if (__builtin_expect(count >= WIDTH, 1)) {
        const ints low = (ints)LANES / 2 + (ints)LANES % 2 * WIDTH, zeros = {0}; /* little-endian */
        *(ints *)to = __builtin_shuffle(places, zeros, low);
        *(ints *)(to + WIDTH / 2) = __builtin_shuffle(places, zeros, low + WIDTH / 2);
    } else
        for (i64 i = 0; i < count; i++) to[i] = places[i];
}

typedef struct { floats value; ints place; } Peak;

INLINE ints beats(floats later, floats earlier) { return (later > earlier) | (later != later); }

INLINE void challenge(Peak *peak, floats value, ints place, ints valid) {
    const ints wins = (beats(value, peak->value) | (peak->place < 0)) & valid;
    *peak = (Peak){choose(wins, value, peak->value), (wins & place) | (~wins & peak->place)};
}

/* A thread's share. `in_pairs` is the usual case, windows of 2 side by side, whose shuffles are constants. */
INLINE void max_rows(const float *in, float *out, i64 *places, Plan p, i64 planes, int in_pairs) {
    const i64 width = p.width.sources, plane = p.depth.sources * p.height.sources * width;
    const ints evens = 2 * (ints)LANES, all = (ints){0} - 1;
    for (Cursor c = first_row(&p, planes); c.row < c.last; next_row(&p, &c)) {
        const Shuffle *first = p.shuffles, *s = first;
        for (i64 x = 0; x < p.width.results; x += WIDTH, first = s) {
            Peak peak = {{0}, all};
            EACH_TAP(z, p.depth, c.z) EACH_TAP(y, p.height, c.y) {
                const int32_t start = (z->source * p.height.sources + y->source) * width + (in_pairs ? 2 * x : 0);
                const float *row = in + c.plane * plane + start, *end = in + planes * plane;
                if (in_pairs) {
                    const floats even = shuffled(row, end, evens), odd = shuffled(row, end, evens + 1);
                    challenge(&peak, choose(beats(odd, even), odd, even), evens + start - beats(odd, even), all);
                    continue;
                }
                s = first;
                do challenge(&peak, shuffled(row + s->base, end, s->lanes), s->lanes + (start + s->base), s->lanes >= 0);
                while (!s++->is_last);
            }
            const i64 at = c.row * p.width.results + x, count = c.last * p.width.results - at;
            store_some(out + at, count, peak.value);
            store_places(places + at, count, peak.place);
        }
    }
}

Status max_pool(const float *in, float *out, i64 *places, const Grid *grid, i64 planes) {
    const Axis *a = &grid->width;
    Plan p = plan_of(grid, 0);
    if (!p.shuffles) return release(&p, 0);
#pragma omp parallel if (is_parallel(grid, planes))
    if (a->kind == WINDOW && a->size == 2 && a->stride == 2 && a->dilation == 1 && !a->padding && 2 * a->outputs <= a->inputs)
        max_rows(in, out, places, p, planes, 1);
    else max_rows(in, out, places, p, planes, 0);
    return release(&p, 1);
}

void max_pool_backward(const float *gradient, const i64 *places, float *in_gradient, i64 planes, i64 inputs, i64 outputs) {
#pragma omp parallel for if (planes > 1)
    for (i64 plane = 0; plane < planes; plane++) {
        float *to = memset(in_gradient + plane * inputs, 0, inputs * sizeof(float));
        for (i64 i = plane * outputs; i < (plane + 1) * outputs; i++)
            if ((uint64_t)places[i] < (uint64_t)inputs) to[places[i]] += gradient[i];
    }
}
