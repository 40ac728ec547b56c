#pragma once
#include "vectors.h"

/* target[index[i]] += source[i], or nothing at all if an index is out of range: then it returns 0.
   target: [rows, width]. index: [count]. source: [count, width]. */
EXPORT i64 add_rows(float *target, const i64 *index, const float *source, i64 rows, i64 count, i64 width);
