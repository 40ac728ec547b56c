#include "optimizers.h"

#include <float.h>

#include "scratch.h"
#include "spans.h"

#define MOST_ARRAYS 5

/* One parameter. Its arrays are itself, its gradient and its state, without the step count. */
struct row {
    void *arrays[MOST_ARRAYS], *step;
    int count, item_size, step_size;
    i64 numel;
    double rate, correction, kept; /* of the step, of Adam's second moment, and of the parameter */
};

#if defined(__AVX512F__)
#define ROOT_OF_FLOATS(x) __builtin_ia32_sqrtps512_mask(x, x, -1, 4)
#define ROOT_OF_DOUBLES(x) __builtin_ia32_sqrtpd512_mask(x, x, -1, 4)
#elif defined(__AVX2__) && WIDTH == 8
#define ROOT_OF_FLOATS __builtin_ia32_sqrtps256
#define ROOT_OF_DOUBLES __builtin_ia32_sqrtpd256
#elif defined(__SSE2__) && WIDTH == 4
#define ROOT_OF_FLOATS __builtin_ia32_sqrtps
#define ROOT_OF_DOUBLES __builtin_ia32_sqrtpd
#elif defined(__aarch64__)
#include <arm_neon.h>
#define ROOT_OF_FLOATS vsqrtq_f32
#define ROOT_OF_DOUBLES vsqrtq_f64
#else
#define ROOT_OF_FLOATS(x) ({ reals roots = x; for (size_t j = 0; j < sizeof roots / sizeof roots[0]; j++) roots[j] = sqrt(roots[j]); roots; })
#define ROOT_OF_DOUBLES ROOT_OF_FLOATS
#endif

#define REAL float
#define NAMED(name) name##_float
#define ROOT ROOT_OF_FLOATS
#include "update_rules.h"

#define REAL double
#define NAMED(name) name##_double
#define ROOT ROOT_OF_DOUBLES
#include "update_rules.h"

/* With others, torch raises an error or takes another path. */
static int are_usual(const UpdateOptions *o, double lr) {
    const double all[] = {lr, o->weight_decay, o->eps, o->beta1, o->beta2, o->momentum, o->dampening, o->lr_decay};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        if (!(fabs(all[i]) < 1e15)) return 0;
    return o->beta1 >= 0 && o->beta1 < 1 && o->beta2 >= 0 && o->beta2 < 1 && o->momentum >= 0 && o->lr_decay >= 0;
}

static double steps_of(const struct row *row) { return row->step_size == 4 ? *(float *)row->step : *(double *)row->step; }

/* This parameter's state is `state[from]` up to `state[end]`. */
static int read_row(struct row *row, int has_step, PyObject *parameter, PyObject *gradient, PyObject *state, i64 from,
                    i64 end) {
    struct tensor own, other;
    if (!read_tensor(parameter, &own) || own.inference || !is_dense(&own)) return 0;
    if (!read_tensor(gradient, &other) || !are_alike(&own, &other)) return 0;
    *row = (struct row){{own.data, other.data}, .count = 2, .item_size = own.item_size, .numel = own.numel};
    if (has_step) {
        if (!read_tensor(PyList_GetItem(state, from++), &other) || other.inference || other.numel != 1) return 0;
        row->step = other.data, row->step_size = other.item_size;
        if (!(steps_of(row) >= 0)) return 0;
    }
    while (from < end) {
        if (!read_tensor(PyList_GetItem(state, from++), &other) || other.inference || !are_alike(&own, &other)) return 0;
        row->arrays[row->count++] = other.data;
    }
    return 1;
}

static void count_steps(const UpdateOptions *o, double lr, struct row *rows, i64 count) {
    double known = -1, rate = lr, correction = 1;
    for (struct row *row = rows; row < rows + count; row++) {
        if (row->step_size == 4) ++*(float *)row->step;
        if (row->step_size == 8) ++*(double *)row->step;
        if (row->step && steps_of(row) != known) {
            known = steps_of(row);
            if (o->rule == ADAM) rate = lr / (1 - pow(o->beta1, known)), correction = 1 / sqrt(1 - pow(o->beta2, known));
            if (o->rule == ADAGRAD) rate = lr / (1 + (known - 1) * o->lr_decay);
        }
        row->rate = rate, row->correction = correction;
        row->kept = o->decoupled_weight_decay ? 1 - lr * o->weight_decay : 1;
    }
}

static void update_rows(const UpdateOptions *options, const struct row *rows, i64 count) {
    for (i64 r = 0, first, end; r < count; r++) {
        share_of_tensor(r, rows[r].numel, &first, &end);
        if (first < end) (rows[r].item_size == 4 ? update_elements_float : update_elements_double)(options, rows + r, first, end);
    }
}

i64 optimizer_update(const UpdateOptions *o, double lr, PyObject *parameters, PyObject *gradients, PyObject *state,
                     i64 dry_run) {
    const i64 count = PyList_Size(parameters), moves = o->momentum != 0;
    const i64 entries = o->rule == ADAM ? 3 + !!o->amsgrad : o->rule == SGD ? moves : o->rule == RMSPROP ? 2 + moves + !!o->centered : 2;
    if (!are_usual(o, lr) || PyList_Size(gradients) != count || PyList_Size(state) != count * entries) return 0;
    struct row *rows = (struct row *)scratch_floats(count * (sizeof(struct row) + MOST_ARRAYS * sizeof(struct span)) / 4 + 1);
    if (!rows) return 0;
    struct span *spans = (struct span *)(rows + count);
    i64 largest = 0, total = 0, written = 0;
    for (i64 r = 0; r < count; r++) {
        struct row *row = rows + r;
        if (!read_row(row, o->rule != SGD, PyList_GetItem(parameters, r), PyList_GetItem(gradients, r), state, r * entries,
                      (r + 1) * entries))
            return 0;
        for (int a = 0; a < row->count && row->numel; a++)
            spans[written++] = (struct span){row->arrays[a], (char *)row->arrays[a] + row->numel * row->item_size};
        total += row->numel, largest = largest > row->numel ? largest : row->numel;
    }
    if (dry_run) return 1;
    count_steps(o, lr, rows, count);
    const int team = takes_team(spans, written, largest, total);
    void *thread = total >= PARALLEL_FROM ? PyEval_SaveThread() : NULL;
    ON_TEAM_IF(team, update_rows(o, rows, count));
    if (thread) PyEval_RestoreThread(thread);
    return 1;
}
