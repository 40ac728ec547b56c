#include "rnn.h"

#include "matrices.h"
#include "scratch.h"

#define ROWS 24 /* of the batch at a time */

/* A thread's share: the hidden units `first` to `end`, of the rows `row`, `row + stride`, ... */
typedef struct {
    i64 first, end, row, stride, waits;
} Share;

/* Threads that split the batch never wait for each other, but each reads all the weights. So they split the
   hidden units, and meet at every step, if the weights outgrow a core's cache or the batch is small. */
static Share share_of(const RnnSizes *n) {
    const i64 threads = omp_get_num_threads(), thread = omp_get_thread_num(), panels = ceil_div(n->hidden, PANEL);
    const i64 bytes = sizeof(float) * n->gates * n->hidden * n->hidden;
    const int by_rows = bytes <= (n->batch >= 6 * threads ? 1 << 20 : 1 << 17);
    const i64 columns = by_rows ? 1 : MIN(threads, panels), column = thread % columns, stride = threads / columns;
    return (Share){column * panels / columns * PANEL, MIN((column + 1) * panels / columns * PANEL, n->hidden),
                   thread / columns < stride ? thread / columns : n->batch, stride, columns > 1};
}

INLINE int is_parallel(const RnnSizes *n) { return n->steps * n->batch * n->gates * n->hidden >= PARALLEL_FROM; }

#define GET(array) load_some(array, count, 0)
#define PUT(array, value) store_some(array, count, value)

/* `gates` holds the input's part and is left with the activations. `product` is the hidden state's part. */
INLINE void step_cell(const RnnSizes *n, i64 count, float *gates, const float *product, const float *bias, float *extra,
                      float *earlier_c, float *h, float *c, float *out) {
    const i64 hidden = n->hidden;
#define RECURRENT(gate) (load(product + gate * PANEL) + GET(bias + gate * hidden))
#define BOTH(gate) (GET(gates + gate * hidden) + RECURRENT(gate))
    floats result;
    if (n->cell == GRU) {
        floats reset = sigmoid_of(BOTH(0)), update = sigmoid_of(BOTH(1)), recurrent = RECURRENT(2);
        floats new = tanh_of(GET(gates + 2 * hidden) + reset * recurrent);
        result = (GET(h) - new) * update + new;
        PUT(gates, reset), PUT(gates + hidden, update), PUT(gates + 2 * hidden, new), PUT(extra, recurrent);
    } else if (n->cell == LSTM) {
        floats in = sigmoid_of(BOTH(0)), forget = sigmoid_of(BOTH(1)), new = tanh_of(BOTH(2)), show = sigmoid_of(BOTH(3));
        floats earlier = GET(c), cell = forget * earlier + in * new, squashed = tanh_of(cell);
        result = show * squashed;
        PUT(gates, in), PUT(gates + hidden, forget), PUT(gates + 2 * hidden, new), PUT(gates + 3 * hidden, show);
        PUT(earlier_c, earlier), PUT(c, cell), PUT(extra, squashed);
    } else {
        result = n->cell == TANH ? tanh_of(BOTH(0)) : larger(splat(0), BOTH(0));
        PUT(gates, result);
    }
    PUT(h, result), PUT(out, result);
}

Status rnn(const RnnSizes *n, const i64 *starts, const float *weights, const float *bias, float *gates,
         float *earlier_h, float *extra, float *earlier_c, float *h, float *c, float *out) {
    const i64 hidden = n->hidden, wide = n->gates * hidden;
    float *packed = scratch_floats(wide * round_up(hidden, PANEL));
    if (!packed) return OUT_OF_MEMORY;
#pragma omp parallel if (is_parallel(n))
    {
#pragma omp for collapse(2)
        for (i64 unit = 0; unit < hidden; unit += PANEL)
            for (i64 gate = 0; gate < n->gates; gate++)
                transpose(MIN(hidden - unit, PANEL), hidden, weights + (gate * hidden + unit) * hidden, hidden,
                          packed + unit * wide + gate * hidden * PANEL, PANEL, PANEL, 1);
        const Share s = share_of(n);
        float products[ROWS][4 * PANEL] __attribute__((aligned(64)));
        for (i64 step = 0; step < n->steps; step++) {
            const i64 t = n->reverse ? n->steps - 1 - step : step, start = starts[t], batch = starts[t + 1] - start;
            for (i64 row = s.row; row < batch; row += s.stride)
                memcpy(earlier_h + (start + row) * hidden + s.first, h + row * hidden + s.first, 4 * (s.end - s.first));
            if (s.waits) {
#pragma omp barrier
            }
            for (i64 unit = s.first; unit < s.end; unit += PANEL)
                for (i64 first = s.row; first < batch; first += ROWS * s.stride) {
                    const i64 rows = MIN(ceil_div(batch - first, s.stride), ROWS), units = MIN(hidden - unit, PANEL);
                    for (i64 gate = 0; gate < n->gates; gate++)
                        multiply(rows, round_up(units, WIDTH), hidden, earlier_h + (start + first) * hidden,
                                 s.stride * hidden, 1, packed + unit * wide + gate * hidden * PANEL, PANEL,
                                 products[0] + gate * PANEL, 4 * PANEL, 0);
                    for (i64 i = 0; i < rows; i++)
                        for (i64 j = unit; j < unit + units; j += WIDTH) {
                            const i64 row = first + i * s.stride, token = start + row, at = token * hidden + j;
                            step_cell(n, hidden - j, gates + token * wide + j, products[i] + j - unit, bias + j,
                                      extra + at, earlier_c + at, h + row * hidden + j, c + row * hidden + j,
                                      out + token * n->out_row + j);
                        }
                }
        }
    }
    return DONE;
}

/* Leaves in dh only what does not pass through the weights. */
INLINE void step_cell_back(const RnnSizes *n, i64 count, const float *gates, const float *earlier_h, const float *extra,
                           const float *earlier_c, const float *dout, float *dh, float *dc, float *dinput,
                           float *drecurrent) {
    const i64 hidden = n->hidden;
    floats gradient = GET(dh) + GET(dout), direct = {0};
    if (n->cell == GRU) {
        floats reset = GET(gates), update = GET(gates + hidden), new = GET(gates + 2 * hidden);
        floats dnew = gradient * (1 - update) * (1 - new * new), dreset = dnew * GET(extra) * reset * (1 - reset);
        floats dupdate = gradient * (GET(earlier_h) - new) * update * (1 - update);
        direct = gradient * update;
        PUT(dinput, dreset), PUT(dinput + hidden, dupdate), PUT(dinput + 2 * hidden, dnew);
        PUT(drecurrent, dreset), PUT(drecurrent + hidden, dupdate), PUT(drecurrent + 2 * hidden, dnew * reset);
    } else if (n->cell == LSTM) {
        floats in = GET(gates), forget = GET(gates + hidden), new = GET(gates + 2 * hidden), show = GET(gates + 3 * hidden);
        floats squashed = GET(extra), dcell = GET(dc) + gradient * show * (1 - squashed * squashed);
        PUT(dinput, dcell * new * in * (1 - in));
        PUT(dinput + hidden, dcell * GET(earlier_c) * forget * (1 - forget));
        PUT(dinput + 2 * hidden, dcell * in * (1 - new * new));
        PUT(dinput + 3 * hidden, gradient * squashed * show * (1 - show));
        PUT(dc, dcell * forget);
    } else {
        floats result = GET(gates);
        PUT(dinput, n->cell == TANH ? gradient * (1 - result * result) : choose(result <= 0, splat(0), gradient));
    }
    PUT(dh, direct);
}

Status rnn_backward(const RnnSizes *n, const i64 *starts, const float *weights, const float *gates,
                  const float *earlier_h, const float *extra, const float *earlier_c, float *dh, float *dc,
                  const float *dout, float *dinput, float *drecurrent, float *sums) {
    const i64 hidden = n->hidden, wide = n->gates * hidden;
    float *packed = scratch_floats(wide * round_up(hidden, PANEL));
    if (!packed) return OUT_OF_MEMORY;
#pragma omp parallel if (is_parallel(n))
    {
#pragma omp for collapse(2)
        for (i64 unit = 0; unit < hidden; unit += PANEL)
            for (i64 row = 0; row < wide; row += hidden)
                copy_rows(hidden, MIN(hidden - unit, PANEL), weights + row * hidden + unit, hidden,
                          packed + unit * wide + row * PANEL, PANEL, PANEL, 1);
        const Share s = share_of(n);
        float products[ROWS][PANEL] __attribute__((aligned(64)));
        for (i64 step = 0; step < n->steps; step++) {
            const i64 t = n->reverse ? step : n->steps - 1 - step, start = starts[t], batch = starts[t + 1] - start;
            for (i64 row = s.row; row < batch; row += s.stride)
                for (i64 j = s.first; j < s.end; j += WIDTH) {
                    const i64 token = start + row, at = token * hidden + j, gate = token * wide + j;
                    step_cell_back(n, hidden - j, gates + gate, earlier_h + at, extra + at, earlier_c + at,
                                   dout + token * n->out_row + j, dh + row * hidden + j, dc + row * hidden + j,
                                   dinput + gate, drecurrent + gate);
                    for (i64 k = 0, count = hidden - j; k < wide; k += hidden) {
                        float *sum = sums + 2 * row * wide + k + j;
                        PUT(sum, GET(sum) + GET(dinput + gate + k));
                        PUT(sum + wide, GET(sum + wide) + GET(drecurrent + gate + k));
                    }
                }
            if (s.waits) {
#pragma omp barrier
            }
            for (i64 unit = s.first; unit < s.end; unit += PANEL)
                for (i64 first = s.row; first < batch; first += ROWS * s.stride) {
                    const i64 rows = MIN(ceil_div(batch - first, s.stride), ROWS), units = MIN(hidden - unit, PANEL);
                    multiply(rows, round_up(units, WIDTH), wide, drecurrent + (start + first) * wide, s.stride * wide, 1,
                             packed + unit * wide, PANEL, products[0], PANEL, 0);
                    for (i64 i = 0; i < rows; i++)
                        for (i64 j = 0; j < units; j += WIDTH) {
                            float *to = dh + (first + i * s.stride) * hidden + unit + j;
                            store_some(to, units - j, load_some(to, units - j, 0) + load(products[i] + j));
                        }
                }
        }
    }
    return DONE;
}
