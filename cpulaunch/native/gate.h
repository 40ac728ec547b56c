/* A gate stands in torch's dispatcher before a kernel that is written in Python. It hands the calls that the kernel does
   not want straight to torch's own, at a fiftieth of the cost of asking Python. */
#pragma once
#include "vectors.h"

#define MOST_GATES 256
#define DTYPES 16

typedef struct {
    i64 arguments;        /* of the operator */
    i64 argument;         /* the tensor that decides */
    i64 smallest[DTYPES]; /* elements, by torch's number of the dtype */
    i64 alone[DTYPES];    /* the same for a batch of 1 */
    i64 only_strided;     /* a tensor whose last stride is 1 is not wanted */
    i64 unusual_keys;     /* with one of these dispatch keys, a tensor may have no plain size: Python decides */
} GateRule;

/* `functions` are those of torch that `Torch` in gate.c lists. */
EXPORT void gate_connect(void **functions);

/* The newest kernel of an operator for a dispatch key. */
EXPORT i64 gate_find_kernel(const char *name, const char *overload, i64 dispatch_key);

/* Puts gate number `slot` before the kernel `python`. It acts once torch has recomputed the operator's table. */
EXPORT void gate_open(i64 slot, void *python, void *original);

EXPORT void gate_set_rule(i64 slot, const GateRule *rule);

/* This thread's next call through that gate goes to torch's own kernel. -1 takes that back. */
EXPORT void gate_bypass(i64 slot);
