// SIMD vectors of the machine's width (LANES floats), and loads from each number format.
// The build defines NUMBERS as one of the formats below. Plain weights and the KV cache are stored in it.
#pragma once
#include <stdint.h>
#include <string.h>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "api.h"

#define FLOAT32 0
#define BFLOAT16 1
#define FLOAT16 2

#ifndef LANES
#if defined(__AVX512BW__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

// A panel is PANEL consecutive outputs of a linear layer, whose weights are stored together.
// A tile of TILE_ROWS x PANEL sums fills the vector registers, less four for the operands.
#define PANEL (2 * LANES)
#if LANES == 16 || defined(__aarch64__)
#define TILE_ROWS 12
#define EACH_TILE_HEIGHT(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12)
#else
#define TILE_ROWS 6
#define EACH_TILE_HEIGHT(X) X(1) X(2) X(3) X(4) X(5) X(6)
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 12")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

#define VECTOR(type, name) \
  typedef type name __attribute__((vector_size(LANES * sizeof(type)), aligned(1), may_alias))
VECTOR(float, floats);
VECTOR(int32_t, ints);
VECTOR(uint32_t, words);
VECTOR(uint16_t, halves);

#define AT(pointer) (*(floats *)(pointer))

INLINE floats splat(float x) { return x - (floats){0}; }

INLINE floats choose(ints mask, floats yes, floats no) {
  return (floats)(((ints)yes & mask) | ((ints)no & ~mask));
}

INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }

INLINE float sum_lanes(floats v) {
  float total = 0;
  for (int i = 0; i < LANES; i++) total += v[i];
  return total;
}

INLINE float max_lane(floats v) {
  float top = v[0];
  for (int i = 1; i < LANES; i++) top = MAX(top, v[i]);
  return top;
}

// e^x within two units in the last place, and exactly 0 below -80 so that no subnormal arises.
INLINE floats exponential(floats x) {
  ints vanishes = x < -80.0f;
  x = choose(x > 80.0f, splat(80.0f), choose(vanishes, splat(0), x));
  floats shifted = x * 1.44269504f + 12582912.0f;  // the low bits now hold round(x / ln 2)
  floats n = shifted - 12582912.0f;
  floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  floats series = splat(1.0f / 5040);
  series = series * r + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  return choose(vanishes, splat(0), (floats)((words)series + ((words)shifted << 23)));
}

INLINE floats times_sigmoid(floats x, floats gate) { return x / (1 + exponential(-gate)); }

INLINE uint16_t to_bfloat16(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE floats load_bfloat16(const void *p) {
#if LANES == 16 && defined(__AVX512F__)
  return (floats)((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)) << 16);
#elif LANES == 8 && defined(__AVX2__)
  return (floats)((words)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)) << 16);
#else
  return (floats)(__builtin_convertvector(*(const halves *)p, words) << 16);
#endif
}

INLINE floats load_float16(const void *p) {
#if LANES == 16 && defined(__AVX512F__)
  return (floats)_mm512_cvtph_ps(_mm256_loadu_si256(p));
#elif LANES == 8 && defined(__F16C__)
  return (floats)_mm256_cvtph_ps(_mm_loadu_si128(p));
#else
  words bits = __builtin_convertvector(*(const halves *)p, words), size = bits & 0x7fff;
  floats normal = (floats)((size << 13) + (112u << 23) + ((words)(size >= 0x7c00) & 112u << 23));
  floats small = __builtin_convertvector((ints)size, floats) * 0x1p-24f;
  return (floats)((words)choose(size < 0x400, small, normal) | (bits & 0x8000) << 16);
#endif
}

// A full tile leaves AVX2 no spare register. Left to choose and order these instructions, the
// compiler spills sums to the stack, which costs a third of the speed.
INLINE floats add_products(floats sum, floats a, floats b) {
#if LANES == 8 && defined(__FMA__)
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return sum + a * b;
#endif
}
