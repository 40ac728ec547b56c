/* Reads torch's tensors from their Python objects. Asking each for its type, shape and address in Python would cost
   a small model more than its arithmetic. */
#pragma once
#include "python.h"
#include "vectors.h"

/* What handles.py has found out about this torch. The functions are of its C interface, `aoti_torch_get_…`. */
typedef struct {
    void *tensor_class;
    void *parameter_class;
    i64 handle_offset; /* in the Python object, in bytes */
    i64 keys_offset;   /* of the dispatch keys, in what the handle points to */
    i64 plain_keys;
    i64 inference_keys;
    i64 float32;
    i64 float64;
    void *get_data_ptr;
    void *get_dim;
    void *get_sizes;
    void *get_strides;
    void *get_dtype;
} Handles;

EXPORT void handles_connect(const Handles *found);

struct tensor {
    void *data;
    const i64 *sizes, *strides;
    i64 dim, numel;
    int item_size; /* 4 for float32, 8 for float64 */
    int inference;
};

/* 0 unless `object` is a plain, strided CPU tensor of one of those two types. The GIL must be held. */
int read_tensor(PyObject *object, struct tensor *tensor);

/* Whether its elements fill one block of memory, in any order of dimensions. */
int is_dense(const struct tensor *tensor);

/* Whether the two have one type and shape, and their elements lie in one order. */
int are_alike(const struct tensor *a, const struct tensor *b);
