#include "distributions.h"

#define MOST_ELEMENTS 8192 /* torch's vectors are as fast with more */

struct interval {
    double low, high;
    i64 kind;
};

static int are_within(const struct tensor *x, i64 d, i64 offset, const struct interval *in) {
    const i64 size = x->dim ? x->sizes[d] : 1, stride = x->dim ? x->strides[d] : 0;
    if (d < x->dim - 1) {
        for (i64 i = 0; i < (stride ? size : 1); i++)
            if (!are_within(x, d + 1, offset + i * stride, in)) return 0;
        return 1;
    }
    double sum = 0;
    for (i64 i = 0, at = offset; i < size; i++, at += stride) {
        const double value = x->item_size == 4 ? ((float *)x->data)[at] : x->item_size ? ((double *)x->data)[at] : ((i64 *)x->data)[at];
        if (!(value >= in->low && value <= in->high) || (in->kind == OPEN_BELOW && value == in->low)) return 0;
        if (in->kind == INTEGERS && !(fabs(value) < 0x1p24 && value == (i64)value)) return 0;
        sum += value;
    }
    return in->kind != SIMPLEX || (x->dim && fabs(sum - 1) < 5e-7); /* torch allows twice that, for its rounded sum */
}

PyObject *all_within(PyObject *self, PyObject *const *arguments, i64 count) {
    struct interval in = {PyFloat_AsDouble(arguments[1]), PyFloat_AsDouble(arguments[2]), PyLong_AsLong(arguments[3])};
    if (PyErr_Occurred()) return NULL;
    struct tensor x;
    if (thread_state() == OBSERVED || !read_any_tensor(arguments[0], &x) || !x.numel || x.numel > MOST_ELEMENTS) return PyBool_FromLong(0);
    if (x.item_size == 4) in.low = (float)in.low, in.high = (float)in.high;
    return PyBool_FromLong((x.item_size || (x.dtype == PyLong_AsLong(self) && in.kind == INTEGERS)) && are_within(&x, 0, 0, &in));
}
