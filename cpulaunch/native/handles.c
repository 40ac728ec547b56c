#include "handles.h"

#include <dlfcn.h>

enum { STACK_BEGIN = 2, STACK_END = 6 }; /* words of libstdc++'s deque */

static Handles torch;

void handles_connect(const Handles *found) { torch = *found; }

static int says_yes(PyObject *question) {
    PyObject *answer = PyObject_CallObject(question, NULL);
    if (!answer) return PyErr_Clear(), 0;
    return PyObject_IsTrue(borrowed(answer));
}

enum thread_state thread_state(void) {
    static __thread const i64 *keys;
    if (!keys) keys = dlsym(torch.library, torch.thread_keys);
    const i64 *inference = torch.inference_thread_keys;
    if (keys[0] & ~inference[0] || PyLong_AsLong(PyDict_GetItem(torch.forward_ad, torch.level)) >= 0) return OBSERVED;
    if (says_yes(torch.has_function_mode) && !says_yes(torch.are_modes_harmless)) return OBSERVED;
    if (!((_Bool(*)(void))torch.grad_mode_is_enabled)()) return keys[1] & ~inference[1] ? NOT_FUSED : WITHOUT_GRADIENTS;
    void *const *hooks = ((void *(*)(void))torch.saved_tensor_hooks)();
    return keys[1] || hooks[STACK_BEGIN] != hooks[STACK_END] ? NOT_FUSED : WITH_GRADIENTS;
}

PyObject *unobserved(PyObject *self, PyObject *const *arguments, i64 count) { return PyBool_FromLong(thread_state() != OBSERVED); }

PyObject *new_tensor(int dtype, i64 dim, const i64 *sizes, void **data) {
    i64 strides[MOST_DIMENSIONS];
    for (i64 d = dim - 1, stride = 1; d >= 0; stride *= sizes[d--]) strides[d] = stride;
    void *handle;
    int32_t (*empty)(i64, const i64 *, const i64 *, int32_t, int32_t, int32_t, void **) = torch.empty_strided;
    if (empty(dim, sizes, strides, dtype == FLOAT32 ? torch.float32 : dtype, torch.cpu, 0, &handle)) return NULL;
    ((int32_t(*)(void *, void **))torch.get_data_ptr)(handle, data);
    PyObject *object = ((PyObject * (*)(void *)) torch.wrap)(handle);
    ((int32_t(*)(void *))torch.delete_tensor_object)(handle);
    if (!object) PyErr_Clear();
    return object;
}

int is_plain(PyObject *object) { return type_of(object) == torch.tensor_class || type_of(object) == torch.parameter_class; }

int read_any_tensor(PyObject *object, struct tensor *tensor) {
    if (!is_plain(object)) return 0;
    char **handle = (char **)((char *)object + torch.handle_offset);
    /* Sparse, nested, negated and wrapped tensors have other keys, as have those of other devices. */
    const i64 keys = *(i64 *)(*handle + torch.keys_offset);
    if (keys != torch.plain_keys && keys != torch.inference_keys) return 0;
#define FAILS(name, result) ((int32_t(*)(void *, void *))torch.get_##name)(handle, result)
    if (FAILS(dim, &tensor->dim) || FAILS(sizes, &tensor->sizes) || FAILS(strides, &tensor->strides)) return 0;
    if (FAILS(dtype, &tensor->dtype) || FAILS(data_ptr, &tensor->data)) return 0;
    tensor->item_size = tensor->dtype == torch.float32 ? 4 : tensor->dtype == torch.float64 ? 8 : 0;
    tensor->inference = keys != torch.plain_keys;
    tensor->numel = 1;
    for (i64 d = 0; d < tensor->dim; d++) tensor->numel *= tensor->sizes[d];
    return tensor->data || !tensor->numel;
}

int is_dense(const struct tensor *tensor) {
    for (i64 filled = 1; filled < tensor->numel;) {
        i64 d = tensor->dim - 1;
        while (d >= 0 && (tensor->sizes[d] == 1 || tensor->strides[d] != filled)) d--;
        if (d < 0) return 0;
        filled *= tensor->sizes[d];
    }
    return 1;
}

int are_alike(const struct tensor *a, const struct tensor *b) {
    if (a->item_size != b->item_size || a->dim != b->dim) return 0;
    for (i64 d = 0; d < a->dim; d++)
        if (a->sizes[d] != b->sizes[d] || (a->sizes[d] > 1 && a->strides[d] != b->strides[d])) return 0;
    return 1;
}
