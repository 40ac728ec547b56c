/* The update rules, for one precision. optimizers.c includes this twice, with REAL, NAMED() and ROOT() defined. */
typedef REAL NAMED(reals) __attribute__((vector_size(4 * WIDTH), aligned(sizeof(REAL))));
#define reals NAMED(reals)

INLINE reals NAMED(select)(__typeof__((reals){0} < 0) where, reals yes, reals no) {
    return (reals)choose((ints)where, (floats)yes, (floats)no);
}

/* In torch's two forms, of which one is exact at each end. */
INLINE reals NAMED(lerp)(reals from, reals to, REAL weight) {
    return weight < (REAL).5 ? from + weight * (to - from) : to - (1 - weight) * (to - from);
}

/* An average of zero gradients would decay to a denormal and stay one, which many processors compute slowly. */
INLINE reals NAMED(flushed)(reals x) {
    const REAL least = sizeof(REAL) == 4 ? FLT_MIN : DBL_MIN;
    return NAMED(select)((x < least) & (x > -least), (reals){0}, x);
}

/* `count` is a multiple of the vector's length. */
INLINE void NAMED(apply_rule)(int rule, const UpdateOptions *options, const struct row *row, REAL *const *arrays,
                              i64 count) {
    const UpdateOptions o = *options;
    REAL *const parameter = arrays[0], *const gradient = arrays[1];
    REAL *const first = arrays[2], *const second = arrays[3], *const third = arrays[4];
    const REAL rate = row->rate, correction = row->correction, eps = o.eps, sign = o.maximize ? -1 : 1;
    const REAL decay = o.decoupled_weight_decay ? 0 : o.weight_decay, kept = row->kept;
    const REAL fresh1 = 1 - o.beta1, beta2 = o.beta2, fresh2 = 1 - o.beta2, momentum = o.momentum, damped = 1 - o.dampening;
#define AT(array) (*(reals *)((array) + i))
    for (i64 i = 0; i < count; i += sizeof(reals) / sizeof(REAL)) {
        reals p = AT(parameter), g = sign * AT(gradient);
        if (decay != 0) g += decay * p;
        if (rule == ADAM) {
            reals mean = NAMED(flushed)(NAMED(lerp)(AT(first), g, fresh1)), square = beta2 * AT(second) + fresh2 * g * g;
            AT(first) = mean, AT(second) = square;
            if (o.amsgrad) AT(third) = square = NAMED(select)((AT(third) > square) | (AT(third) != AT(third)), AT(third), square);
            p *= kept, g = mean / (ROOT(square) * correction + eps);
        } else if (rule == RMSPROP) {
            reals square = AT(first) = beta2 * AT(first) + fresh2 * g * g;
            if (o.centered) {
                REAL *const means = momentum != 0 ? third : second;
                const reals mean = AT(means) = NAMED(flushed)(NAMED(lerp)(AT(means), g, fresh2));
                square -= mean * mean;
            }
            g /= ROOT(square) + eps;
            if (momentum != 0) g = AT(second) = NAMED(flushed)(momentum * AT(second) + g);
        } else if (rule == ADAGRAD) {
            const reals sum = AT(first) += g * g;
            g /= ROOT(sum) + eps;
        } else if (momentum != 0) {
            const reals buffer = AT(first) = NAMED(flushed)(momentum * AT(first) + damped * g);
            g = o.nesterov ? g + momentum * buffer : buffer;
        }
        AT(parameter) = p - rate * g;
    }
}

static __attribute__((noinline)) void NAMED(update_vectors)(const UpdateOptions *options, const struct row *row,
                                                            REAL *const *arrays, i64 count) {
#define RULE(name) if (options->rule == name) NAMED(apply_rule)(name, options, row, arrays, count)
    RULE(ADAM); else RULE(SGD); else RULE(RMSPROP); else RULE(ADAGRAD);
}

static void NAMED(update_elements)(const UpdateOptions *options, const struct row *row, i64 first, i64 end) {
    enum { LANE_COUNT = sizeof(reals) / sizeof(REAL) };
    const i64 left = (end - first) % LANE_COUNT;
    REAL *arrays[MOST_ARRAYS] = {0}, tails[MOST_ARRAYS][LANE_COUNT] = {{0}};
    for (int a = 0; a < row->count; a++) arrays[a] = (REAL *)row->arrays[a] + first;
    NAMED(update_vectors)(options, row, arrays, end - first - left);
    if (!left) return;
    for (int a = 0; a < row->count; a++) arrays[a] = memcpy(tails[a], (REAL *)row->arrays[a] + end - left, left * sizeof(REAL));
    NAMED(update_vectors)(options, row, arrays, LANE_COUNT);
    for (int a = 0; a < row->count; a++)
        if (a != 1) memcpy((REAL *)row->arrays[a] + end - left, tails[a], left * sizeof(REAL));
}

#undef reals
#undef REAL
#undef NAMED
#undef ROOT
