/* One thread's products and transposes of blocks that fit in its cache. A BLAS would repack them at every call. */
#pragma once
#include "vectors.h"

/* A tile of the result stays in registers, of which AVX-512 has 32 and AVX2 has 16. */
#define TILE_ROWS 6
#define TILE_VECTORS (WIDTH == 16 ? 4 : 2)
#define PANEL (TILE_VECTORS * WIDTH)
#define DEPTH (WIDTH == 16 ? 128 : 256) /* so many rows of a panel stay near the core */

/* The product is added to c if `add`, and else to a value for each row from `bias`, unless that is NULL. */
INLINE void multiply_tile(int rows, int vectors, i64 depth, const float *a, i64 a_row, i64 a_column, const float *b,
                          i64 b_row, float *c, i64 c_row, int add, const float *bias) {
    floats sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = splat(0);
    for (i64 k = 0; k < depth; k++, a += a_column, b += b_row) {
        floats right[TILE_VECTORS];
        UNROLLED for (int j = 0; j < vectors; j++) right[j] = load(b + j * WIDTH);
        UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++)
            sums[i][j] += a[i * a_row] * right[j];
    }
#define EACH_SUM UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++)
    if (add) {
        EACH_SUM sums[i][j] += load(c + i * c_row + j * WIDTH);
    } else if (bias) {
        EACH_SUM sums[i][j] += bias[i];
    }
    EACH_SUM store(c + i * c_row + j * WIDTH, sums[i][j]);
}

INLINE i64 rows_of_tile(i64 left) { return left > 9 || left == 6 ? 6 : left >= 4 ? 4 : left >= 2 ? 2 : 1; } /* 4 + 4 beats 6 + 2 */

/* Calls multiply_tile with constants for `rows` and `vectors`. */
#define TILE_IF(ROWS, VECTORS, rows, vectors, ...) \
    if (VECTORS <= TILE_VECTORS && rows == ROWS && vectors == VECTORS) multiply_tile(ROWS, VECTORS, __VA_ARGS__)
#define TILES_IF(ROWS, ...) \
    TILE_IF(ROWS, 4, __VA_ARGS__); else TILE_IF(ROWS, 2, __VA_ARGS__); else TILE_IF(ROWS, 3, __VA_ARGS__); else TILE_IF(ROWS, 1, __VA_ARGS__)
#define ANY_TILE(...) TILES_IF(6, __VA_ARGS__); else TILES_IF(4, __VA_ARGS__); else TILES_IF(2, __VA_ARGS__); else TILES_IF(1, __VA_ARGS__)

/* c[m, n] = a[m, k] b[k, n], added to c if `add`. `a` has any strides; n is a multiple of WIDTH, and k > 0. */
static __attribute__((noinline, noclone, unused)) void multiply(i64 m, i64 n, i64 k, const float *a, i64 a_row,
                                                                i64 a_column, const float *b, i64 b_row, float *c,
                                                                i64 c_row, int add) {
    for (i64 from = 0; from < k; from += DEPTH)
        for (i64 j = 0; j < n; j += PANEL)
            for (i64 i = 0, rows; i < m; i += rows) {
                const i64 vectors = MIN(n - j, PANEL) / WIDTH;
                rows = rows_of_tile(m - i);
                ANY_TILE(rows, vectors, MIN(k - from, DEPTH), a + i * a_row + from * a_column, a_row, a_column,
                         b + from * b_row + j, b_row, c + i * c_row + j, c_row, add || from, NULL);
            }
}

/* A vector is WIDTH / 4 quads. Shuffles within quads are cheap, and loads and stores can move whole quads for free. */
typedef float quad __attribute__((vector_size(16), aligned(4)));
typedef union {
    floats whole;
    quad quads[WIDTH / 4];
} Quads;

INLINE floats joined(const quad *quads) {
    Quads x;
#if defined(__AVX2__) && WIDTH == 8
    x.whole = __builtin_ia32_vinsertf128_ps256(__builtin_ia32_ps256_ps(quads[0]), quads[1], 1);
#elif defined(__AVX512F__)
    x.whole = __builtin_ia32_ps512_ps(quads[0]);
    x.whole = __builtin_ia32_insertf32x4_mask(x.whole, quads[1], 1, x.whole, -1);
    x.whole = __builtin_ia32_insertf32x4_mask(x.whole, quads[2], 2, x.whole, -1);
    x.whole = __builtin_ia32_insertf32x4_mask(x.whole, quads[3], 3, x.whole, -1);
#else
    UNROLLED for (int q = 0; q < WIDTH / 4; q++) x.quads[q] = quads[q];
#endif
    return x.whole;
}

/* Quad q is at `pitch` * q. It is touched if 4 q < count, and is else read as 0. */
INLINE floats load_quads(const float *from, i64 pitch, i64 count) {
    quad quads[WIDTH / 4];
    UNROLLED for (int q = 0; q < WIDTH / 4; q++) quads[q] = 4 * q < count ? *(const quad *)(from + q * pitch) : (quad){0};
    return joined(quads);
}

INLINE void store_quads(float *to, i64 pitch, i64 count, floats x) {
    UNROLLED for (int q = 0; q < WIDTH / 4; q++) if (4 * q < count) *(quad *)(to + q * pitch) = (Quads){x}.quads[q];
}

/* Transposes the 4 x 4 block that four vectors have in each quad. */
INLINE void transpose_quads(floats *x) {
    const ints lane = (ints)LANES & 3, start = (ints)LANES - lane;
    const ints singles = start + (lane >> 1) + (lane & 1) * WIDTH, pairs = start + (lane & 1) + (lane >> 1) * WIDTH;
    UNROLLED for (int stage = 0; stage < 2; stage++) {
        const ints low = stage ? pairs : singles;
        const floats a = x[0], b = x[1 + stage], c = x[2 - stage], d = x[3];
        x[0] = __builtin_shuffle(a, b, low), x[1] = __builtin_shuffle(a, b, low + 2);
        x[2] = __builtin_shuffle(c, d, low), x[3] = __builtin_shuffle(c, d, low + 2);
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
            const int whole = i + WIDTH <= MIN(rows, length);
            if (whole && WIDTH == 16 && j + WIDTH <= columns)
                transpose_tile(WIDTH, WIDTH, source, from_row, to + j * to_row + i, to_row, WIDTH, scale);
            else if (whole && columns >= 4)
                for (i64 next = j; next < MIN(j + WIDTH, columns); next += 4) {
                    const i64 at = MIN(next, columns - 4); /* the last four overlap those before them */
                    floats four[4];
                    UNROLLED for (int x = 0; x < 4; x++) four[x] = load_quads(from + (i + x) * from_row + at, 4 * from_row, WIDTH);
                    transpose_quads(four);
                    UNROLLED for (int x = 0; x < 4; x++) store(to + (at + x) * to_row + i, scale * four[x]);
                }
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
