#include "indexing.h"

#define AHEAD 64 /* rows that are found at a time, so that their fetches from memory overlap */

/* A thread owns some of the target's rows, so each sum is in torch's order. */
i64 add_rows(float *target, const i64 *index, const float *source, i64 rows, i64 count, i64 width) {
    for (i64 i = 0; i < count; i++)
        if ((uint64_t)index[i] >= (uint64_t)rows) return 0;
#pragma omp parallel if (count * width >= PARALLEL_FROM)
    {
        const i64 share = ceil_div(rows, omp_get_num_threads()), first = share * omp_get_thread_num();
        for (i64 i = 0; i < count;) {
            i64 own[AHEAD], found = 0;
            for (; i < count && found < AHEAD; i++) own[found] = i, found += (uint64_t)(index[i] - first) < (uint64_t)share;
            for (i64 k = 0; k < found; k++) {
                float *to = target + index[own[k]] * width;
                const i64 later = own[MIN(k + 4, found - 1)];
                for (i64 j = 0; j < width; j += WIDTH) {
                    __builtin_prefetch(source + later * width + j), __builtin_prefetch(target + index[later] * width + j);
                    floats sum = load_some(to + j, width - j, 0) + load_some(source + own[k] * width + j, width - j, 0);
                    store_some(to + j, width - j, sum);
                }
            }
        }
    }
    return 1;
}
