/* A thread takes BLOCK queries of one head at a time, and holds their scores as [key][query]. A vector then spans
   queries, so softmax needs no sums across lanes, and keys and values are read where they lie. */
#include "matrices.h"
#include "random.h"

#define BLOCK 64 /* as in attention.py, which sizes the scratch memory */

typedef struct {
    i64 batch, heads, key_heads, queries, keys, width, value_width, causal, threads, room;
} Sizes;

/* [batch, head, row, column] with adjacent columns. */
typedef struct {
    float *data;
    i64 batch, head, row;
} Tensor;

typedef struct {
    Tensor q, k, v, mask, out; /* `out` is its gradient in the backward pass */
    Tensor dq, dk, dv, dmask;
} Tensors;

typedef struct {
    i64 batch, head, key_head, first, queries, lanes, keys;
} Block;

INLINE float *row_of(Tensor t, i64 batch, i64 head, i64 row) {
    return t.data + batch * t.batch + head * t.head + row * t.row;
}
#define OF_QUERIES(t) row_of(t, b.batch, b.head, b.first)
#define OF_KEYS(t) row_of(t, b.batch, b.key_head, 0)

/* Leaves out the last keys, where no query of the block may see them. */
static Block block_of(const Sizes *n, const Tensors *t, i64 batch, i64 head, i64 index) {
    Block b = {batch, head, head / (n->heads / n->key_heads), index * BLOCK};
    b.queries = MIN(n->queries - b.first, BLOCK);
    b.lanes = round_up(b.queries, WIDTH);
    b.keys = n->causal ? MIN(n->keys, b.first + b.queries) : n->keys;
    if (t->mask.data) {
        i64 seen = 1;
        for (i64 i = t->mask.row ? b.queries - 1 : 0; i >= 0; i--) {
            const float *mask = OF_QUERIES(t->mask) + i * t->mask.row;
            i64 end = b.keys;
            while (end > seen && mask[end - 1] == -INFINITY) end--;
            seen = end;
        }
        b.keys = seen;
    }
    return b;
}

static void score(const Sizes *n, const Tensors *t, Block b, float scale, float *scores, float *turned) {
    transpose(b.queries, n->width, OF_QUERIES(t->q), t->q.row, turned, BLOCK, b.lanes, scale);
    if (t->mask.data) transpose(b.queries, b.keys, OF_QUERIES(t->mask), t->mask.row, scores, BLOCK, b.lanes, 1);
    multiply(b.keys, b.lanes, n->width, OF_KEYS(t->k), t->k.row, 1, turned, BLOCK, scores, BLOCK, !!t->mask.data);
    if (n->causal)
        for (i64 key = b.first + 1; key < b.keys; key++)
            for (i64 lane = 0; lane < key - b.first; lane += WIDTH) {
                float *at = scores + key * BLOCK + lane;
                store(at, choose((ints)LANES < (int)(key - b.first - lane), splat(-INFINITY), load(at)));
            }
}

/* Finite even where all keys are masked, so that such a query's weights come out as 0. */
INLINE floats peak_of(const float *scores, i64 keys) {
    floats even = splat(-0x1.fffffep127f), odd = even;
    for (i64 key = 0; key < keys; key += 2) {
        even = larger(load(scores + key * BLOCK), even);
        odd = larger(load(scores + MIN(key + 1, keys - 1) * BLOCK), odd);
    }
    return larger(even, odd);
}

INLINE floats inverse_of(floats sum) { return choose(sum == 0, splat(0), 1 / sum); }

INLINE void factors_of(floats factors[DRAWS], const Sizes *n, Block b, Dropout dropout, i64 lane, i64 key) {
    if (dropout.threshold == INT32_MIN) {
        UNROLLED for (int i = 0; i < DRAWS; i++) factors[i] = splat(1);
    } else {
        draw_factors(factors, dropout, b.first + lane, key / DRAWS, b.batch * n->heads + b.head);
    }
}

static void forward_block(const Sizes *n, const Tensors *t, Block b, float scale, Dropout dropout, float *scores) {
    float *turned = scores + n->keys * BLOCK;
    floats inverse[BLOCK / WIDTH];
    score(n, t, b, scale, scores, turned);
    for (i64 lane = 0; lane < b.lanes; lane += WIDTH) {
        floats peak = peak_of(scores + lane, b.keys), sum = {0}, factors[DRAWS];
        for (i64 key = 0; key < b.keys; key += DRAWS) {
            factors_of(factors, n, b, dropout, lane, key);
            UNROLLED for (int i = 0; i < DRAWS; i++) {
                if (key + i == b.keys) break;
                float *at = scores + (key + i) * BLOCK + lane;
                floats weight = exp_of(load(at) - peak);
                sum += weight;
                store(at, weight * factors[i]);
            }
        }
        inverse[lane / WIDTH] = inverse_of(sum);
    }
    multiply(n->value_width, b.lanes, b.keys, OF_KEYS(t->v), 1, t->v.row, scores, BLOCK, turned, BLOCK, 0);
    for (float *row = turned; row < turned + n->value_width * BLOCK; row += BLOCK)
        for (i64 lane = 0; lane < b.lanes; lane += WIDTH) store(row + lane, load(row + lane) * inverse[lane / WIDTH]);
    transpose(n->value_width, b.queries, turned, BLOCK, OF_QUERIES(t->out), t->out.row, n->value_width, 1);
}

void attention(const Sizes *n, const Tensors *t, double scale, double p, i64 seed, float *scratch) {
    const i64 blocks = ceil_div(n->queries, BLOCK), tasks = n->batch * n->heads * blocks;
    i64 next = 0; /* causal and padded blocks differ in cost */
#pragma omp parallel num_threads(n->threads)
    for (i64 task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < tasks;) {
        Block b = block_of(n, t, task / blocks / n->heads, task / blocks % n->heads, blocks - 1 - task % blocks);
        forward_block(n, t, b, scale, dropout_of(p, seed), scratch + omp_get_thread_num() * n->room);
    }
}

/* Turns the scores into the weights after dropout, and those weights' gradients into the scores'. */
static void differentiate(const Sizes *n, Block b, Dropout dropout, float *scores, float *gradients) {
    for (i64 lane = 0; lane < b.lanes; lane += WIDTH) {
        floats peak = peak_of(scores + lane, b.keys), sum = {0}, mean = {0}, factors[DRAWS];
        for (i64 key = 0; key < b.keys; key += DRAWS) {
            factors_of(factors, n, b, dropout, lane, key);
            UNROLLED for (int i = 0; i < DRAWS; i++) {
                if (key + i == b.keys) break;
                const i64 at = (key + i) * BLOCK + lane;
                floats weight = exp_of(load(scores + at) - peak), gradient = load(gradients + at) * factors[i];
                sum += weight, mean += weight * gradient;
                store(gradients + at, gradient);
                store(scores + at, choose(factors[i] == 0, -weight, weight)); /* the sign marks a dropped one */
            }
        }
        const floats inverse = inverse_of(sum);
        mean *= inverse;
        for (i64 at = lane; at < b.keys * BLOCK; at += BLOCK) {
            floats weight = load(scores + at) * inverse;
            store(gradients + at, minus_abs(weight) * (mean - load(gradients + at)));
            store(scores + at, larger(splat(0), weight) * dropout.scale);
        }
    }
}

static void backward_block(const Sizes *n, const Tensors *t, Block b, float scale, Dropout dropout, float *dk, float *dv,
                           float *scores) {
    const i64 width = round_up(n->width, WIDTH), value_width = round_up(n->value_width, WIDTH);
    float *gradients = scores + n->keys * BLOCK, *turned = gradients + n->keys * BLOCK;
    score(n, t, b, scale, scores, turned);
    transpose(b.queries, n->value_width, OF_QUERIES(t->out), t->out.row, turned, BLOCK, b.lanes, 1);
    multiply(b.keys, b.lanes, n->value_width, OF_KEYS(t->v), t->v.row, 1, turned, BLOCK, gradients, BLOCK, 0);
    differentiate(n, b, dropout, scores, gradients);
    copy_rows(b.queries, n->value_width, OF_QUERIES(t->out), t->out.row, turned, value_width, value_width, 1);
    multiply(b.keys, value_width, b.queries, scores, BLOCK, 1, turned, value_width, dv, value_width, 1);
    copy_rows(b.queries, n->width, OF_QUERIES(t->q), t->q.row, turned, width, width, scale);
    multiply(b.keys, width, b.queries, gradients, BLOCK, 1, turned, width, dk, width, 1);
    multiply(n->width, b.lanes, b.keys, OF_KEYS(t->k), 1, t->k.row, gradients, BLOCK, turned, BLOCK, 0);
    transpose(n->width, b.queries, turned, BLOCK, OF_QUERIES(t->dq), t->dq.row, n->width, scale);
    if (t->dmask.data) transpose(b.keys, b.queries, gradients, BLOCK, OF_QUERIES(t->dmask), t->dmask.row, n->keys, 1);
}

/* The blocks that share a key head are dealt to `parts` tasks, each with a batch of its own in dk and dv. */
void attention_backward(const Sizes *n, const Tensors *t, double scale, double p, i64 seed, float *scratch, i64 parts) {
    const i64 blocks = ceil_div(n->queries, BLOCK), group = n->heads / n->key_heads;
    const i64 width = round_up(n->width, WIDTH), value_width = round_up(n->value_width, WIDTH);
    i64 next = 0;
#pragma omp parallel num_threads(n->threads)
    for (i64 task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < parts * n->batch * n->key_heads;) {
        const i64 slot = task / n->key_heads, key_head = task % n->key_heads;
        float *dk = scratch + omp_get_thread_num() * n->room, *dv = dk + n->keys * width;
        memset(dk, 0, sizeof(float) * n->keys * (width + value_width));
        for (i64 i = group * blocks - 1 - slot / n->batch; i >= 0; i -= parts) {
            Block b = block_of(n, t, slot % n->batch, key_head * group + i / blocks, i % blocks);
            backward_block(n, t, b, scale, dropout_of(p, seed), dk, dv, dv + n->keys * value_width);
        }
        copy_rows(n->keys, n->width, dk, width, row_of(t->dk, slot, key_head, 0), t->dk.row, n->width, 1);
        copy_rows(n->keys, n->value_width, dv, value_width, row_of(t->dv, slot, key_head, 0), t->dv.row, n->value_width, 1);
    }
}

/* Dropout's factors, as [head][key][query]. */
void attention_factors(float *out, i64 heads, i64 keys, i64 queries, double p, i64 seed) {
#pragma omp parallel for
    for (i64 head = 0; head < heads; head++)
        for (i64 key = 0; key < keys; key += DRAWS)
            for (i64 query = 0; query < queries; query += WIDTH) {
                floats factors[DRAWS];
                draw_factors(factors, dropout_of(p, seed), query, key / DRAWS, head);
                for (i64 i = 0; i < MIN(keys - key, DRAWS); i++)
                    store_some(out + (head * keys + key + i) * queries + query, queries - query, factors[i]);
            }
}
