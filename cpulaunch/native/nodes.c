#include "nodes.h"

INLINE i64 index_at(PyObject *indices, i64 at) { return PyLong_AsLong(PyTuple_GetItem(indices, at)); }

/* Borrowed: the table keeps it. */
static PyObject *look_up(PyObject *table, const char *flags, i64 count) {
    PyObject *key = PyBytes_FromStringAndSize(flags, count), *found = key ? PyObject_GetItem(table, key) : NULL;
    Py_DecRef(key);
    return borrowed(found);
}

static PyObject *picked(PyObject *const *objects, PyObject *indices) {
    PyObject *items[PyTuple_Size(indices) + 1];
    for (i64 i = 0; i < PyTuple_Size(indices); i++) items[i] = objects[index_at(indices, i)];
    return tuple_of(items, PyTuple_Size(indices));
}

/* apply(((variant, batch), outputs, saved tensors, outputs without a gradient), *inputs) */
static PyObject *record(PyObject *apply, PyObject *entry, const struct batch *batch, PyObject *const *tensors, i64 count,
                        PyObject *outputs) {
    PyObject *shape = PyBytes_FromStringAndSize((const char *)batch, (batch->dim + 1) * sizeof(i64));
    PyObject *run = shape ? PyTuple_Pack(2, PyTuple_GetItem(entry, 1), shape) : NULL;
    PyObject *saved = picked(tensors, PyTuple_GetItem(entry, 2)), *constants = picked(tensors + count, PyTuple_GetItem(entry, 3));
    PyObject *all[count + 1], *arguments = NULL, *result = NULL;
    memcpy(all + 1, tensors, count * sizeof *all);
    all[0] = run && saved && constants ? PyTuple_Pack(4, run, outputs, saved, constants) : NULL;
    if (all[0] && (arguments = tuple_of(all, count + 1))) result = PyObject_CallObject(apply, arguments);
    Py_DecRef(shape), Py_DecRef(run), Py_DecRef(saved), Py_DecRef(constants), Py_DecRef(all[0]), Py_DecRef(arguments);
    return result;
}

static PyObject *run_in(enum thread_state state, PyObject *self, PyObject *table, PyObject *const *inputs, i64 count,
                        struct batch *batch) {
    if (state < WITHOUT_GRADIENTS) return new_reference(Py_None);
    char wanted[count + 1];
    int differentiates = 0;
    for (i64 i = 0; i < count && state == WITH_GRADIENTS; i++) {
        if (!is_plain(inputs[i])) return new_reference(Py_None);
        PyObject *answer = PyObject_GetAttr(inputs[i], PyTuple_GetItem(self, 1));
        if (!answer) return NULL;
        differentiates |= wanted[i] = PyObject_IsTrue(borrowed(answer));
    }
    PyObject *entry = look_up(table, wanted, differentiates ? count : 0);
    if (!entry) return NULL;
    const Program *program = (const Program *)index_at(entry, 0);
    PyObject *tensors[count + program->output_count];
    memcpy(tensors, inputs, count * sizeof *tensors);
    if (count != program->input_count || !run_program(program, tensors, batch)) return new_reference(Py_None);
    PyObject *outputs = tuple_of(tensors + count, program->output_count);
    for (i64 i = 0; i < program->output_count; i++) Py_DecRef(tensors[count + i]);
    if (!outputs || !differentiates) return outputs;
    PyObject *result = record(PyTuple_GetItem(self, 0), entry, batch, tensors, count, outputs);
    Py_DecRef(outputs);
    return result;
}

PyObject *run_node(PyObject *self, PyObject *program, PyObject *const *inputs, i64 count, struct batch *batch) {
    return run_in(thread_state(), self, program, inputs, count, batch);
}

static struct batch batch_of(PyObject *bytes) {
    struct batch batch = {-1};
    if (bytes != Py_None) memcpy(&batch, PyBytes_AsString(bytes), (*(i64 *)PyBytes_AsString(bytes) + 1) * sizeof(i64));
    return batch;
}

PyObject *node_run(PyObject *self, PyObject *const *arguments, i64 count) {
    struct batch batch = batch_of(arguments[1]);
    return run_node(self, arguments[0], arguments + 2, count - 2, &batch);
}

PyObject *node_backward(PyObject *self, PyObject *const *arguments, i64 count) {
    if (thread_state() != WITHOUT_GRADIENTS) return new_reference(Py_None);
    PyObject *const saved = arguments[1], *const gradients = arguments[2];
    const i64 saved_count = PyTuple_Size(saved), gradient_count = PyTuple_Size(gradients);
    char given[gradient_count];
    for (i64 i = 0; i < gradient_count; i++) given[i] = PyTuple_GetItem(gradients, i) != Py_None;
    PyObject *const entry = look_up(PyTuple_GetItem(arguments[0], 0), given, gradient_count);
    if (!entry) return NULL;
    PyObject *const sources = PyTuple_GetItem(entry, 1), *const places = PyTuple_GetItem(entry, 2);
    PyObject *inputs[PyTuple_Size(sources) + 1], *found[PyTuple_Size(places)];
    for (i64 i = 0; i < PyTuple_Size(sources); i++) {
        const i64 at = index_at(sources, i);
        inputs[i] = at < saved_count ? PyTuple_GetItem(saved, at) : PyTuple_GetItem(gradients, at - saved_count);
    }
    struct batch batch = batch_of(PyTuple_GetItem(arguments[0], 1));
    PyObject *outputs = run_in(WITHOUT_GRADIENTS, self, PyTuple_GetItem(entry, 0), inputs, PyTuple_Size(sources), &batch);
    if (!outputs || outputs == Py_None) return outputs;
    for (i64 i = 0; i < PyTuple_Size(places); i++) found[i] = index_at(places, i) < 0 ? Py_None : PyTuple_GetItem(outputs, index_at(places, i));
    PyObject *result = tuple_of(found, PyTuple_Size(places));
    Py_DecRef(outputs);
    return result;
}
