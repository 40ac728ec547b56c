#include "clipping.h"

#include "scratch.h"
#include "spans.h"

struct gradient {
    float *data;
    i64 numel, first_piece;
};

struct gradients {
    struct gradient *each;
    i64 count, pieces;
    int team;
    void *thread; /* Python's, while others may run */
};

/* If this succeeds, `finish` must follow. */
static int start(PyObject *list, struct gradients *all) {
    const i64 count = PyList_Size(list);
    *all = (struct gradients){malloc(count * (sizeof(struct gradient) + sizeof(struct span)) + 1)};
    if (!all->each) return 0;
    struct span *spans = (struct span *)(all->each + count);
    i64 largest = 0, total = 0;
    for (i64 i = 0; i < count; i++) {
        struct tensor tensor;
        if (!read_tensor(PyList_GetItem(list, i), &tensor) || tensor.item_size != 4 || tensor.inference || !is_dense(&tensor))
            return free(all->each), 0;
        if (!tensor.numel) continue;
        spans[all->count] = (struct span){tensor.data, (char *)tensor.data + 4 * tensor.numel};
        all->each[all->count++] = (struct gradient){tensor.data, tensor.numel, all->pieces};
        all->pieces += ceil_div(tensor.numel, PIECE);
        total += tensor.numel, largest = largest > tensor.numel ? largest : tensor.numel;
    }
    all->team = takes_team(spans, all->count, largest, total);
    if (total >= PARALLEL_FROM) all->thread = PyEval_SaveThread();
    return 1;
}

static i64 finish(struct gradients *all, i64 answer) {
    if (all->thread) PyEval_RestoreThread(all->thread);
    free(all->each);
    return answer;
}

/* x = clamp(scale * x), where NaNs stay. */
static void scale_and_clamp(const struct gradients *all, float scale, float limit) {
    for (i64 g = 0, first, end; g < all->count; g++) {
        float *data = all->each[g].data;
        share_of_tensor(g, all->each[g].numel, &first, &end);
        for (i64 i = first; i < end; i += WIDTH) {
            const floats x = scale * load_some(data + i, end - i, 0);
            store_some(data + i, end - i, -larger(splat(-limit), -larger(splat(-limit), x)));
        }
    }
}

INLINE float sum_of_squares(const float *x, i64 count) {
    floats sums[4] = {{0}};
    for (i64 i = 0; i < count; i += 4 * WIDTH)
        UNROLLED for (int j = 0; j < 4; j++) {
            floats value = load_some(x + i + j * WIDTH, count - i - j * WIDTH, 0);
            sums[j] += value * value;
        }
    return sum_of(sums[0] + sums[1] + (sums[2] + sums[3]));
}

static void sum_pieces(const struct gradients *all, float *sums) {
    for (i64 g = 0, first, end; g < all->count; g++) {
        const struct gradient one = all->each[g];
        share_of_tensor(g, one.numel, &first, &end);
        for (i64 i = first; i < end; i += PIECE) sums[one.first_piece + i / PIECE] = sum_of_squares(one.data + i, MIN(end - i, PIECE));
    }
}

i64 clip_by_norm(PyObject *gradients, double limit, i64 finite_only, float *norm) {
    struct gradients all;
    if (!start(gradients, &all)) return 0;
    float *sums = scratch_floats(all.pieces + 1); /* one a piece, so that the norm does not depend on the threads */
    if (!sums) return finish(&all, 0);
    ON_TEAM_IF(all.team, sum_pieces(&all, sums));
    double sum = 0;
    for (i64 piece = 0; piece < all.pieces; piece++) sum += sums[piece];
    *norm = sqrtf(sum);
    if (finite_only && !isfinite(*norm)) return finish(&all, 0);
    const float scale = 1 / (*norm + 1e-6f) * (float)limit;
    if (!(scale >= 1)) {
        ON_TEAM_IF(all.team, scale_and_clamp(&all, scale, INFINITY));
    }
    return finish(&all, 1);
}

i64 clip_by_value(PyObject *gradients, double limit) {
    struct gradients all;
    if (!start(gradients, &all)) return 0;
    ON_TEAM_IF(all.team, scale_and_clamp(&all, 1, limit));
    return finish(&all, 1);
}
