/* One direction of one recurrent layer, over a packed sequence: step t has the tokens starts[t] to starts[t + 1]. */
#pragma once
#include "vectors.h"

enum { TANH, RELU, GRU, LSTM };

typedef struct {
    i64 cell, gates, hidden, batch, steps, reverse;
    i64 out_row; /* floats from one token to the next, in `out` and `dout` */
} RnnSizes;

/* starts: [steps + 1]. weights: [gates * hidden, hidden]. bias: [gates * hidden]. out: [tokens, hidden].
   h, c: [batch, hidden], which go from the first state to the last.
   gates: [tokens, gates * hidden] holds the input's part, and is left with the activations.
   earlier_h, extra, earlier_c: [tokens, hidden], for the backward pass. A cell does not touch those that it lacks. */
EXPORT Status rnn(const RnnSizes *n, const i64 *starts, const float *weights, const float *bias, float *gates,
                  float *earlier_h, float *extra, float *earlier_c, float *h, float *c, float *out);

/* dh, dc go from the last state's gradient to the first's.
   dinput, drecurrent: [tokens, gates * hidden] get the gradients of the gates' two parts, and are one array except in a GRU.
   sums: [batch, 2, gates * hidden] gets both added over time, for the biases. */
EXPORT Status rnn_backward(const RnnSizes *n, const i64 *starts, const float *weights, const float *gates,
                           const float *earlier_h, const float *extra, const float *earlier_c, float *dh, float *dc,
                           const float *dout, float *dinput, float *drecurrent, float *sums);
