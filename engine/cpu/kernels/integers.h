// Dot products of unsigned weights and signed 8-bit inputs, which are exact on every processor.
// The assembly is volatile to keep the sums interleaved. Otherwise the compiler finishes one sum before it
// starts the next, and every instruction waits for the one before.
#pragma once
#include "vector.h"

#if !defined(NO_VNNI) && ((LANES == 16 && defined(__AVX512VNNI__)) || \
                          (LANES == 8 && (defined(__AVXVNNI__) || defined(__AVX512VNNI__))))
#define VNNI 1
#else
#define VNNI 0
#endif

#if (LANES == 16 && defined(__AVX512BW__)) || (LANES == 8 && defined(__AVX2__))
#define X86_PAIRS 1
#else
#define X86_PAIRS 0
#endif

typedef int16_t shorts __attribute__((vector_size(LANES * 4)));

INLINE ints larger_ints(ints a, ints b) { return (ints)choose(a > b, (floats)a, (floats)b); }

INLINE int32_t max_int_lane(ints v) {
#if LANES == 16 && defined(__AVX512F__)
  return _mm512_reduce_max_epi32((__m512i)v);
#else
  int32_t most = v[0];
  for (int i = 1; i < LANES; i++) most = MAX(most, v[i]);
  return most;
#endif
}

INLINE int32_t sum_int_lanes(ints v) {
#if LANES == 16 && defined(__AVX512F__)
  return _mm512_reduce_add_epi32((__m512i)v);
#else
  uint32_t total = 0;
  for (int i = 0; i < LANES; i++) total += v[i];
  return total;
#endif
}

INLINE void store_bytes(int8_t *to, ints v) {
#if LANES == 8 && defined(__AVX2__)
  __m128i narrow = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  _mm_storel_epi64((__m128i *)to, _mm_packs_epi16(narrow, narrow));
#else
  VECTOR(int8_t, bytes);
  *(bytes *)to = __builtin_convertvector(v, bytes);
#endif
}

// Without VNNI, products accumulate in the 16-bit `pairs`, which are added to `sum` before they can overflow.
typedef struct {
  ints sum;
  shorts pairs;
} Dot;

// Each lane of `q` and `x` holds four bytes. Adds the products of each pair to `sum`, or to zero if `first`.
INLINE shorts add_pairs(shorts sum, words q, ints x, const int first) {
#if X86_PAIRS
  shorts both;
  if (first) __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(sum) : "v"(q), "v"(x));
  else __asm__ volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(both) : "v"(q), "v"(x));
  return sum;
#else
  shorts even = (shorts)((words)x << 8 & 0xff00ff00u) >> 8;
  shorts both = ((shorts)q & 255) * even + ((shorts)q >> 8 & 255) * ((shorts)x >> 8);
  if (first) return both;
  return sum + both;
#endif
}

INLINE ints add_widened(ints sum, shorts pairs, const int first) {
#if X86_PAIRS
  const shorts ones = 1 - (shorts){0};
  __asm__ volatile("vpmaddwd %1, %0, %0" : "+v"(pairs) : "vm"(ones));
  if (first) return (ints)pairs;
  __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(pairs));
  return sum;
#else
  ints wide = ((ints)((words)pairs << 16) >> 16) + ((ints)pairs >> 16);
  if (first) return wide;
  return sum + wide;
#endif
}

// Adds the products of word `i` out of `count`. After the last word, `dot->sum` is `start` plus all products.
// Without VNNI and with weights of 8 `bits`, the two inputs of a pair must not sum to more than 128.
INLINE void add_word(Dot *dot, int32_t start, words q, int32_t word, const int i, const int count,
                     const int bits) {
  ints x = word - (ints){0};
#if VNNI
  if (i == 0) dot->sum = start - (ints){0};
#ifdef __AVX512VNNI__
  __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(dot->sum) : "v"(q), "v"(x));
#else
  __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(dot->sum) : "x"(q), "x"(x));
#endif
#else
  const int run = MAX(1, MIN(count, 128 >> bits));
  dot->pairs = add_pairs(dot->pairs, q, x, i % run == 0);
  if ((i + 1) % run == 0) dot->sum = add_widened(dot->sum, dot->pairs, i + 1 == run);
  if (i + 1 == count) dot->sum += start;
#endif
}
