#pragma once
#include "handles.h"

/* Both take a list of gradients and return 1, or write nothing and return 0 unless all are dense and float32. */

/* Scales them so that their joint Euclidean norm is at most `limit`. norm[] gets what it was. With `finite_only`, a
   norm that is not finite is declined too. */
EXPORT i64 clip_by_norm(PyObject *gradients, double limit, i64 finite_only, float *norm);

/* Keeps each element between -limit and limit. */
EXPORT i64 clip_by_value(PyObject *gradients, double limit);
