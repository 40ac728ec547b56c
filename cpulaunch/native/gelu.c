#include "gelu.h"

#include "normal.h"

void gelu(i64 by_tanh, const float *in, float *out, i64 count) {
#pragma omp parallel for
    for (i64 i = 0; i < count; i += WIDTH) {
        floats x = load_some(in + i, count - i, 0), density;
        store_some(out + i, count - i, x * gelu_distribution(by_tanh, x, &density));
    }
}

void gelu_backward(i64 by_tanh, const float *in, const float *gradient, float *out, i64 count) {
#pragma omp parallel for
    for (i64 i = 0; i < count; i += WIDTH) {
        floats x = load_some(in + i, count - i, 0), density, below = gelu_distribution(by_tanh, x, &density);
        store_some(out + i, count - i, load_some(gradient + i, count - i, 0) * (below + x * density));
    }
}
