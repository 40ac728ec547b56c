/* torch's stable C interface cannot call the kernel that it replaces, and its C++ interface needs a compiler beside the
   user's torch. So the few facts of its layout that a gate needs stand here. They hold from torch 2.5 to 2.16; where the
   self-check finds that they do not, the kernels run without gates. */
#include "gate.h"

typedef struct {
    void *payload; /* of a tensor: an at::Tensor */
    i64 tag;
} IValue;

typedef struct {
    IValue *begin, *end;
} Stack;

typedef struct {
    void *entry, *rest[3]; /* too large for registers, and so returned as a C++ object is */
} OperatorHandle;

typedef void Boxed(void *functor, const OperatorHandle *, uint64_t keys, Stack *);

typedef struct {
    void *functor;
    Boxed *boxed;
} KernelFunction;

static struct Torch {
    void *(*dispatcher)(void);
    OperatorHandle (*find_schema)(void *dispatcher, const char *name, const char *overload);
    KernelFunction *(*kernel_for_key)(void *entry, uint16_t key);
    int32_t (*dtype)(IValue *, int32_t *);
    int32_t (*numel)(IValue *, i64 *);
    int32_t (*dim)(IValue *, i64 *);
    int32_t (*strides)(IValue *, i64 **);
} torch;

static void *functors[MOST_GATES]; /* apart, so that the search stays in a few cache lines */
static struct {
    Boxed *python;
    KernelFunction original;
    GateRule rule;
} gates[MOST_GATES];
static __thread i64 bypassed = -1;

static int is_wanted(const GateRule *rule, uint64_t keys, Stack *stack) {
    if (keys & rule->unusual_keys) return 1;
    IValue *tensor = stack->end - rule->arguments + rule->argument;
    int32_t dtype;
    i64 numel, dim, *strides;
    if (torch.numel(tensor, &numel) || !numel || torch.dtype(tensor, &dtype)) return 0;
    if (dtype >= DTYPES || numel < rule->smallest[dtype]) return 0;
    const int needs_batch = numel < rule->alone[dtype];
    if (!rule->only_strided && !needs_batch) return 1;
    if (torch.dim(tensor, &dim) || !dim || torch.strides(tensor, &strides)) return 0;
    return !(rule->only_strided && strides[dim - 1] == 1) && !(needs_batch && strides[0] >= numel);
}

static void gate(void *functor, const OperatorHandle *handle, uint64_t keys, Stack *stack) {
    i64 slot = 0;
    while (functors[slot] != functor) slot++;
    if (bypassed == slot)
        bypassed = -1;
    else if (is_wanted(&gates[slot].rule, keys, stack))
        return gates[slot].python(functor, handle, keys, stack);
    gates[slot].original.boxed(gates[slot].original.functor, handle, keys, stack);
}

void gate_connect(void **functions) { memcpy(&torch, functions, sizeof torch); }

i64 gate_find_kernel(const char *name, const char *overload, i64 dispatch_key) {
    return (i64)torch.kernel_for_key(torch.find_schema(torch.dispatcher(), name, overload).entry, dispatch_key);
}

void gate_open(i64 slot, void *python, void *original) {
    KernelFunction *kernel = python;
    for (i64 other = 0; other < MOST_GATES; other++)
        if (functors[other] == kernel->functor) functors[other] = 0; /* of a kernel that is gone */
    functors[slot] = kernel->functor;
    gates[slot].python = kernel->boxed;
    gates[slot].original = *(KernelFunction *)original;
    kernel->boxed = gate;
}

void gate_set_rule(i64 slot, const GateRule *rule) { gates[slot].rule = *rule; }

void gate_bypass(i64 slot) { bypassed = slot; }
