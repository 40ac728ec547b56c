#pragma once
#include "vectors.h"

/* [batch, head, row, column] with adjacent columns, and these strides. A tensor that is not given has no data. */
typedef struct {
    float *data;
    i64 batch, head, row;
} Heads;

typedef struct {
    i64 batch, heads, key_heads, queries, keys, width, value_width, causal;
    double scale, p;
    i64 seed;    /* of dropout, whose mask is the one that `dropout` draws for [batch, heads, queries, keys] */
    Heads q;     /* [batch, heads, queries, width] */
    Heads k;     /* [batch, key_heads, keys, width] */
    Heads v;     /* [batch, key_heads, keys, value_width] */
    Heads mask;  /* [batch, heads, queries, keys], added to the scores */
    Heads out;   /* [batch, heads, queries, value_width] */
    Heads log_sums; /* [batch, heads, queries, 1], of the exponentials of the scores */
} Attention;

/* Fills `out`, and `log_sums` if it is given. */
EXPORT Status attention(const Attention *a);

/* Each gradient has the shape of its tensor. `out` and `log_sums` are given both or not at all, and not with dropout. */
EXPORT Status attention_backward(const Attention *a, const Heads *dout, const Heads *dq, const Heads *dk, const Heads *dv,
                                 const Heads *dmask);
