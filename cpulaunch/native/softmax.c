/* Each row is read from memory once, and stays in the cache for the passes that follow. */
#include "softmax.h"

INLINE float peak_of(const float *row, i64 width) {
    floats peak = splat(-INFINITY);
    for (i64 i = 0; i < width; i += WIDTH) peak = larger(load_some(row + i, width - i, -INFINITY), peak);
    return max_of(peak);
}

/* Sums e^(x - peak), and stores the terms if `terms` is given. Long rows are summed in pieces, to keep their digits. */
INLINE float sum_exp(const float *row, i64 width, float peak, float *terms) {
    floats sum = {0};
    for (i64 start = 0; start < width; start += 64 * WIDTH) {
        floats piece = {0};
        for (i64 i = start; i < MIN(start + 64 * WIDTH, width); i += WIDTH) {
            floats term = exp_of(load_some(row + i, width - i, -INFINITY) - peak);
            piece += term;
            if (terms) store_some(terms + i, width - i, term);
        }
        sum += piece;
    }
    return sum_of(sum);
}

INLINE float sum_less(const float *row, i64 width, float less) {
    floats sum = {0};
    for (i64 i = 0; i < width; i += WIDTH) sum += load_some(row + i, width - i, less) - less;
    return sum_of(sum);
}

void log_softmax(const float *in, float *out, i64 rows, i64 width) {
#pragma omp parallel for
    for (i64 at = 0; at < rows * width; at += width) {
        const float *x = in + at, peak = peak_of(x, width), log_sum = logf(sum_exp(x, width, peak, 0));
        for (i64 i = 0; i < width; i += WIDTH)
            store_some(out + at + i, width - i, load_some(x + i, width - i, 0) - peak - log_sum);
    }
}

void log_softmax_backward(const float *gradient, const float *result, float *out, i64 rows, i64 width) {
#pragma omp parallel for
    for (i64 at = 0; at < rows * width; at += width) {
        const float sum = sum_less(gradient + at, width, 0);
        for (i64 i = at, count = width; count > 0; i += WIDTH, count -= WIDTH)
            store_some(out + i, count, load_some(gradient + i, count, 0) - exp_of(load_some(result + i, count, 0)) * sum);
    }
}

double cross_entropy_shares(i64 *targets, const float *weights, i64 ignored, i64 mean, float *shares, i64 rows, i64 width) {
    double total = 0;
    for (i64 row = 0; row < rows; row++) {
        if (targets[row] == ignored) targets[row] = -1;
        else if (targets[row] < 0 || targets[row] >= width) return 0;
        total += shares[row] = targets[row] < 0 ? 0 : weights ? weights[targets[row]] : 1;
    }
    for (i64 row = 0; mean && row < rows; row++) shares[row] /= total;
    return total;
}

void cross_entropy(const float *logits, const i64 *targets, const float *shares, double smoothing, float *losses,
                   float *slopes, i64 rows, i64 width) {
#pragma omp parallel for schedule(static, 1) /* ignored rows come in runs */
    for (i64 row = 0; row < rows; row++) {
        const float *x = logits + row * width, share = shares[row], sure = 1 - smoothing, spread = smoothing / width;
        float *slope = slopes ? slopes + row * width : 0;
        if (targets[row] < 0) {
            losses[row] = 0;
            if (!slope) continue;
            const float fill = isnan(sum_less(x, width, peak_of(x, width))) ? NAN : 0; /* torch takes 0 times the softmax */
            for (i64 i = 0; i < width; i += WIDTH) store_some(slope + i, width - i, splat(fill));
            continue;
        }
        const float peak = peak_of(x, width), sum = sum_exp(x, width, peak, slope);
        const float target = sure * (x[targets[row]] - peak) + (smoothing ? spread * sum_less(x, width, peak) : 0);
        losses[row] = share * (logf(sum) - target);
        if (!slope) continue;
        for (i64 i = 0; i < width; i += WIDTH)
            store_some(slope + i, width - i, load_some(slope + i, width - i, 0) * (share / sum) - share * spread);
        slope[targets[row]] -= share * sure;
    }
}
