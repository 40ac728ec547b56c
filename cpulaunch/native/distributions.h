#pragma once
#include "handles.h"

enum { CLOSED, OPEN_BELOW, INTEGERS, SIMPLEX };

/* A builtin: (tensor, low, high, kind of interval) -> True if each element surely lies in it. On a SIMPLEX each row must
   also sum to 1. A tensor that is empty or large, or is not float32, float64 or int64, gets False.
   `self` is torch's number of int64. */
EXPORT PyObject *all_within(PyObject *self, PyObject *const *arguments, i64 count);
