#include "handles.h"

static Handles torch;

void handles_connect(const Handles *found) { torch = *found; }

int read_tensor(PyObject *object, struct tensor *tensor) {
    PyObject *type = PyObject_Type(object);
    Py_DecRef(type);
    if (type != torch.tensor_class && type != torch.parameter_class) return 0;
    char **handle = (char **)((char *)object + torch.handle_offset);
    /* Sparse, nested, negated and wrapped tensors have other keys, as have those of other devices. */
    const i64 keys = *(i64 *)(*handle + torch.keys_offset);
    if (keys != torch.plain_keys && keys != torch.inference_keys) return 0;
    int32_t dtype;
#define FAILS(name, result) ((int32_t(*)(void *, void *))torch.get_##name)(handle, result)
    if (FAILS(dtype, &dtype) || (dtype != torch.float32 && dtype != torch.float64)) return 0;
    if (FAILS(dim, &tensor->dim) || FAILS(sizes, &tensor->sizes) || FAILS(strides, &tensor->strides)) return 0;
    if (FAILS(data_ptr, &tensor->data)) return 0;
    tensor->item_size = dtype == torch.float32 ? 4 : 8;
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
