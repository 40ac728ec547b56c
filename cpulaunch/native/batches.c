#include "batches.h"

#define MOST_BYTES (1 << 18)
#define AHEAD 8 /* rows. Shuffled ones are in no cache. */

PyObject *take_rows(PyObject *self, PyObject *const *arguments, i64 count) {
    struct tensor x;
    if (thread_state() == OBSERVED || !read_any_tensor(arguments[0], &x) || !x.numel || !x.dim || x.dim > 4) return new_reference(Py_None);
    i64 sizes[4] = {PyList_Size(arguments[2])};
    const i64 rows = sizes[0], row_bytes = x.numel / x.sizes[0] * PyLong_AsLong(arguments[1]);
    int fits = rows * row_bytes <= MOST_BYTES && rows <= 1 << 14;
    for (i64 d = x.dim - 1, stride = 1; d >= 0; stride *= x.sizes[d--]) fits &= x.sizes[d] == 1 || x.strides[d] == stride;
    if (!fits) return new_reference(Py_None);
    int32_t from[rows + AHEAD];
    memset(from + rows, 0, AHEAD * sizeof *from);
    for (i64 i = 0; i < rows; i++) {
        PyObject *index = PyList_GetItem(arguments[2], i);
        const i64 row = type_of(index) == &PyLong_Type ? PyLong_AsLong(index) : -1;
        if (row < 0 || row >= MIN(x.sizes[0], INT32_MAX)) return PyErr_Clear(), new_reference(Py_None);
        from[i] = row;
    }
    memcpy(sizes + 1, x.sizes + 1, (x.dim - 1) * sizeof *sizes);
    char *to;
    PyObject *taken = new_tensor(x.dtype, x.dim, sizes, (void **)&to);
    for (i64 i = 0; taken && i < rows; i++) {
        __builtin_prefetch((char *)x.data + from[i + AHEAD] * row_bytes);
        memcpy(to + i * row_bytes, (char *)x.data + from[i] * row_bytes, row_bytes);
    }
    return taken ? taken : new_reference(Py_None);
}
