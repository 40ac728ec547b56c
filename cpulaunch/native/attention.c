/* A thread takes BLOCK queries of one head at a time, and holds their scores as [key][query]. A vector then spans
   queries, so softmax needs no sums across lanes, and keys and values are read where they lie. */
#include "attention.h"

#include "matrices.h"
#include "random.h"
#include "scratch.h"

#define BLOCK 64

typedef struct {
    i64 batch, head, key_head, first, queries, lanes, keys;
} Block;

INLINE float *row_of(Heads t, i64 batch, i64 head, i64 row) {
    return t.data + batch * t.batch + head * t.head + row * t.row;
}
#define OF_QUERIES(t) row_of(t, b.batch, b.head, b.first)
#define OF_KEYS(t) row_of(t, b.batch, b.key_head, 0)

/* Leaves out the last keys, where no query of the block may see them. */
static Block block_of(const Attention *a, i64 batch, i64 head, i64 index) {
    Block b = {batch, head, head / (a->heads / a->key_heads), index * BLOCK};
    b.queries = MIN(a->queries - b.first, BLOCK);
    b.lanes = round_up(b.queries, WIDTH);
    b.keys = a->causal ? MIN(a->keys, b.first + b.queries) : a->keys;
    if (a->mask.data) {
        i64 seen = 1;
        for (i64 i = a->mask.row ? b.queries - 1 : 0; i >= 0; i--) {
            const float *mask = OF_QUERIES(a->mask) + i * a->mask.row;
            i64 end = b.keys;
            while (end > seen && mask[end - 1] == -INFINITY) end--;
            seen = end;
        }
        b.keys = seen;
    }
    return b;
}

static void score(const Attention *a, Block b, float *scores, float *turned) {
    transpose(b.queries, a->width, OF_QUERIES(a->q), a->q.row, turned, BLOCK, b.lanes, a->scale);
    if (a->mask.data) transpose(b.queries, b.keys, OF_QUERIES(a->mask), a->mask.row, scores, BLOCK, b.lanes, 1);
    multiply(b.keys, b.lanes, a->width, OF_KEYS(a->k), a->k.row, 1, turned, BLOCK, scores, BLOCK, !!a->mask.data);
    if (a->causal)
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

/* The draws of a vector of queries, eight keys at a time. A query's first key may lie amid the draws of a counter. */
typedef struct {
    words counters, skipped, next;
} Draws;

INLINE Draws draws_of(const Attention *a, Block b, Dropout dropout, i64 lane) {
    Draws d = {0};
    for (int i = 0; a->p && i < WIDTH; i++) {
        const i64 element = ((b.batch * a->heads + b.head) * a->queries + b.first + lane + i) * a->keys;
        d.counters[i] = element / DRAWS, d.skipped[i] = element % DRAWS;
    }
    if (a->p && a->keys % DRAWS) d.next = kept_bits(dropout, d.counters), d.counters += 1;
    return d;
}

INLINE words next_kept(const Attention *a, Dropout dropout, Draws *d) {
    if (!a->p) return (words){0} + 255;
    const words earlier = d->next;
    d->next = kept_bits(dropout, d->counters), d->counters += 1;
    return a->keys % DRAWS ? (earlier | d->next << DRAWS) >> d->skipped : d->next;
}

static void forward_block(const Attention *a, Block b, float *scores) {
    const Heads out = a->out, log_sums = a->log_sums;
    const Dropout dropout = dropout_of(a->p, a->seed);
    float *turned = scores + a->keys * BLOCK;
    floats inverse[BLOCK / WIDTH];
    score(a, b, scores, turned);
    for (i64 lane = 0; lane < b.lanes; lane += WIDTH) {
        floats peak = peak_of(scores + lane, b.keys), sum = {0};
        Draws draws = draws_of(a, b, dropout, lane);
        for (i64 key = 0; key < b.keys; key += DRAWS) {
            const words kept = next_kept(a, dropout, &draws);
            UNROLLED for (int i = 0; i < DRAWS; i++) {
                if (key + i == b.keys) break;
                float *at = scores + (key + i) * BLOCK + lane;
                floats weight = exp_of(load(at) - peak);
                sum += weight;
                store(at, weight * factor_of(kept, (words){0} + (1 << i), dropout.scale));
            }
        }
        inverse[lane / WIDTH] = inverse_of(sum);
        for (i64 i = 0; log_sums.data && i < MIN(b.queries - lane, WIDTH); i++)
            OF_QUERIES(log_sums)[(lane + i) * log_sums.row] = sum[i] == 0 ? 0 : peak[i] + logf(sum[i]);
    }
    multiply(a->value_width, b.lanes, b.keys, OF_KEYS(a->v), 1, a->v.row, scores, BLOCK, turned, BLOCK, 0);
    for (float *row = turned; row < turned + a->value_width * BLOCK; row += BLOCK)
        for (i64 lane = 0; lane < b.lanes; lane += WIDTH) store(row + lane, load(row + lane) * inverse[lane / WIDTH]);
    transpose(a->value_width, b.queries, turned, BLOCK, OF_QUERIES(out), out.row, a->value_width, 1);
}

INLINE i64 threads_for(const Attention *a) {
    return a->batch * a->heads * a->queries * a->keys >= PARALLEL_FROM ? omp_get_max_threads() : 1;
}

/* A thread's scores, their gradients, and one block of queries or outputs. */
INLINE i64 block_room(const Attention *a) { return (2 * a->keys + round_up(a->width, WIDTH) + round_up(a->value_width, WIDTH)) * BLOCK; }

Status attention(const Attention *a) {
    const i64 blocks = ceil_div(a->queries, BLOCK), tasks = a->batch * a->heads * blocks, threads = threads_for(a);
    float *scratch = scratch_floats(threads * block_room(a));
    if (!scratch) return OUT_OF_MEMORY;
    i64 next = 0; /* causal and padded blocks differ in cost */
#pragma omp parallel num_threads(threads)
    for (i64 task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < tasks;) {
        Block b = block_of(a, task / blocks / a->heads, task / blocks % a->heads, blocks - 1 - task % blocks);
        forward_block(a, b, scratch + omp_get_thread_num() * block_room(a));
    }
    return DONE;
}

/* Turns the scores into the weights after dropout, and those weights' gradients into the scores'. */
static void differentiate(const Attention *a, Block b, float *scores, float *gradients) {
    const Dropout dropout = dropout_of(a->p, a->seed);
    for (i64 lane = 0; lane < b.lanes; lane += WIDTH) {
        floats peak = peak_of(scores + lane, b.keys), sum = {0}, mean = {0};
        Draws draws = draws_of(a, b, dropout, lane);
        for (i64 key = 0; key < b.keys; key += DRAWS) {
            const words kept = next_kept(a, dropout, &draws);
            UNROLLED for (int i = 0; i < DRAWS; i++) {
                if (key + i == b.keys) break;
                const i64 at = (key + i) * BLOCK + lane;
                const floats factor = factor_of(kept, (words){0} + (1 << i), dropout.scale);
                floats weight = exp_of(load(scores + at) - peak), gradient = load(gradients + at) * factor;
                sum += weight, mean += weight * gradient;
                store(gradients + at, gradient);
                store(scores + at, choose(factor == 0, -weight, weight)); /* the sign marks a dropped one */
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

/* The same in one pass, from what the forward pass has kept. */
static void differentiate_kept(const Attention *a, Block b, Heads dout, float *scores, float *gradients) {
    for (i64 lane = 0; lane < b.lanes; lane += WIDTH) {
        floats log_sum = splat(INFINITY), mean = {0};
        for (i64 i = 0; i < MIN(b.queries - lane, WIDTH); i++) {
            const float *out = OF_QUERIES(a->out) + (lane + i) * a->out.row, *gradient = OF_QUERIES(dout) + (lane + i) * dout.row;
            floats sum = {0};
            for (i64 at = 0, left = a->value_width; left > 0; at += WIDTH, left -= WIDTH)
                sum += load_some(out + at, left, 0) * load_some(gradient + at, left, 0);
            mean[i] = sum_of(sum), log_sum[i] = OF_QUERIES(a->log_sums)[(lane + i) * a->log_sums.row];
        }
        for (i64 at = lane; at < b.keys * BLOCK; at += BLOCK) {
            const floats weight = exp_of(load(scores + at) - log_sum);
            store(gradients + at, weight * (load(gradients + at) - mean));
            store(scores + at, weight);
        }
    }
}

static void backward_block(const Attention *a, Block b, Heads dout, Heads dq, Heads dmask, float *dk, float *dv, float *scores) {
    const i64 width = round_up(a->width, WIDTH), value_width = round_up(a->value_width, WIDTH);
    float *gradients = scores + a->keys * BLOCK, *turned = gradients + a->keys * BLOCK;
    score(a, b, scores, turned);
    transpose(b.queries, a->value_width, OF_QUERIES(dout), dout.row, turned, BLOCK, b.lanes, 1);
    multiply(b.keys, b.lanes, a->value_width, OF_KEYS(a->v), a->v.row, 1, turned, BLOCK, gradients, BLOCK, 0);
    if (a->log_sums.data)
        differentiate_kept(a, b, dout, scores, gradients);
    else
        differentiate(a, b, scores, gradients);
    copy_rows(b.queries, a->value_width, OF_QUERIES(dout), dout.row, turned, value_width, value_width, 1);
    multiply(b.keys, value_width, b.queries, scores, BLOCK, 1, turned, value_width, dv, value_width, 1);
    copy_rows(b.queries, a->width, OF_QUERIES(a->q), a->q.row, turned, width, width, a->scale);
    multiply(b.keys, width, b.queries, gradients, BLOCK, 1, turned, width, dk, width, 1);
    multiply(a->width, b.lanes, b.keys, OF_KEYS(a->k), 1, a->k.row, gradients, BLOCK, turned, BLOCK, 0);
    transpose(a->width, b.queries, turned, BLOCK, OF_QUERIES(dq), dq.row, a->width, a->scale);
    if (dmask.data) transpose(b.keys, b.queries, gradients, BLOCK, OF_QUERIES(dmask), dmask.row, a->keys, 1);
}

/* sums: [parts] of ([keys, width] and [keys, value_width]), with whole vectors in each row. */
static void store_sums(const Attention *a, const float *sums, i64 parts, i64 batch, i64 head, i64 first, i64 end, Heads dk,
                       Heads dv) {
    const i64 part = a->keys * (round_up(a->width, WIDTH) + round_up(a->value_width, WIDTH));
    for (int values = 0; values < 2; values++) {
        const i64 width = values ? a->value_width : a->width, row = round_up(width, WIDTH);
        for (i64 key = first; key < end; key++)
            for (i64 at = 0; at < width; at += WIDTH) {
                floats sum = {0};
                for (i64 i = 0; i < parts; i++) sum += load(sums + i * part + key * row + at);
                store_some(row_of(values ? dv : dk, batch, head, key) + at, width - at, sum);
            }
        sums += a->keys * row;
    }
}

/* So that many threads all have work, the blocks that share a key head are dealt to `parts` tasks, whose sums are added. */
Status attention_backward(const Attention *a, const Heads *dout, const Heads *dq, const Heads *dk, const Heads *dv,
                          const Heads *dmask) {
    const i64 blocks = ceil_div(a->queries, BLOCK), group = a->heads / a->key_heads, heads = a->batch * a->key_heads;
    const i64 width = round_up(a->width, WIDTH), value_width = round_up(a->value_width, WIDTH), threads = threads_for(a);
    const i64 parts = heads % threads ? MIN(group * blocks, ceil_div(4 * threads, heads)) : 1;
    const i64 sums_room = a->keys * (width + value_width), slots = parts > 1 ? heads * parts : threads;
    float *sums = scratch_floats(slots * sums_room + threads * block_room(a));
    if (!sums) return OUT_OF_MEMORY;
    i64 next = 0;
#pragma omp parallel num_threads(threads)
    {
        float *scores = sums + slots * sums_room + omp_get_thread_num() * block_room(a);
        for (i64 task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < heads * parts;) {
            const i64 batch = task / parts / a->key_heads, head = task / parts % a->key_heads;
            float *own = sums + (parts > 1 ? task : omp_get_thread_num()) * sums_room;
            memset(own, 0, sizeof(float) * sums_room);
            for (i64 i = group * blocks - 1 - task % parts; i >= 0; i -= parts) {
                Block b = block_of(a, batch, head * group + i / blocks, i % blocks);
                backward_block(a, b, *dout, *dq, *dmask, own, own + a->keys * width, scores);
            }
            if (parts == 1) store_sums(a, own, 1, batch, head, 0, a->keys, *dk, *dv);
        }
        if (parts > 1) {
#pragma omp barrier
#pragma omp for collapse(2) nowait
            for (i64 head = 0; head < heads; head++)
                for (i64 key = 0; key < a->keys; key += BLOCK)
                    store_sums(a, sums + head * parts * sums_room, parts, head / a->key_heads, head % a->key_heads, key,
                               MIN(key + BLOCK, a->keys), *dk, *dv);
        }
    }
    return DONE;
}
