#pragma once
#include "handles.h"

enum { ADAM, SGD, RMSPROP, ADAGRAD };

/* A parameter group's options but its rate, by torch's names. RMSprop's alpha is `beta2`. */
typedef struct {
    i64 rule;
    double weight_decay;
    i64 maximize;
    double eps;
    double beta1;
    double beta2;
    i64 amsgrad;
    i64 decoupled_weight_decay;
    double momentum;
    double dampening;
    i64 nesterov;
    i64 centered;
    double lr_decay;
} UpdateOptions;

/* Takes one step. All three are lists; `state` has for each parameter in turn
       Adam     step, exp_avg, exp_avg_sq, and with amsgrad max_exp_avg_sq
       SGD      with momentum momentum_buffer
       RMSprop  step, square_avg, with momentum momentum_buffer, and if centered grad_avg
       Adagrad  step, sum
   Returns 1, or writes nothing and returns 0 unless each parameter is dense, and its gradient and state are like it.
   With `dry_run` it only answers. */
EXPORT i64 optimizer_update(const UpdateOptions *options, double lr, PyObject *parameters, PyObject *gradients,
                            PyObject *state, i64 dry_run);
