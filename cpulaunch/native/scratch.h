#pragma once
#include "vectors.h"

/* The calling thread's one buffer, aligned to a cache line. It lasts until the thread's next call. NULL without memory. */
float *scratch_floats(i64 count);
