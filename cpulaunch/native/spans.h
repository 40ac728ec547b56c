/* Divides a list of dense tensors among threads, for a pass that writes to each element once. */
#pragma once
#include <stdlib.h>

#include "handles.h"

#define PIECE 1024 /* elements. A thread takes whole pieces. */

struct span {
    char *start, *end;
};

static int by_start(const void *a, const void *b) {
    const char *left = ((const struct span *)a)->start, *right = ((const struct span *)b)->start;
    return (left > right) - (left < right);
}

/* Whether a team pays for these tensors, and is safe. Reorders them. torch starts none unless one tensor is large,
   and a later fork relies on that. Tensors that share memory are written one after the other, as torch would. */
INLINE int takes_team(struct span *spans, i64 count, i64 largest, i64 total) {
    if (largest < PARALLEL_FROM || total < 2 * PARALLEL_FROM || omp_get_max_threads() == 1) return 0;
    qsort(spans, count, sizeof *spans, by_start);
    for (i64 i = 1; i < count; i++)
        if (spans[i].start < spans[i - 1].end) return 0;
    return 1;
}

/* This thread's elements of the list's tensor `index`. A large one is cut as torch cuts it, so each thread finds
   memory that it touched first. Small ones begin at different threads. */
INLINE void share_of_tensor(i64 index, i64 numel, i64 *first, i64 *end) {
    const i64 threads = omp_get_num_threads(), pieces = ceil_div(numel, PIECE);
    const i64 place = (omp_get_thread_num() + (numel < PARALLEL_FROM ? index : 0)) % threads;
    *first = pieces * place / threads * PIECE;
    *end = MIN(pieces * (place + 1) / threads * PIECE, numel);
}
