#pragma once
#include "handles.h"

/* A builtin: (contiguous tensor, bytes of an element, list of ints) -> those rows of it, if they are few enough for one thread. */
EXPORT PyObject *take_rows(PyObject *self, PyObject *const *arguments, i64 count);
