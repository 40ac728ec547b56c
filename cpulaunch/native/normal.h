#pragma once
#include "vectors.h"

/* GELU is x times a distribution function. Returns that, and sets its derivative. */
INLINE floats gelu_distribution(int by_tanh, floats x, floats *density) {
    if (by_tanh) { /* (1 + tanh u) / 2 is the sigmoid of 2u */
        const float linear = 2 * 0.7978845608028654, cubic = 2 * 0.7978845608028654 * 0.044715;
        floats small = exp_of(minus_abs(x * (linear + cubic * x * x))), large = 1 / (1 + small);
        *density = small * large * large * (linear + 3 * cubic * x * x);
        return choose(x < 0, small * large, large);
    }
    /* Abramowitz and Stegun's 7.1.26, as in torch: erf to within 1.5e-7 */
    floats bell = exp_of(-.5f * x * x), t = 1 / (1 - (float)(0.3275911 * M_SQRT1_2) * minus_abs(x));
    floats series = (((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
    floats tail = .5f * t * bell * series;
    *density = bell * 0.3989422804f;
    return choose(x < 0, tail, 1 - tail);
}
