// Sums of products of unsigned weights and signed 8-bit inputs. They are exact on every processor.
#pragma once
#include "vector.h"

#if !defined(NO_VNNI) && ((LANES == 16 && defined(__AVX512VNNI__)) || \
                          (LANES == 8 && (defined(__AVXVNNI__) || defined(__AVX512VNNI__))))

#define DOT_WORDS 1  // that are best added at once

// Adds to each lane the products of `count` words of weights, which have `bits` bits, and of inputs.
// Left to order these, the compiler finishes one sum before it starts the next, and waits at every step.
INLINE ints add_dot(ints sum, const words *q, const int32_t *x, const int count, const int bits) {
#ifdef __AVX512VNNI__
  __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(*q), "v"(*x - (ints){0}));
#else
  __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(*q), "x"(*x - (ints){0}));
#endif
  return sum;
}

#else
#define DOT_WORDS 8

typedef int16_t shorts __attribute__((vector_size(LANES * 4)));
typedef uint16_t unsigned_shorts __attribute__((vector_size(LANES * 4)));

INLINE shorts pair_products(words q, ints x) {
#if LANES == 16 && defined(__AVX512BW__)
  return (shorts)_mm512_maddubs_epi16((__m512i)q, (__m512i)x);
#elif LANES == 8 && defined(__AVX2__)
  return (shorts)_mm256_maddubs_epi16((__m256i)q, (__m256i)x);
#else
  return ((shorts)q & 255) * ((shorts)((unsigned_shorts)x << 8) >> 8) + ((shorts)q >> 8) * ((shorts)x >> 8);
#endif
}

INLINE ints widen_pairs(shorts pairs, const int factor) {
#if LANES == 16 && defined(__AVX512BW__)
  return (ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(factor));
#elif LANES == 8 && defined(__AVX2__)
  return (ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(factor));
#else
  return (((ints)((words)pairs << 16) >> 16) + ((ints)pairs >> 16)) * factor;
#endif
}

// Sums stay in 16 bits for as many words as cannot overflow. An 8-bit weight is taken as two nibbles.
INLINE ints add_dot(ints sum, const words *q, const int32_t *x, const int count, const int bits) {
  const int run = MIN(count, bits == 8 ? 8 : 128 >> bits);
  UNROLL for (int first = 0; first < count; first += run) {
    shorts low = {0}, high = {0};
    UNROLL for (int i = first; i < first + run; i++) {
      low += pair_products(q[i] & (bits == 8 ? 0x0f0f0f0fu : ~0u), x[i] - (ints){0});
      if (bits == 8) high += pair_products(q[i] >> 4 & 0x0f0f0f0fu, x[i] - (ints){0});
    }
    sum += widen_pairs(low, 1);
    if (bits == 8) sum += widen_pairs(high, 16);
  }
  return sum;
}
#endif
