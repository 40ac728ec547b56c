/* Builtins that run a program as a node of autograd's graph. In Python, this would cost what the node saves.

   They read what programs.py has prepared. A `program` maps the bytes that say which inputs require a gradient to
       (address of its Program, variant, indices of the saved tensors, indices of the outputs without a gradient)
   and a `variant` maps the bytes that say which outputs were given a gradient to
       (program, indices of its inputs among the saved tensors and the gradients, indices of the results, or -1).
   `batch` is the bytes of a `struct batch`. `self` is (the node's `apply`, "requires_grad"). */
#pragma once
#include "programs.h"

/* (program, batch or None, *inputs) -> the outputs */
EXPORT PyObject *node_run(PyObject *self, PyObject *const *arguments, i64 count);

/* ((variant, batch), saved tensors, gradients) -> what the node's `backward` returns, unless that needs a graph */
EXPORT PyObject *node_backward(PyObject *self, PyObject *const *arguments, i64 count);

/* A new reference to the outputs or to None, or NULL with an exception. */
PyObject *run_node(PyObject *self, PyObject *program, PyObject *const *inputs, i64 count, struct batch *batch);
