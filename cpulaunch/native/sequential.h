#pragma once
#include "nodes.h"

/* A builtin: (list of modules, x) -> the result of as many of the first modules as one program can run. They are taken
   off the list. `self` is (kinds, programs, global hooks, "__dict__", the key of a module's parameters, the keys that must
   be empty in a module, the `self` of nodes.h).

   `kinds` maps a class to (owners, names and values of attributes that must hold, the keys of its options, the names
   of its parameters). `programs` maps each module's class, options and which of its parameters exist to a program or None. */
EXPORT PyObject *sequential_run(PyObject *self, PyObject *const *arguments, i64 count);
