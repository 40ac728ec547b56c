#include "sequential.h"

#define MOST_MODULES 64
#define MOST_ENTRIES 5 /* in the key, for one module */

enum { KINDS, PROGRAMS, GLOBAL_HOOKS, DICT, PARAMETERS, EMPTY_KEYS, NODES };
#define EACH(item, tuple) for (PyObject *item, *all = (tuple); all; all = NULL) for (i64 at = 0; at < PyTuple_Size(all) && (item = PyTuple_GetItem(all, at)); at++)

struct layers {
    PyObject *key[MOST_MODULES * MOST_ENTRIES], *inputs[2 * MOST_MODULES + 1];
    i64 key_size, input_count;
};

static int is_unchanged(PyObject *guards) {
    for (i64 i = 0; i < PyTuple_Size(guards); i += 3) {
        PyObject *value = PyObject_GetAttr(PyTuple_GetItem(guards, i), PyTuple_GetItem(guards, i + 1));
        if (borrowed(value) != PyTuple_GetItem(guards, i + 2)) return PyErr_Clear(), 0;
    }
    return 1;
}

/* Returns 0 for a module that could tell the difference. What it has added by then is to be dropped. */
static int add_module(PyObject *self, PyObject *module, PyObject *kind, struct layers *layers) {
    PyObject *state = borrowed(PyObject_GetAttr(module, PyTuple_GetItem(self, DICT)));
    if (!state || !is_unchanged(PyTuple_GetItem(kind, 0))) return PyErr_Clear(), 0;
    EACH(key, PyTuple_GetItem(self, EMPTY_KEYS)) {
        PyObject *value = PyDict_GetItem(state, key);
        if (value && PyObject_IsTrue(value)) return PyErr_Clear(), 0;
    }
    layers->key[layers->key_size++] = type_of(module);
    EACH(name, PyTuple_GetItem(kind, 1)) {
        PyObject *value = PyDict_GetItem(state, name), *type = value ? type_of(value) : NULL;
        if (type != &PyLong_Type && type != &PyFloat_Type && type != &PyUnicode_Type) return 0;
        layers->key[layers->key_size++] = value;
    }
    PyObject *parameters = PyDict_GetItem(state, PyTuple_GetItem(self, PARAMETERS));
    EACH(name, PyTuple_GetItem(kind, 2)) {
        PyObject *value = parameters ? PyDict_GetItem(parameters, name) : NULL;
        if (!value || PyDict_GetItem(state, name)) return 0;
        layers->key[layers->key_size++] = value == Py_None ? Py_None : name;
        if (value != Py_None) layers->inputs[layers->input_count++] = value;
    }
    return 1;
}

PyObject *sequential_run(PyObject *self, PyObject *const *arguments, i64 count) {
    PyObject *const modules = arguments[0];
    struct tensor x;
    if (!read_tensor(arguments[1], &x) || x.item_size != 4) return new_reference(Py_None);
    struct layers layers;
    layers.inputs[0] = arguments[1], layers.input_count = 1, layers.key_size = 0;
    i64 taken = 0;
    for (int follows_weights = 0; taken < MIN(PyList_Size(modules), MOST_MODULES); taken++) {
        PyObject *module = PyList_GetItem(modules, taken), *kind = PyDict_GetItem(PyTuple_GetItem(self, KINDS), type_of(module));
        const int has_weights = kind && PyTuple_Size(PyTuple_GetItem(kind, 2));
        const i64 key_size = layers.key_size, input_count = layers.input_count;
        if (!kind || !(has_weights || follows_weights) || !add_module(self, module, kind, &layers)) {
            layers.key_size = key_size, layers.input_count = input_count;
            break;
        }
        follows_weights = has_weights;
    }
    EACH(hooks, PyTuple_GetItem(self, GLOBAL_HOOKS)) if (PyObject_IsTrue(hooks)) taken = 0;
    if (!taken) return new_reference(Py_None);
    /* Python runs from here on, and another thread may take the weights from their modules. */
    PyObject *key = tuple_of(layers.key, layers.key_size), *held = tuple_of(layers.inputs, layers.input_count);
    PyObject *program = key && held ? PyObject_GetItem(PyTuple_GetItem(self, PROGRAMS), key) : NULL, *result = program;
    if (program && program != Py_None) {
        struct batch batch = {-1};
        PyObject *outputs = result = run_node(PyTuple_GetItem(self, NODES), program, layers.inputs, layers.input_count, &batch);
        if (outputs && outputs != Py_None) {
            result = new_reference(PyTuple_GetItem(outputs, 0));
            PyList_SetSlice(modules, 0, taken, NULL);
            Py_DecRef(outputs);
        }
        Py_DecRef(program);
    }
    Py_DecRef(key), Py_DecRef(held);
    return result;
}
