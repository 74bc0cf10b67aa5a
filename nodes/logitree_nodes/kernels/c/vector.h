// The vector layer: all that differs between instruction sets.
//
// Every step here is exactly rounded, and contraction is off. So a kernel gives the same bits on
// any set, as long as no sum's order depends on LANES or on the shape of a tile.
#pragma once

#include <string.h>

#include "call.h"

// A tile of sums fills the registers: TILE for a product, and SCORE for attention.
#if defined(PLAIN)
enum { LANES = 4, TILE_ROWS = 3, TILE_VECTORS = 2, SCORE_ROWS = 2, SCORE_VECTORS = 3 };
#elif defined(__AVX512F__)
enum { LANES = 16, TILE_ROWS = 12, TILE_VECTORS = 2, SCORE_ROWS = 8, SCORE_VECTORS = 3 };
#elif defined(__AVX2__)
enum { LANES = 8, TILE_ROWS = 6, TILE_VECTORS = 2, SCORE_ROWS = 4, SCORE_VECTORS = 3 };
#else
enum { LANES = 4, TILE_ROWS = 6, TILE_VECTORS = 4, SCORE_ROWS = 8, SCORE_VECTORS = 3 };
#endif
enum { TILE_STEPS = LANES == 8 ? 4 : 1 }; // To a turn of its loop. AVX2's steps are the shortest.

// These may lie at any address, and over any type.
#define VECTOR(type, lanes) type __attribute__((ext_vector_type(lanes), aligned(1), may_alias))
typedef VECTOR(float, LANES) Floats;
typedef VECTOR(int32_t, LANES) Ints;
typedef VECTOR(uint32_t, LANES) Words;
typedef VECTOR(uint16_t, LANES) Halves;
typedef VECTOR(int16_t, 2 * LANES) Pairs;

#define CONVERT __builtin_convertvector
#define BITS __builtin_bit_cast
#define UNROLLED _Pragma("clang loop unroll(full)") for
#define ROLLED _Pragma("clang loop unroll(disable)") for
#define INFINITE __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")

INLINE Floats load(const float *from) { return *(const Floats *)from; }
INLINE void store(float *to, Floats x) { *(Floats *)to = x; }

INLINE Floats load_some(const float *from, int64_t count) {
    if (count >= LANES) return load(from);
    Floats x = 0;
    memcpy(&x, from, (size_t)count * sizeof(float));
    return x;
}

INLINE void store_some(float *to, Floats x, int64_t count) {
    if (count >= LANES) store(to, x);
    else memcpy(to, &(Floats){x}, (size_t)count * sizeof(float));
}

// Each round deals the lanes out evenly and oddly, as a shuffle of cards does.
INLINE void transpose(Floats square[LANES]) {
    typedef VECTOR(float, 2 * LANES) Two;
    UNROLLED (int round = 1; round < LANES; round *= 2) {
        Two pairs[LANES / 2];
        UNROLLED (int i = 0; i < LANES / 2; i++)
            pairs[i].lo = square[2 * i], pairs[i].hi = square[2 * i + 1];
        UNROLLED (int i = 0; i < LANES / 2; i++)
            square[i] = pairs[i].even, square[LANES / 2 + i] = pairs[i].odd;
    }
}

// `b` if either is NaN. The processors' own instructions disagree about that.
#define LARGER(a, b) ((a) > (b) ? (a) : (b))

#if defined(__FMA__) || defined(__aarch64__)
INLINE Floats fused(Floats a, Floats b, Floats c) { return __builtin_elementwise_fma(a, b, c); }
#else
// a * b + c, rounded once. In doubles the product is exact, and a sum that is rounded to an odd
// last bit can be rounded again without harm (Boldo and Melquiond, 2008).
static Floats fused(Floats a, Floats b, Floats c) {
    typedef VECTOR(double, LANES) Wide;
    typedef VECTOR(int64_t, LANES) Longs;
    Wide product = CONVERT(a, Wide) * CONVERT(b, Wide), addend = CONVERT(c, Wide);
    Wide sum = product + addend, part = sum - product;
    Wide lost = (product - (sum - part)) + (addend - part);
    Longs inexact = (lost < 0) | (lost > 0), overshot = inexact & ((lost < 0) ^ (sum < 0));
    return CONVERT(BITS(Wide, (BITS(Longs, sum) + overshot) | (inexact & 1)), Floats);
}
#endif

INLINE Floats widen_bfloat16(const void *from) {
    return BITS(Floats, CONVERT(*(const Halves *)from, Words) << 16);
}

#if defined(__F16C__) || defined(__aarch64__)
INLINE Floats widen_float16(const void *from) {
    typedef VECTOR(_Float16, LANES) Narrow;
    return CONVERT(*(const Narrow *)from, Floats);
}
#else
INLINE Floats widen_float16(const void *from) {
    Words half = CONVERT(*(const Halves *)from, Words), size = (half & 0x7fff) << 13;
    Words finite = BITS(Words, BITS(Floats, size) * 0x1p112f);
    return BITS(Floats, (half & 0x8000) << 16 | (size < 0x7c00 << 13 ? finite : size | 0x7f800000));
}
#endif

// The steps of a tile, which has no register to spare. They are in assembly wherever the compiler
// would spill a sum, which halves the speed.
INLINE Floats add_product(Floats sums, Floats a, Floats b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
#else
    return fused(a, b, sums);
#endif
}

// Adds the dot product of two pairs of int16 to the int32 in each lane.
INLINE Floats add_pairs(Floats sums, Floats a, Floats b) {
#if defined(__AVX512VNNI__)
    // From the intrinsic, compilers make two instructions, or copy the sums about.
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(b), "v"(a));
    return sums;
#elif defined(__AVX2__)
    Floats products;
    __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
                     : "+v"(sums), "=&v"(products)
                     : "v"(b), "v"(a));
    return sums;
#elif defined(__aarch64__) && !defined(PLAIN)
    Pairs sorted = BITS(Pairs, b).s02461357;
    __asm__("smlal %0.4s, %1.4h, %2.h[0]\n smlal2 %0.4s, %1.8h, %2.h[1]"
            : "+w"(sums)
            : "w"(sorted), "x"(a));
    return sums;
#else
    Pairs x = BITS(Pairs, a), y = BITS(Pairs, b);
    return BITS(Floats, BITS(Words, sums) +
                            BITS(Words, CONVERT(x.even, Ints) * CONVERT(y.even, Ints)) +
                            BITS(Words, CONVERT(x.odd, Ints) * CONVERT(y.odd, Ints)));
#endif
}
