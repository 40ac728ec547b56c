/* Runs a list of operations on the rows of a batch, a block of rows at a time, so that what lies between them stays
   in the cache. programs.py writes the lists. */
#pragma once
#include "handles.h"

/* expressions.py has the same order, and says what each does. */
enum {
    LINEAR, LINEAR_BACK, OUTER, COLUMN_SUMS, SPREAD, SLICE, PLACE, ZERO, AFFINE, MUL, TANH, TANH_BACK, SIGMOID,
    SIGMOID_BACK, RELU, RELU_BACK, LEAKY, LEAKY_BACK, ELU, ELU_BACK, SOFTPLUS, NORMAL_CDF, EXP, LOG, DIV, FLOOR, ROW_SUMS,
    WIDEN, LOGSUMEXP, LOAD, STORE
};

/* slots[out] = operation(slots[a], slots[b], alpha, beta) + slots[addend]. An operand that is absent is -1. */
typedef struct {
    i64 operation;
    i64 out;
    i64 a;
    i64 b;
    i64 addend;
    double alpha;
    double beta;
} Instruction;

/* A value is [rows of the batch, width] if its height is 0, [width] if it is -1, and else [height, width]. */
typedef struct {
    i64 height;
    i64 width;
    i64 squeezed; /* its tensor lacks the last dimension, which would be 1 */
    i64 padded;   /* its tensor's rows are whole vectors, which spares a copy */
    i64 tensor; /* its index among the tensors, or -1 */
    i64 buffer; /* values of the batch that have the same one are never alive together, and have one width */
} Slot;

typedef struct {
    const Instruction *instructions;
    i64 instruction_count;
    const Slot *slots;
    i64 slot_count;
    i64 input_count;
    i64 output_count;
    i64 most_rows; /* torch is as fast with more */
} Program;

EXPORT i64 vector_width(void);

/* The dimensions that the batch's rows have in each tensor. */
struct batch {
    i64 dim, sizes[MOST_DIMENSIONS];
};

/* `tensors` has the inputs, and gets new references to the outputs after them. A batch whose `dim` is -1 is set from
   the first input. Returns 1, or 0 if a tensor is not float32, or has another shape or unusual strides. */
int run_program(const Program *program, PyObject **tensors, struct batch *batch);
