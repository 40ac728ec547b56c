/* Dropout's draws, from the counter-based generator Threefry-4x32 with 12 rounds (Salmon et al., "Parallel random
   numbers: as easy as 1, 2, 3", 2011). A draw depends only on the seed and on its position. */
#pragma once
#include "vectors.h"

#define DRAWS 8 /* from each counter */

INLINE words rotate(words x, int bits) { return x << bits | x >> (32 - bits); }

/* Replaces each lane's counter with 128 random bits. */
INLINE void threefry(words x[4], uint64_t seed) {
    static const int turns[8][2] = {{10, 26}, {11, 21}, {13, 27}, {23, 5}, {6, 20}, {17, 11}, {25, 10}, {18, 20}};
    const uint32_t low = seed, high = seed >> 32, key[5] = {low, high, 0, 0, 0x1BD11BDA ^ low ^ high};
    UNROLLED for (int round = 0; round <= 12; round++) {
        if (round % 4 == 0) {
            UNROLLED for (int i = 0; i < 4; i++) x[i] += key[(round / 4 + i) % 5] + (i == 3 ? round / 4 : 0);
        }
        if (round == 12) break;
        int first = round % 2 ? 3 : 1, second = 4 - first;
        x[0] += x[first], x[first] = rotate(x[first], turns[round % 8][0]) ^ x[0];
        x[2] += x[second], x[second] = rotate(x[second], turns[round % 8][1]) ^ x[2];
    }
}

typedef struct {
    uint64_t seed;
    int32_t threshold; /* a word below it is dropped */
    float scale;
} Dropout;

/* For 0 <= p < 1. */
INLINE Dropout dropout_of(double p, i64 seed) {
    return (Dropout){seed, (int32_t)((i64)(p * 0x1p32) - 0x80000000LL), 1 / (float)(1 - p)};
}

/* Counter c decides on the elements 8c to 8c + 7 of a tensor, in row-major order: bit i of its lane is set if element
   8c + i is kept. A word gives two draws, the second with its halves swapped. Each has probability p to 32 bits; they
   share bits only when a leading half equals the threshold's, once in 65,536. */
INLINE words kept_bits(Dropout dropout, words counters) {
    words x[4] = {counters}, bits = {0};
    threefry(x, dropout.seed);
    UNROLLED for (int i = 0; i < DRAWS; i++) {
        ints word = (ints)(i < 4 ? x[i] : rotate(x[i - 4], 16));
        bits |= ~(words)(word < dropout.threshold) & (1 << i);
    }
    return bits;
}

/* The scale in the lanes where `bits` has the bit `bit`, and 0 in the others. */
INLINE floats factor_of(words bits, words bit, float scale) { return (floats)(((bits & bit) == bit) & (ints)splat(scale)); }
