/* The little that we use of Python's stable interface, so that a build needs no Python headers. */
#pragma once
#include <sys/types.h>

typedef struct _object PyObject;

#pragma GCC visibility push(default)
PyObject *PyObject_Type(PyObject *object);
void Py_DecRef(PyObject *object);
ssize_t PyList_Size(PyObject *list);
PyObject *PyList_GetItem(PyObject *list, ssize_t index);
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *thread);
#pragma GCC visibility pop
