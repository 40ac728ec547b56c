#pragma once
#include "vectors.h"

/* from: [matrices, rows, columns]. to: [matrices, columns, rows]. */
EXPORT void transpose_each(const float *from, float *to, i64 matrices, i64 rows, i64 columns);
