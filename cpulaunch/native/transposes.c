#include "transposes.h"

#include "matrices.h"

#define BLOCK 64

void transpose_each(const float *from, float *to, i64 matrices, i64 rows, i64 columns) {
    const i64 down = columns < BLOCK ? 4 * BLOCK : BLOCK, across = rows < BLOCK ? 4 * BLOCK : BLOCK;
#pragma omp parallel for collapse(3)
    for (i64 matrix = 0; matrix < matrices; matrix++)
        for (i64 i = 0; i < rows; i += down)
            for (i64 j = 0; j < columns; j += across) {
                const i64 start = matrix * rows * columns, count = MIN(down, rows - i);
                transpose(count, MIN(across, columns - j), from + start + i * columns + j, columns,
                          to + start + j * rows + i, rows, count, 1);
            }
}
