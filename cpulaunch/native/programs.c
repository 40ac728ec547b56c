#include "programs.h"

#include <float.h>

#include "logarithms.h"
#include "matrices.h"
#include "normal.h"
#include "scratch.h"

#define BLOCK 96          /* rows that one thread takes through the program at a time */
#define SHARED_BLOCK 384  /* and a crew */
#define THREADS_WORK (1 << 19) /* multiplications that pay for one more thread */
#define TEAMS_PRODUCT (1 << 20) /* MKL starts a team for one so large too, unless it is of a vector: a later fork fares alike */

/* Where a slot's elements are. One that is `direct` is computed in its tensor, and others in a crew's scratch. */
struct place {
    float *data;
    i64 row_stride, column_stride, offset;
    int direct;
};

/* A crew is the threads that take the same rows. With small weights each thread is its own. With large ones all form
   one, in which each reads only its part of the weights. */
struct crew {
    const Slot *slots;
    const struct place *places;
    float *scratch;
    i64 index, member, size, first_row, rows;
    int has_sums; /* from an earlier block */
};

i64 vector_width(void) { return WIDTH; }

INLINE i64 padded(const Slot *slot) { return round_up(slot->width, WIDTH); }
INLINE i64 stored_width(const Slot *slot) { return slot->padded ? padded(slot) : slot->width; }
INLINE i64 height_of(const Slot *slot) { return slot->height < 0 ? 1 : slot->height; }

/* Rows lie `padded` apart, but for those of weights that are inputs. */
INLINE float *address(const struct crew *crew, i64 slot) {
    if (slot < 0) return NULL;
    const struct place *place = crew->places + slot;
    if (crew->slots[slot].height) return place->offset < 0 || (place->direct && !crew->index) ? place->data : crew->scratch + place->offset;
    return place->direct ? place->data + crew->first_row * place->row_stride : crew->scratch + place->offset;
}

/* c[m, n] += a[m, k] b[n, k]^T, for too few rows to pay for transposing b. */
static void add_dots(i64 m, i64 n, i64 k, const float *a, i64 a_row, const float *b, float *c, i64 c_row) {
    for (i64 j = 0; j < n; j += 4)
        for (i64 i = 0; i < m; i++) {
            floats sums[4] = {{0}};
            const float *rows[4];
            UNROLLED for (int r = 0; r < 4; r++) rows[r] = b + MIN(j + r, n - 1) * k;
            for (i64 at = 0; at < k; at += WIDTH) {
                const floats x = load_some(a + i * a_row + at, k - at, 0);
                UNROLLED for (int r = 0; r < 4; r++) sums[r] += x * load_some(rows[r] + at, k - at, 0);
            }
            UNROLLED for (int r = 0; r < 4; r++) if (j + r < n) c[i * c_row + j + r] += sum_of(sums[r]);
        }
}

/* This member's tile of LINEAR, LINEAR_BACK or OUTER. */
static void run_product(const struct crew *crew, const Instruction *in) {
    const Slot *out = crew->slots + in->out, *left = crew->slots + in->a, *right = crew->slots + in->b;
    const int outer = in->operation == OUTER, transposed = in->operation == LINEAR;
    const i64 height = outer ? out->height : crew->rows, k = outer ? crew->rows : left->width, c_row = padded(out);
    const i64 a_row = outer ? 1 : padded(left), a_column = outer ? padded(left) : 1, b_row = outer ? padded(right) : right->width;
    /* Weights are divided by their rows wherever that is possible, as the optimizer divides them. */
    const i64 panels = ceil_div(out->width, PANEL);
    const i64 across = MIN(panels, outer ? crew->size / MIN(crew->size, ceil_div(height, 12)) : crew->size), down = crew->size / across;
    const i64 column = crew->member % across, row = crew->member / across;
    if (row >= down) return;
    const i64 top = height * row / down, m = height * (row + 1) / down - top;
    const i64 start = panels * column / across * PANEL, n = MIN(panels * (column + 1) / across * PANEL, out->width) - start;
    const float *a = address(crew, in->a) + top * a_row, *b = address(crew, in->b) + start * (transposed ? b_row : 1);
    float *c = address(crew, in->out) + top * c_row + start;
    const int by_dots = transposed && m < 8, add = in->addend >= 0 || (outer && crew->has_sums);
    if (in->addend >= 0 && in->addend != in->out)
        copy_rows(m, n, address(crew, in->addend) + top * c_row + start, c_row, c, c_row, round_up(n, WIDTH), 1);
    if (by_dots && !add) copy_rows(m, 0, c, c_row, c, c_row, round_up(n, WIDTH), 1);
    if (by_dots) return add_dots(m, n, k, a, a_row, b, c, c_row);
    if (!transposed && b_row % WIDTH == 0 && (b_row <= 128 || m <= 12))
        return multiply(m, round_up(n, WIDTH), k, a, a_row, a_column, b, b_row, c, c_row, add);
    float panel[DEPTH * PANEL] __attribute__((aligned(64)));
    for (i64 from = 0; from < k; from += DEPTH)
        for (i64 j = 0; j < n; j += PANEL) {
            const i64 depth = MIN(k - from, DEPTH), columns = MIN(n - j, PANEL), length = round_up(columns, WIDTH);
            if (transposed)
                transpose(columns, depth, b + j * b_row + from, b_row, panel, PANEL, length, 1);
            else
                copy_rows(depth, columns, b + from * b_row + j, b_row, panel, PANEL, length, 1);
            multiply(m, length, depth, a + from * a_column, a_row, a_column, panel, PANEL, c + j, c_row, add || from);
        }
}

static void run_column_sums(const struct crew *crew, const Instruction *in) {
    const i64 width = padded(crew->slots + in->out), vectors = width / WIDTH;
    const float *a = address(crew, in->a);
    float *out = address(crew, in->out);
    for (i64 v = vectors * crew->member / crew->size; v < vectors * (crew->member + 1) / crew->size; v++) {
        floats sums[4] = {{0}};
        for (i64 i = 0; i < crew->rows; i += 4)
            UNROLLED for (int r = 0; r < 4; r++) if (i + r < crew->rows) sums[r] += load(a + (i + r) * width + v * WIDTH);
        const floats sum = sums[0] + sums[1] + (sums[2] + sums[3]);
        store(out + v * WIDTH, in->addend >= 0 || crew->has_sums ? sum + load(out + v * WIDTH) : sum);
    }
}

INLINE floats elu_of(floats x, float alpha) {
    floats power, rest = exp_parts(minus_abs(x), &power);
    return choose(x <= 0, alpha * (rest * power + (power - 1)), x);
}

static float logsumexp_of(const float *x, i64 count) {
    floats largest = splat(-INFINITY), sums = {0};
    for (i64 j = 0; j < count; j += WIDTH) largest = larger(largest, load_some(x + j, count - j, -INFINITY));
    const float shift = max_of(largest);
    for (i64 j = 0; j < count; j += WIDTH) sums += exp_of(load_some(x + j, count - j, -INFINITY) - shift);
    return isinf(shift) ? shift : shift + logf(sum_of(sums));
}

static float sum_of_row(const float *x, i64 count) {
    floats sums = {0};
    for (i64 j = 0; j < count; j += WIDTH) sums += load_some(x + j, count - j, 0);
    return sum_of(sums);
}

INLINE floats normal_cdf_of(floats x) {
    floats density;
    return gelu_distribution(0, x, &density);
}

/* This member's rows of any other operation. */
static void run_on_rows(const struct crew *crew, const Instruction *in) {
    const Slot *slot = crew->slots + in->out;
    const i64 top = crew->rows * crew->member / crew->size, rows = crew->rows * (crew->member + 1) / crew->size - top;
    const i64 width = slot->width, row = padded(slot), from = in->alpha;
    const i64 a_row = in->a < 0 || in->operation == SPREAD ? 0 : padded(crew->slots + in->a);
    float *const out = address(crew, in->out) + top * row;
    const float *const a = in->a < 0 ? out : address(crew, in->a) + top * a_row, *const b = in->b < 0 ? a : address(crew, in->b) + top * row;
    const float *const addend = in->addend < 0 ? NULL : address(crew, in->addend) + top * row;
    const float alpha = in->alpha, beta = in->beta;
    const struct place *place = crew->places + in->out;
#define PUT(at, value) store(out + (at), addend ? (value) + load(addend + (at)) : (value))
#define EACH(NAME, value)                                   \
    case NAME:                                              \
        for (i64 i = 0; i < rows * row; i += WIDTH) {       \
            const floats x = load(a + i), y = load(b + i);  \
            (void)x, (void)y, PUT(i, value);                \
        }                                                   \
        break
    switch (in->operation) {
        EACH(ZERO, splat(0));
        EACH(AFFINE, alpha * x + beta);
        EACH(MUL, alpha * x * y);
        EACH(TANH, tanh_of(x));
        EACH(TANH_BACK, x * (1 - y * y));
        EACH(SIGMOID, sigmoid_of(x));
        EACH(SIGMOID_BACK, x * (1 - y) * y);
        EACH(RELU, larger(splat(0), x));
        EACH(RELU_BACK, choose(y <= 0, splat(0), x));
        EACH(LEAKY, choose(x > 0, x, alpha * x));
        EACH(LEAKY_BACK, choose(y > 0, x, alpha * x));
        EACH(ELU, elu_of(x, alpha));
        EACH(ELU_BACK, choose(y <= 0, x * (y + alpha), x));
        EACH(SOFTPLUS, larger(splat(0), x) + log1p_of(exp_of(minus_abs(x))));
        EACH(NORMAL_CDF, normal_cdf_of(x));
        EACH(EXP, exp_of(x));
        EACH(LOG, log_of(x));
        EACH(DIV, x / y);
        EACH(FLOOR, larger(splat(-FLT_MAX), x));
    case ROW_SUMS:
    case LOGSUMEXP:
        for (i64 i = 0; i < rows; i++) {
            const floats value = splat((in->operation == ROW_SUMS ? sum_of_row : logsumexp_of)(a + i * a_row, crew->slots[in->a].width));
            PUT(i * row, value);
        }
        break;
    case WIDEN:
        for (i64 i = 0; i < rows; i++)
            for (i64 j = 0; j < row; j += WIDTH) PUT(i * row + j, splat(a[i * a_row]));
        break;
    case SPREAD:
    case SLICE:
        for (i64 i = 0; i < rows; i++)
            for (i64 j = 0; j < row; j += WIDTH) PUT(i * row + j, load_some(a + i * a_row + from + j, width - j, 0));
        break;
    case PLACE:
        if (addend != out) copy_rows(rows, addend ? row : 0, addend ? addend : out, row, out, row, row, 1);
        for (i64 i = 0, count = crew->slots[in->a].width; i < rows; i++)
            for (i64 j = 0; j < count; j += WIDTH) {
                float *to = out + i * row + from + j;
                store_some(to, count - j, load_some(to, count - j, 0) + load(a + i * a_row + j));
            }
        break;
    case LOAD:
    case STORE:
        if (place->direct) break;
        float *const tensor = place->data + (crew->first_row + top) * place->row_stride;
        if (in->operation == STORE)
            for (i64 i = 0; i < rows; i++) memcpy(tensor + i * width, out + i * row, width * sizeof(float));
        else if (place->column_stride == 1)
            copy_rows(rows, width, tensor, place->row_stride, out, row, row, 1);
        else
            for (i64 i = 0; i < rows; i++)
                for (i64 j = 0; j < row; j++) out[i * row + j] = j < width ? tensor[i * place->row_stride + j * place->column_stride] : 0;
    }
}

/* Threads outside a shared crew only keep its barriers. */
static void run_rows(const Program *program, struct crew *crew, i64 first, i64 end, i64 block) {
    const i64 blocks = ceil_div(end - first, block), rows = MIN(block, round_up(ceil_div(end - first, blocks), TILE_ROWS));
    for (crew->first_row = first; crew->first_row < end; crew->first_row += rows, crew->has_sums = 1) {
        crew->rows = MIN(rows, end - crew->first_row);
        int crossed = crew->has_sums; /* whether the last instruction went beyond a member's own rows */
        for (const Instruction *in = program->instructions; in < program->instructions + program->instruction_count; in++) {
            const int crosses = in->operation <= COLUMN_SUMS;
            if (crew->size > 1 && (crosses || crossed)) {
#pragma omp barrier
            }
            crossed = crosses;
            if (crew->member < crew->size) (in->operation == COLUMN_SUMS ? run_column_sums : crosses ? run_product : run_on_rows)(crew, in);
        }
    }
}

/* The gradients of weights: adds up what each crew has summed over its rows. */
static void add_up(const Program *program, const struct place *places, const float *scratch, i64 crews, i64 crew_floats) {
    const i64 thread = omp_get_thread_num(), threads = omp_get_num_threads();
    for (i64 s = 0, has_waited = threads == 1; s < program->slot_count; s++) {
        const Slot *slot = program->slots + s;
        const struct place *place = places + s;
        if (!slot->height || place->offset < 0 || (place->direct && crews == 1)) continue;
        if (!has_waited++) {
#pragma omp barrier
        }
        for (i64 i = height_of(slot) * thread / threads; i < height_of(slot) * (thread + 1) / threads; i++)
            for (i64 j = 0; j < slot->width; j += WIDTH) {
                float *to = place->data + i * slot->width + j;
                const float *from = scratch + place->offset + i * padded(slot) + j;
                floats sum = load(place->direct ? to : from);
                for (i64 crew = 1; crew < crews; crew++) sum += load(from + crew * crew_floats);
                store_some(to, slot->width - j, sum);
            }
    }
}

/* Returns the number of dimensions. */
static i64 shape_of(const Slot *slot, const struct batch *batch, i64 *sizes) {
    i64 dim = slot->height ? 0 : batch->dim;
    memcpy(sizes, batch->sizes, dim * sizeof *sizes);
    if (slot->height > 0) sizes[dim++] = slot->height;
    if (!slot->squeezed) sizes[dim++] = stored_width(slot);
    return dim;
}

static int find_place(const Slot *slot, PyObject *object, const struct batch *batch, struct place *place) {
    struct tensor x;
    i64 sizes[MOST_DIMENSIONS];
    if (!read_tensor(object, &x) || x.item_size != 4) return 0;
    if (x.dim != shape_of(slot, batch, sizes) || memcmp(x.sizes, sizes, x.dim * sizeof *sizes)) return 0;
    *place = (struct place){x.data, stored_width(slot), stored_width(slot) == 1 ? 1 : x.strides[x.dim - 1]};
    for (i64 d = x.dim - 2 + slot->squeezed, covered = 1; d >= 0; covered *= x.sizes[d--])
        if (x.sizes[d] > 1 && covered == 1)
            place->row_stride = x.strides[d];
        else if (x.sizes[d] > 1 && x.strides[d] != covered * place->row_stride)
            return 0;
    const int contiguous = place->row_stride == stored_width(slot) && place->column_stride == 1;
    place->direct = contiguous && stored_width(slot) % WIDTH == 0;
    return contiguous || !slot->height;
}

/* Gives each value its offset in a crew's scratch, and returns the size of that. */
static i64 lay_out(const Program *program, struct place *places, i64 block, int sums_are_direct) {
    i64 buffers[program->slot_count], size = 0;
    memset(buffers, -1, sizeof buffers);
    for (i64 s = 0; s < program->slot_count; s++) {
        const Slot *slot = program->slots + s;
        if (slot->height) {
            places[s].offset = slot->tensor < program->input_count ? -1 : size;
            if (places[s].offset >= 0 && !(places[s].direct && sums_are_direct)) size += round_up(height_of(slot) * padded(slot), 16);
        } else if (!places[s].direct) {
            if (buffers[slot->buffer] < 0) buffers[slot->buffer] = size, size += round_up(block * padded(slot), 16) + 16;
            places[s].offset = buffers[slot->buffer];
        }
    }
    return size;
}

static void work(const Program *program, const struct place *places, float *scratch, i64 crew_floats, i64 rows, i64 block,
                 i64 workers, int shared) {
    const i64 thread = omp_get_thread_num(), active = MIN(workers, omp_get_num_threads()), crews = shared ? 1 : active;
    const i64 index = shared ? 0 : thread;
    struct crew crew = {program->slots, places, scratch + index * crew_floats, index, shared ? thread : 0, shared ? active : 1};
    if (index < crews) run_rows(program, &crew, rows * index / crews, rows * (index + 1) / crews, block);
    add_up(program, places, scratch, crews, crew_floats);
}

static int compute(const Program *program, struct place *places, i64 rows) {
    i64 weights = 0, largest = 0, products = 0;
    for (const Instruction *in = program->instructions; in < program->instructions + program->instruction_count; in++)
        if (in->operation <= OUTER) {
            const i64 size = program->slots[in->a].width * program->slots[in->out].width;
            products++, weights += size;
            if (MIN(program->slots[in->a].width, program->slots[in->out].width) >= 4 && size > largest) largest = size;
        }
    const i64 paid = rows * weights / THREADS_WORK, most = omp_get_max_threads();
    const int has_few_rows = rows < MIN(paid, most) * (largest <= 1 << 14 ? 12 : 96);
    /* All threads wake, and in one crew meet twice for each product. With 32 of them, each time costs a thread's work. */
    const i64 meetings = 4 + (has_few_rows ? 2 * products : 0);
    const int team = most > 1 && rows > 1 && rows * largest >= TEAMS_PRODUCT && paid >= 4 + meetings * most / 32;
    const i64 workers = team ? MIN(paid, most) : 1;
    const int shared = team && has_few_rows;
    const i64 block = MIN(rows, shared ? SHARED_BLOCK : BLOCK), crew_floats = lay_out(program, places, block, shared || !team);
    float *scratch = scratch_floats((shared ? 1 : workers) * crew_floats);
    if (!scratch) return 0;
    void *python = paid ? PyEval_SaveThread() : NULL;
    ON_TEAM_IF(team, work(program, places, scratch, crew_floats, rows, block, workers, shared));
    if (python) PyEval_RestoreThread(python);
    return 1;
}

/* The results' strides would follow those of a first input whose rows are not its last dimension. */
static int find_batch(const Program *program, PyObject *first, struct batch *batch) {
    const Slot *slot = program->slots;
    while (slot->tensor) slot++;
    struct tensor x;
    if (!read_tensor(first, &x) || x.dim >= MOST_DIMENSIONS || (batch->dim = x.dim - !slot->squeezed) < 0) return 0;
    memcpy(batch->sizes, x.sizes, batch->dim * sizeof *x.sizes);
    return x.dim < 2 || x.strides[x.dim - 1] == 1;
}

int run_program(const Program *program, PyObject **tensors, struct batch *batch) {
    if (batch->dim < 0 && !find_batch(program, tensors[0], batch)) return 0;
    i64 rows = 1, sizes[MOST_DIMENSIONS];
    for (i64 d = 0; d < batch->dim; d++) rows *= batch->sizes[d];
    if (!rows || rows > program->most_rows) return 0;
    struct place places[program->slot_count];
    memset(places, 0, sizeof places);
    for (i64 s = 0; s < program->slot_count; s++) {
        const Slot *slot = program->slots + s;
        if (slot->tensor >= 0 && slot->tensor < program->input_count && !find_place(slot, tensors[slot->tensor], batch, places + s)) return 0;
    }
    int has_memory = 1;
    for (i64 s = 0; s < program->slot_count; s++) {
        const Slot *slot = program->slots + s;
        if (slot->tensor < program->input_count) continue;
        places[s] = (struct place){NULL, stored_width(slot), 1, .direct = stored_width(slot) % WIDTH == 0};
        tensors[slot->tensor] = new_tensor(FLOAT32, shape_of(slot, batch, sizes), sizes, (void **)&places[s].data);
        has_memory &= !!tensors[slot->tensor];
    }
    if (has_memory && compute(program, places, rows)) return 1;
    for (i64 i = 0; i < program->output_count; i++) Py_DecRef(tensors[program->input_count + i]);
    return 0;
}
