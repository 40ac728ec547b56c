/* Holds a few kernels against plain loops, on a processor for which there is no Python here. */
#include <stdio.h>
#include <stdlib.h>

#include "attention.h"
#include "dropout.h"
#include "gelu.h"
#include "softmax.h"
#include "transposes.h"

void *PyFloat_Type, *PyLong_Type, *PyUnicode_Type, *_Py_NoneStruct; /* the library expects to find itself in Python */

enum { ROWS = 67, COLUMNS = 501, COUNT = ROWS * COLUMNS, HEAD = 20 };
static float in[COUNT], out[COUNT];
static uint8_t mask[COUNT];

static void expect(const char *name, double got, double wanted, double tolerance) {
    if (fabs(got - wanted) <= tolerance * (1 + fabs(wanted))) return;
    printf("%s gives %g, not %g\n", name, got, wanted);
    exit(1);
}

int main(void) {
    for (int i = 0; i < COUNT; i++) in[i] = 3 * sin(i * 1.7);

    gelu(0, in, out, COUNT);
    for (int i = 0; i < COUNT; i++) expect("gelu", out[i], in[i] / 2 * (1 + erf(in[i] / sqrt(2))), 1e-6);

    transpose_each(in, out, 1, ROWS, COLUMNS);
    for (int i = 0; i < COUNT; i++) expect("transpose_each", out[i % COLUMNS * ROWS + i / COLUMNS], in[i], 0);

    log_softmax(in, out, ROWS, COLUMNS);
    for (int at = 0; at < COUNT; at += COLUMNS) {
        double sum = 0;
        for (int i = 0; i < COLUMNS; i++) sum += exp(in[at + i]);
        for (int i = 0; i < COLUMNS; i++) expect("log_softmax", out[at + i], in[at + i] - log(sum), 1e-6);
    }

    double kept = 0;
    dropout(in, out, mask, COUNT, 0.25, 7);
    for (int i = 0; i < COUNT; i++) expect("dropout", out[i], in[i] * mask[i] / 0.75, 1e-6), kept += mask[i];
    expect("the share that dropout keeps", kept / COUNT, 0.75, 0.01);

    const Heads x = {in, 0, 0, HEAD};
    attention(&(Attention){1, 1, 1, ROWS, ROWS, HEAD, HEAD, .causal = 1, .scale = 0.1, .q = x, .k = x, .v = x, .out = {out, 0, 0, HEAD}});
    for (int query = 0; query < ROWS; query++) {
        double sums[HEAD] = {0}, total = 0;
        for (int key = 0; key <= query; key++) {
            double score = 0;
            for (int i = 0; i < HEAD; i++) score += 0.1 * in[query * HEAD + i] * in[key * HEAD + i];
            for (int i = 0; i < HEAD; i++) sums[i] += exp(score) * in[key * HEAD + i];
            total += exp(score);
        }
        for (int i = 0; i < HEAD; i++) expect("attention", out[query * HEAD + i], sums[i] / total, 1e-5);
    }
}
