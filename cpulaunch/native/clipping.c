#include "vectors.h"

#define PIECE 4096 /* as in clipping.py. The sums do not depend on which thread takes a piece. */

INLINE float sum_of_squares(const float *x, i64 count) {
    floats sums[4] = {{0}};
    for (i64 i = 0; i < count; i += 4 * WIDTH)
        UNROLLED for (int j = 0; j < 4; j++) {
            floats value = load_some(x + i + j * WIDTH, count - i - j * WIDTH, 0);
            sums[j] += value * value;
        }
    return sum_of(sums[0] + sums[1] + (sums[2] + sums[3]));
}

/* Each tensor's Euclidean norm. `pieces` has room for a sum of every piece. */
void norms(const float *const *tensors, const i64 *sizes, i64 count, i64 total, float *pieces, float *out) {
#pragma omp parallel
    {
        const i64 share = ceil_div(total, omp_get_num_threads()), first = share * omp_get_thread_num();
        for (i64 t = 0, before = 0, piece = 0; t < count; before += sizes[t++])
            for (i64 at = 0; at < sizes[t]; at += PIECE, piece++)
                if (first <= before + at && before + at < first + share)
                    pieces[piece] = sum_of_squares(tensors[t] + at, MIN(sizes[t] - at, PIECE));
    }
    for (i64 t = 0; t < count; t++) {
        double sum = 0;
        for (i64 at = 0; at < sizes[t]; at += PIECE) sum += *pieces++;
        out[t] = sqrtf(sum);
    }
}
