#include "random.h"

#define ROW 16 /* the widest vector: every width then draws the same mask */
#define BLOCK (ROW * DRAWS)

INLINE void drop_block(const float *in, float *out, i64 count, Dropout dropout, i64 block) {
    for (int lane = 0; lane < ROW; lane += WIDTH) {
        floats factors[DRAWS];
        draw_factors(factors, dropout, lane, 0, block);
        UNROLLED for (int i = 0; i < DRAWS; i++) {
            i64 at = i * ROW + lane;
            store_some(out + at, count - at, load_some(in + at, count - at, 0) * factors[i]);
        }
    }
}

/* `out` may be `in`. */
void dropout(const float *in, float *out, i64 count, double p, i64 seed) {
    const Dropout dropout = dropout_of(p, seed);
    const i64 whole = count / BLOCK, rest = count % BLOCK;
#pragma omp parallel for if (count >= PARALLEL_FROM)
    for (i64 block = 0; block < whole; block++) drop_block(in + block * BLOCK, out + block * BLOCK, BLOCK, dropout, block);
    if (rest) drop_block(in + whole * BLOCK, out + whole * BLOCK, rest, dropout, whole);
}
