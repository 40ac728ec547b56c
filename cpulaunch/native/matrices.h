/* One thread's products and transposes of blocks that fit in its cache. A BLAS would repack them at every call. */
#pragma once
#include "vectors.h"

/* A tile of the result stays in registers, of which AVX-512 has 32 and AVX2 has 16. */
#define TILE_ROWS 6
#define TILE_VECTORS (WIDTH == 16 ? 4 : 2)
#define PANEL (TILE_VECTORS * WIDTH)
#define DEPTH (WIDTH == 16 ? 128 : 256) /* so many rows of a panel stay near the core */

INLINE void multiply_tile(int rows, int vectors, i64 depth, const float *a, i64 a_row, i64 a_column, const float *b,
                          i64 b_row, float *c, i64 c_row, int add) {
    floats sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = splat(0);
    for (i64 k = 0; k < depth; k++, a += a_column, b += b_row) {
        floats right[TILE_VECTORS];
        UNROLLED for (int j = 0; j < vectors; j++) right[j] = load(b + j * WIDTH);
        UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++)
            sums[i][j] += a[i * a_row] * right[j];
    }
    UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++) {
        float *to = c + i * c_row + j * WIDTH;
        store(to, add ? load(to) + sums[i][j] : sums[i][j]);
    }
}

/* c[m, n] = a[m, k] b[k, n], added to c if `add`. `a` has any strides; n is a multiple of WIDTH, and k > 0. */
static __attribute__((noinline, noclone, unused)) void multiply(i64 m, i64 n, i64 k, const float *a, i64 a_row,
                                                                i64 a_column, const float *b, i64 b_row, float *c,
                                                                i64 c_row, int add) {
#define TILE(ROWS, VECTORS)                                                                                     \
    if (VECTORS <= TILE_VECTORS && rows == ROWS && vectors == VECTORS)                                          \
    multiply_tile(ROWS, VECTORS, MIN(k - from, DEPTH), a + i * a_row + from * a_column, a_row, a_column,        \
                  b + from * b_row + j, b_row, c + i * c_row + j, c_row, add || from)
#define TILES(ROWS) TILE(ROWS, 4); else TILE(ROWS, 2); else TILE(ROWS, 3); else TILE(ROWS, 1)
    for (i64 from = 0; from < k; from += DEPTH)
        for (i64 j = 0; j < n; j += PANEL)
            for (i64 i = 0, rows; i < m; i += rows) {
                const i64 vectors = MIN(n - j, PANEL) / WIDTH, left = m - i;
                rows = left > 9 || left == 6 ? 6 : left >= 4 ? 4 : left >= 2 ? 2 : 1; /* 4 + 4 beats 6 + 2 */
                TILES(6); else TILES(4); else TILES(2); else TILES(1);
            }
}

INLINE void transpose_tile(i64 rows, i64 columns, const float *from, i64 from_row, float *to, i64 to_row, i64 length,
                           float scale) {
    const ints zip = ((ints)LANES >> 1) + ((ints)LANES & 1) * WIDTH;
    floats tile[WIDTH], zipped[WIDTH];
    UNROLLED for (int x = 0; x < WIDTH; x++)
        tile[x] = x < rows ? scale * load_some(from + x * from_row, columns, 0) : splat(0);
    UNROLLED for (int stage = 1; stage < WIDTH; stage *= 2) {
        UNROLLED for (int x = 0; x < WIDTH; x++)
            zipped[x] = __builtin_shuffle(tile[x / 2], tile[(x + WIDTH) / 2], zip + x % 2 * (WIDTH / 2));
        UNROLLED for (int x = 0; x < WIDTH; x++) tile[x] = zipped[x];
    }
    UNROLLED for (int y = 0; y < WIDTH; y++) if (y < columns) store_some(to + y * to_row, length, tile[y]);
}

/* to[j, i] = scale * from[i, j]. Each row of `to` gets `length` elements, which are 0 from `rows` on. */
static __attribute__((noinline, noclone, unused)) void transpose(i64 rows, i64 columns, const float *from, i64 from_row,
                                                                 float *to, i64 to_row, i64 length, float scale) {
    for (i64 i = 0; i < length; i += WIDTH)
        for (i64 j = 0; j < columns; j += WIDTH) {
            const float *source = from + i * from_row + j;
            if (i + WIDTH <= MIN(rows, length) && j + WIDTH <= columns)
                transpose_tile(WIDTH, WIDTH, source, from_row, to + j * to_row + i, to_row, WIDTH, scale);
            else
                transpose_tile(rows - i, columns - j, source, from_row, to + j * to_row + i, to_row, length - i, scale);
        }
}

/* to[i, j] = scale * from[i, j]. Each row of `to` gets `length` elements, which are 0 from `columns` on. */
static __attribute__((noinline, noclone, unused)) void copy_rows(i64 rows, i64 columns, const float *from, i64 from_row,
                                                                 float *to, i64 to_row, i64 length, float scale) {
    for (i64 i = 0; i < rows; i++)
        for (i64 j = 0; j < length; j += WIDTH)
            store_some(to + i * to_row + j, length - j, scale * load_some(from + i * from_row + j, columns - j, 0));
}
