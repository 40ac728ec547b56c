/* The little that we use of Python's stable interface, so that a build needs no Python headers. */
#pragma once
#include <sys/types.h>

typedef struct _object PyObject;

#pragma GCC visibility push(default)
extern PyObject _Py_NoneStruct, PyLong_Type, PyFloat_Type, PyUnicode_Type;
void Py_IncRef(PyObject *object);
void Py_DecRef(PyObject *object); /* takes NULL too */
PyObject *PyObject_Type(PyObject *object);
PyObject *PyObject_GetAttr(PyObject *object, PyObject *name);
PyObject *PyObject_GetItem(PyObject *object, PyObject *key);
PyObject *PyObject_CallObject(PyObject *callable, PyObject *arguments);
int PyObject_IsTrue(PyObject *object);
PyObject *PyDict_GetItem(PyObject *dict, PyObject *key);
ssize_t PyList_Size(PyObject *list);
PyObject *PyList_GetItem(PyObject *list, ssize_t index);
int PyList_SetSlice(PyObject *list, ssize_t low, ssize_t high, PyObject *items);
PyObject *PyTuple_New(ssize_t size);
PyObject *PyTuple_Pack(ssize_t size, ...);
ssize_t PyTuple_Size(PyObject *tuple);
PyObject *PyTuple_GetItem(PyObject *tuple, ssize_t index);
int PyTuple_SetItem(PyObject *tuple, ssize_t index, PyObject *item);
PyObject *PyBytes_FromStringAndSize(const char *bytes, ssize_t size);
char *PyBytes_AsString(PyObject *bytes);
PyObject *PyBool_FromLong(long value);
long PyLong_AsLong(PyObject *number);
double PyFloat_AsDouble(PyObject *number);
PyObject *PyErr_Occurred(void);
void PyErr_Clear(void);
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *thread);
#pragma GCC visibility pop

#define Py_None (&_Py_NoneStruct)

static inline PyObject *new_reference(PyObject *object) { return Py_IncRef(object), object; }

/* Borrowed: for an object that something else keeps alive. */
static inline PyObject *borrowed(PyObject *object) { return Py_DecRef(object), object; }
static inline PyObject *type_of(PyObject *object) { return borrowed(PyObject_Type(object)); }

static inline PyObject *tuple_of(PyObject *const *items, ssize_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (ssize_t i = 0; tuple && i < count; i++) PyTuple_SetItem(tuple, i, new_reference(items[i]));
    return tuple;
}
