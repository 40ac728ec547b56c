/* fp32 products from 16-bit integers. Channels are cut into blocks, in which each line has a scale of its own. Sums
   are exact within a block, and fp32 between blocks. The scales depend on the data alone, not on the threads. */
#include "int16.h"

#include "matrices.h"
#include "scratch.h"

#define BLOCK 256          /* channels, at most */
#define GROUP 16           /* channels of one unrolled round of the inner loop */
#define LINES (2 * WIDTH)  /* of a panel: [pair of channels][line] integers, and then each line's step */
#define ROWS (LINES / 4)   /* of a tile, whose sums stay in registers */
#define TALL (128 / LINES) /* by WIDE panels, with their part of the result, stay in a core's cache */
#define WIDE (256 / LINES)
#define CHUNK 2048 /* lines of each operand that are packed at a time */
#define SLICE 32   /* lines that a thread measures, at least */
#define STREAMS 8  /* rows that are measured together, so that their loads overlap */
/* A line's 2-norm, before rounding adds up to 8. By Cauchy-Schwarz no sum reaches 46341^2 > 2^31. */
#define NORM 46300.f
#define MOST_GAIN 32.f /* by which balancing scales a channel up or down */
#define MOST_LOSS 16.  /* of accuracy, to channels that need more than that */

typedef struct {
    const float *data;
    i64 line, channel, lines, slices, panels;
    float *sizes;   /* [slice][channel] */
    float *factors; /* [channel] */
    float *packed;  /* [block][panel] */
} Side;

/* A part of the product whose operands stay in the shared cache. */
typedef struct {
    Side a, b;
    i64 channels, block, blocks, panel_floats, out_row, addend_row;
    const float *addend;
    float *out;
} Chunk;

INLINE floats magnitude(floats x) { return (floats)((words)x & 0x7fffffffu); }

#if defined(__AVX512BW__) || (defined(__AVX2__) && WIDTH == 8)
/* Adds the products of a row. Without VNNI they wait in `late`, and are added with the next row's, which Zen prefers. */
INLINE void add_products(int vnni, words sums[ROWS][2], int row, words late[2], words left, const words right[2]) {
    words spare, *before = sums[(row + ROWS - 1) % ROWS];
    if (!vnni) {
        __asm__ volatile("vpmaddwd %4, %2, %3; vpmaddwd %5, %2, %2; vpaddd %6, %0, %0; vpaddd %7, %1, %1"
                         : "+&v"(before[0]), "+&v"(before[1]), "+&v"(left), "=&v"(spare)
                         : "v"(right[0]), "v"(right[1]), "v"(late[0]), "v"(late[1]));
        late[0] = spare, late[1] = left;
        return;
    }
    UNROLLED for (int j = 0; j < 2; j++) {
#if WIDTH == 16
        __asm__("vpdpwssd %2, %1, %0" : "+v"(sums[row][j]) : "v"(left), "v"(right[j]));
#else /* older assemblers do not know AVX-VNNI */
        __asm__(".if .gasversion. >= 23600; %{vex%} vpdpwssd %3, %2, %0;"
                ".else; vpmaddwd %3, %2, %1; vpaddd %1, %0, %0; .endif"
                : "+v"(sums[row][j]), "=&v"(spare) : "v"(left), "v"(right[j]));
#endif
    }
}

INLINE floats as_floats(words x) {
    floats converted;
    __asm__("vcvtdq2ps %1, %0" : "=v"(converted) : "v"(x));
    return converted;
}
#else
INLINE void add_products(int vnni, words sums[ROWS][2], int row, words late[2], words left, const words right[2]) {
    for (int j = 0; j < 2; j++)
        sums[row][j] += (words)(((ints)(left << 16) >> 16) * ((ints)(right[j] << 16) >> 16)) +
                        (words)(((ints)left >> 16) * ((ints)right[j] >> 16));
}

INLINE floats as_floats(words x) {
    floats converted = {0};
    for (int i = 0; i < WIDTH; i++) converted[i] = (int32_t)x[i];
    return converted;
}
#endif

#if defined(__AVX512BW__)
#define HAS_VNNI __builtin_cpu_supports("avx512vnni")
#elif defined(__AVX2__) && __GNUC__ >= 11
#define HAS_VNNI __builtin_cpu_supports("avxvnni")
#else
#define HAS_VNNI 0
#endif

/* Pass 1: each channel's largest magnitude. */
static void measure(const Side *x, i64 channels) {
    if (x->channel == 1) {
#pragma omp for nowait
        for (i64 slice = 0; slice < x->slices; slice++) {
            float *sizes = x->sizes + slice * round_up(channels, GROUP);
            const i64 first = x->lines * slice / x->slices, end = x->lines * (slice + 1) / x->slices;
            for (i64 line = first; line < end; line += STREAMS) {
                const float *rows[STREAMS];
                UNROLLED for (int i = 0; i < STREAMS; i++) rows[i] = x->data + MIN(line + i, end - 1) * x->line;
                for (i64 k = 0; k < channels; k += WIDTH) {
                    floats peaks = line > first ? load(sizes + k) : splat(0);
                    UNROLLED for (int i = 0; i < STREAMS; i++)
                        peaks = larger(peaks, magnitude(load_some(rows[i] + k, channels - k, 0)));
                    store(sizes + k, peaks);
                }
            }
        }
    } else {
#pragma omp for nowait
        for (i64 k = 0; k < channels; k += STREAMS) {
            const float *rows[STREAMS];
            floats peaks[STREAMS] = {{0}};
            UNROLLED for (int i = 0; i < STREAMS; i++) rows[i] = x->data + MIN(k + i, channels - 1) * x->channel;
            for (i64 line = 0; line < x->lines; line += WIDTH) UNROLLED for (int i = 0; i < STREAMS; i++)
                peaks[i] = larger(peaks[i], magnitude(load_some(rows[i] + line, x->lines - line, 0)));
            UNROLLED for (int i = 0; i < STREAMS; i++) x->sizes[k + i] = max_of(peaks[i]);
        }
    }
}

/* The sizes of a block's channels, as shares of the largest. */
static void relative_sizes(const Side *x, i64 channels, i64 first, i64 count, float *sizes) {
    floats peaks = {0};
    for (i64 k = 0; k < count; k += WIDTH) {
        floats size = {0};
        for (i64 slice = 0; slice < x->slices; slice++)
            size = larger(size, load_some(x->sizes + slice * round_up(channels, GROUP) + first + k, count - k, 0));
        store(sizes + k, size);
        peaks = larger(peaks, size);
    }
    const float peak = max_of(peaks);
    for (i64 k = 0; k < count && peak; k += WIDTH) store(sizes + k, load(sizes + k) / peak);
}

/* Pass 2: an outlier channel would leave few bits for the others. So it is scaled down in one operand and up in the
   other, to the same size in both, which makes the error least. No factor is below 1, so that nothing underflows. */
static int balance(const Chunk *c, i64 first) {
    const i64 count = MIN(c->channels - first, c->block);
    const float least = 1 / (MOST_GAIN * MOST_GAIN);
    float a[BLOCK], b[BLOCK];
    double a_squares = 0, b_squares = 0, products = 0;
    relative_sizes(&c->a, c->channels, first, count, a);
    relative_sizes(&c->b, c->channels, first, count, b);
    for (i64 k = 0; k < count; k++) {
        const float gain = sqrtf((b[k] > least ? b[k] : least) / (a[k] > least ? a[k] : least));
        const double left = a[k] * gain, right = b[k] / gain;
        c->a.factors[first + k] = MOST_GAIN * gain;
        c->b.factors[first + k] = MOST_GAIN / gain;
        a_squares += left * left, b_squares += right * right, products += left * right;
    }
    return a_squares * b_squares <= MOST_LOSS * MOST_LOSS * products * products;
}

/* Pass 3: rounds one panel. Fails on NaN and infinity, and near the ends of fp32's range. */
static int pack(const Chunk *c, const Side *x, i64 block, i64 panel) {
    const i64 first = block * c->block, count = MIN(c->channels - first, c->block), padded = round_up(count, GROUP);
    const i64 lines = MIN(x->lines - panel * LINES, LINES);
    const float *from = x->data + panel * LINES * x->line + first * x->channel, *factors = x->factors + first;
    float *to = x->packed + (block * x->panels + panel) * c->panel_floats;
    floats values[BLOCK][2], squares[2] = {{0}}, peaks[2] = {{0}}, scales[2];
    if (x->channel == 1) transpose(lines, count, from, x->line, (float *)values, LINES, LINES, 1);
    for (i64 k = 0; k < count; k++) UNROLLED for (int j = 0; j < 2; j++) {
        const float *row = from + k * x->channel + j * WIDTH;
        floats value = x->channel == 1 ? values[k][j] : load_some(row, lines - j * WIDTH, 0);
        values[k][j] = value *= factors[k];
        squares[j] += value * value;
        peaks[j] = larger(peaks[j], magnitude(value));
    }
    memset(values + count, 0, (padded - count) * sizeof(*values));
    for (int j = 0; j < 2; j++) {
        floats norm = squares[j];
        const ints fits = (norm < 0x1p100f) & ((peaks[j] > 0x1p-100f) | (peaks[j] == 0));
        if (sum_of(choose(fits, splat(0), splat(1)))) return 0;
        for (int i = 0; i < WIDTH; i++) norm[i] = sqrtf(norm[i]);
        norm = choose(peaks[j] > 0x1p-50f, norm, peaks[j] * sqrtf(BLOCK)); /* smaller squares may have underflowed */
        const floats step = larger(norm * (1 / NORM), peaks[j] * (1.f / INT16_MAX));
        scales[j] = choose(step == 0, splat(0), 1 / step);
        store(to + padded / 2 * LINES + j * WIDTH, step * (1 / MOST_GAIN));
    }
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    for (i64 k = 0; k < padded; k += 2) UNROLLED for (int j = 0; j < 2; j++) {
        const words low = (words)(values[k][j] * scales[j] + rounder);
        const words high = (words)(values[k + 1][j] * scales[j] + rounder);
        store(to + k / 2 * LINES + j * WIDTH, (floats)((low & 0xffff) | high << 16));
    }
    return 1;
}

/* Pass 4: out[rows, columns] = addend + the product of two panels. */
INLINE void multiply_panels(int vnni, i64 pairs, const float *a, const float *b, i64 rows, i64 columns,
                            const float *addend, i64 addend_row, float *out, i64 out_row) {
    for (i64 row = 0; row < rows; row += ROWS) {
        words sums[ROWS][2], late[2] = {{0}};
        UNROLLED for (int i = 0; i < ROWS; i++) {
            sums[i][0] = sums[i][1] = (words){0};
            __builtin_prefetch(out + (row + i) * out_row + LINES, 1);
        }
        const float *left = a + row, *right = b;
        for (; right < b + pairs * LINES; left += GROUP / 2 * LINES, right += GROUP / 2 * LINES)
            UNROLLED for (int pair = 0; pair < GROUP / 2; pair++) {
                const words both[2] = {(words)load(right + pair * LINES), (words)load(right + pair * LINES + WIDTH)};
                UNROLLED for (int i = 0; i < ROWS; i++)
                    add_products(vnni, sums, i, late, ((const uint32_t *)left)[pair * LINES + i] + (words){0}, both);
            }
        UNROLLED for (int j = 0; j < 2; j++) sums[ROWS - 1][j] += late[j];
        UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int j = 0; j < 2; j++) {
            const i64 count = row + i < rows ? columns - j * WIDTH : 0;
            const floats before = addend ? load_some(addend + (row + i) * addend_row + j * WIDTH, count, 0) : splat(0);
            const floats sum = as_floats(sums[i][j]) * left[i] * load(right + j * WIDTH) + before;
            store_some(out + (row + i) * out_row + j * WIDTH, count, sum);
        }
    }
}

/* The `y`th panel of a by the `x`th of b. */
static void multiply_block(const Chunk *c, i64 block, i64 y, i64 x) {
    const i64 pairs = round_up(MIN(c->channels - block * c->block, c->block), GROUP) / 2;
    const float *a = c->a.packed + (block * c->a.panels + y) * c->panel_floats;
    const float *b = c->b.packed + (block * c->b.panels + x) * c->panel_floats;
    const i64 rows = MIN(c->a.lines - y * LINES, LINES), columns = MIN(c->b.lines - x * LINES, LINES);
    const i64 addend_row = block ? c->out_row : c->addend_row;
    float *out = c->out + (y * c->out_row + x) * LINES;
    const float *addend = block ? out : c->addend ? c->addend + (y * addend_row + x) * LINES : NULL;
#define MULTIPLY(vnni, rows, columns) \
    multiply_panels(vnni, pairs, a, b, rows, columns, addend, addend_row, out, c->out_row)
    if (rows < LINES || columns < LINES) HAS_VNNI ? MULTIPLY(1, rows, columns) : MULTIPLY(0, rows, columns);
    else HAS_VNNI ? MULTIPLY(1, LINES, LINES) : MULTIPLY(0, LINES, LINES);
}

/* The result is cut into stripes of columns, read row by row, and each thread takes an equal run of that. A run is
   about square, and the same at each call: tasks that were dealt as they came lost 20% between two L3 caches. */
static void multiply_share(const Chunk *c) {
    const i64 threads = omp_get_num_threads(), down = c->a.panels, across = c->b.panels;
    const i64 thread = omp_get_thread_num();
    const i64 begin = down * across * thread / threads, end = down * across * (thread + 1) / threads;
    const i64 wanted = sqrtf(threads * across / (2 * down)), stripes = wanted ? MIN(wanted, across) : 1;
    for (i64 stripe = 0; stripe < stripes; stripe++) {
        const i64 left = across * stripe / stripes, width = across * (stripe + 1) / stripes - left;
        const i64 from = begin - left * down, to = end - left * down, bottom = MIN(ceil_div(to, width), down);
        for (i64 i = from > 0 ? from / width : 0; i < bottom; i += TALL)
            for (i64 j = 0; j < width; j += WIDE)
                for (i64 block = 0; block < c->blocks; block++)
                    for (i64 y = i; y < MIN(i + TALL, bottom); y++)
                        for (i64 x = j; x < MIN(j + WIDE, width); x++)
                            if (from <= y * width + x && y * width + x < to) multiply_block(c, block, y, left + x);
    }
}

#define FAILED __atomic_load_n(failed, __ATOMIC_RELAXED)
#define FAIL __atomic_store_n(failed, 1, __ATOMIC_RELAXED)

/* Each thread of a team calls it. */
static void multiply_chunk(const Chunk *c, int *failed) {
    if (FAILED) return; /* the same for all, since none can fail before the first barrier */
    measure(&c->a, c->channels);
    measure(&c->b, c->channels);
#pragma omp barrier
#pragma omp for
    for (i64 block = 0; block < c->blocks; block++)
        if (!balance(c, block * c->block)) FAIL;
    for (const Side *x = &c->a; x <= &c->b; x++) {
#pragma omp for nowait
        for (i64 task = 0; task < c->blocks * x->panels; task++)
            if (!FAILED && !pack(c, x, task % c->blocks, task / c->blocks)) FAIL;
    }
#pragma omp barrier
    if (!FAILED) multiply_share(c);
#pragma omp barrier
}

typedef struct {
    const Int16Shape *shape;
    const float *a, *b, *bias;
    float *out;
    i64 chunk_m, chunk_n, chunk_k, block;
} Product;

/* Equal parts of at most `most`, in whole units. */
INLINE i64 part_of(i64 size, i64 most, i64 unit) { return round_up(ceil_div(size, ceil_div(size, most)), unit); }
INLINE i64 panel_floats(const Product *p) { return (p->block / 2 + 1) * LINES; }

INLINE i64 side_floats(const Product *p, i64 lines) {
    return (ceil_div(lines, SLICE) + 1) * p->chunk_k + p->chunk_k / p->block * (lines / LINES) * panel_floats(p);
}

static Side side_of(const Product *p, const float *data, Int16Strides x, i64 lines, float *room) {
    const i64 slices = x.channel == 1 ? MIN(ceil_div(lines, SLICE), omp_get_num_threads()) : 1;
    float *factors = room + slices * p->chunk_k, *packed = factors + p->chunk_k;
    return (Side){data, x.line, x.channel, lines, slices, ceil_div(lines, LINES), room, factors, packed};
}

INLINE const float *place_of(const float *data, Int16Strides x, i64 batch, i64 line, i64 channel) {
    return data ? data + batch * x.batch + line * x.line + channel * x.channel : NULL;
}

static int multiply_matrices(const Product *p, i64 batch, float *room, int shared) {
    const Int16Shape s = *p->shape;
    float *more_room = room + side_floats(p, p->chunk_m);
    int failed = 0;
#pragma omp parallel if (shared)
    for (i64 i = 0; i < s.m; i += p->chunk_m)
        for (i64 j = 0; j < s.n; j += p->chunk_n)
            for (i64 k = 0; k < s.k; k += p->chunk_k) {
                const i64 channels = MIN(s.k - k, p->chunk_k);
                float *out = p->out + (batch * s.m + i) * s.n + j;
                const Chunk chunk = {
                    .a = side_of(p, place_of(p->a, s.a, batch, i, k), s.a, MIN(s.m - i, p->chunk_m), room),
                    .b = side_of(p, place_of(p->b, s.b, batch, j, k), s.b, MIN(s.n - j, p->chunk_n), more_room),
                    .channels = channels, .block = p->block, .blocks = ceil_div(channels, p->block),
                    .panel_floats = panel_floats(p), .out = out, .out_row = s.n,
                    .addend = k ? out : place_of(p->bias, s.bias, batch, i, j), .addend_row = k ? s.n : s.bias.line};
                multiply_chunk(&chunk, &failed);
            }
    return !failed;
}

i64 int16_product(const Int16Shape *shape, const float *a, const float *b, const float *bias, float *out) {
    const i64 batches = shape->batches, block = part_of(shape->k, BLOCK, GROUP);
    Product p = {shape, a, b, bias, out, part_of(shape->m, CHUNK, LINES), part_of(shape->n, CHUNK, LINES), 0, block};
    /* Threads take whole matrices where that leaves few of them idle. */
    const i64 threads = omp_get_max_threads(), apart = batches > 1 && 3 * round_up(batches, threads) <= 4 * batches;
    const i64 elements = (apart ? 1 : MIN(threads, 32)) << 19; /* of a chunk: 1 MB packed, for each thread */
    p.chunk_k = part_of(shape->k, round_up(ceil_div(elements, p.chunk_m + p.chunk_n), block), block);
    const i64 floats_each = side_floats(&p, p.chunk_m) + side_floats(&p, p.chunk_n);
    float *room = scratch_floats(floats_each * (apart ? threads : 1));
    int done = room != NULL;
    if (done && apart) {
#pragma omp parallel for reduction(&& : done)
        for (i64 batch = 0; batch < batches; batch++)
            done = done && multiply_matrices(&p, batch, room + omp_get_thread_num() * floats_each, 0);
    } else {
        for (i64 batch = 0; batch < batches; batch++) done = done && multiply_matrices(&p, batch, room, 1);
    }
    return done;
}
