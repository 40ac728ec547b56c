#include "dropout.h"

#include "random.h"

#define BLOCK (WIDTH * DRAWS)

/* Bit i of the low four becomes byte i. */
INLINE words bytes_of(words bits) { return (bits & 15) * 0x00204081 & 0x01010101; }

INLINE void drop_block(const float *in, float *out, uint8_t *mask, i64 count, Dropout dropout, i64 block) {
    const words lanes = LANES, bits = kept_bits(dropout, lanes + (uint32_t)(block * WIDTH));
    const words low = bytes_of(bits), high = bytes_of(bits >> 4), zip = lanes / 2 + lanes % 2 * WIDTH;
    const words bytes[2] = {__builtin_shuffle(low, high, zip), __builtin_shuffle(low, high, zip + WIDTH / 2)};
    memcpy(mask, bytes, count);
    UNROLLED for (int at = 0; at < BLOCK; at += WIDTH) {
        const floats factor = factor_of(__builtin_shuffle(bits, (lanes + at) / 8), 1 << (lanes + at) % 8, dropout.scale);
        store_some(out + at, count - at, load_some(in + at, count - at, 0) * factor);
    }
}

void dropout(const float *in, float *out, uint8_t *mask, i64 count, double p, i64 seed) {
    const Dropout dropout = dropout_of(p, seed);
    const i64 whole = count / BLOCK * BLOCK;
#pragma omp parallel for if (count >= PARALLEL_FROM)
    for (i64 at = 0; at < whole; at += BLOCK) drop_block(in + at, out + at, mask + at, BLOCK, dropout, at / BLOCK);
    if (count > whole) drop_block(in + whole, out + whole, mask + whole, count - whole, dropout, whole / BLOCK);
}

void dropout_backward(const float *in, const uint8_t *mask, float *out, i64 count, double scale) {
    const i64 whole = count / (4 * WIDTH) * (4 * WIDTH);
#pragma omp parallel for if (count >= PARALLEL_FROM)
    for (i64 first = 0; first < whole; first += 4 * WIDTH) {
        const words lanes = LANES;
        words bytes;
        memcpy(&bytes, mask + first, sizeof bytes);
        UNROLLED for (int at = 0; at < 4 * WIDTH; at += WIDTH) {
            const floats factor = factor_of(__builtin_shuffle(bytes, (lanes + at) / 4), 1 << lanes % 4 * 8, scale);
            store(out + first + at, load(in + first + at) * factor);
        }
    }
    for (i64 at = whole; at < count; at++) out[at] = in[at] * (mask[at] * (float)scale);
}
