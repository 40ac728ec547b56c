/* Reads torch's tensors from their Python objects. Asking each for its type, shape and address in Python would cost
   a small model more than its arithmetic. */
#pragma once
#include "python.h"
#include "vectors.h"

/* What handles.py has found out about this torch. The functions are of its C interface, `aoti_torch_…`. */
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
    void *empty_strided;
    void *delete_tensor_object;
    void *grad_mode_is_enabled;
    void *wrap; /* makes the Python object of a handle */
    void *saved_tensor_hooks; /* returns this thread's std::stack of them */
    i64 cpu;
    void *library;                 /* in which `thread_keys` is found */
    void *thread_keys;             /* the name of each thread's included and excluded dispatch keys */
    i64 inference_thread_keys[2];  /* what those are under inference_mode. Usually they are 0. */
    void *has_function_mode;       /* callables */
    void *are_modes_harmless;
    void *forward_ad;              /* a dict, and the key of the level in it */
    void *level;
} Handles;

EXPORT void handles_connect(const Handles *found);

/* A function like this one is called as Python's builtins are, which costs a tenth of a call through ctypes.
   `self` is what it was made with. Unless it says otherwise, it returns None for a call that it leaves to torch.

   () -> whether nothing traces, transforms or follows this thread's calls of torch */
EXPORT PyObject *unobserved(PyObject *self, PyObject *const *arguments, i64 count);

/* What this thread's calls of torch go through. Nothing may be fused under autocast, below autograd, or under hooks for
   saved tensors: a checkpoint's recomputation must save what the first pass did, whatever observes only one of them. */
enum thread_state { OBSERVED, NOT_FUSED, WITHOUT_GRADIENTS, WITH_GRADIENTS };
enum thread_state thread_state(void);

struct tensor {
    void *data;
    const i64 *sizes, *strides;
    i64 dim, numel;
    int dtype, item_size; /* the second is 4 for float32, 8 for float64, and else 0 */
    int inference;
};

/* Whether its class is Tensor or Parameter. */
int is_plain(PyObject *object);

/* 0 unless `object` is a plain, strided CPU tensor. The GIL must be held. */
int read_any_tensor(PyObject *object, struct tensor *tensor);
INLINE int read_tensor(PyObject *object, struct tensor *tensor) { return read_any_tensor(object, tensor) && tensor->item_size; }

/* Unlike OpenMP's `if`, this spares one thread the allocation and the system calls of a team. */
#define ON_TEAM_IF(condition, call) \
    if (condition) { _Pragma("omp parallel") call; } else call

#define MOST_DIMENSIONS 8
#define FLOAT32 -1

/* A contiguous tensor whose `dtype` is that of another, or FLOAT32. NULL without memory, with no exception. */
PyObject *new_tensor(int dtype, i64 dim, const i64 *sizes, void **data);

/* Whether its elements fill one block of memory, in any order of dimensions. */
int is_dense(const struct tensor *tensor);

/* Whether the two have one type and shape, and their elements lie in one order. */
int are_alike(const struct tensor *a, const struct tensor *b);
