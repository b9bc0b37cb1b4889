// The best tokens of a row under shared noise. `engine/model/sampling.py` is the definition.
#pragma once
#include <math.h>

#include "vector.h"

typedef struct {
  float temperature;  // 0 is greedy
  float floor;        // the lowest scaled logit that `min_p` keeps
  float top_k, top_p;
  uint32_t key[2];
} Rule;

// The highest scores so far, highest first. Of equal ones the lowest token wins.
typedef struct {
  int64_t *tokens;
  float *scores;
  int count;
} Leaders;

INLINE float weakest(Leaders leaders) { return leaders.scores[leaders.count - 1]; }

INLINE void enter(Leaders leaders, int token, float score) {
  if (!(score > weakest(leaders))) return;
  int i = leaders.count - 1;
  for (; i > 0 && score > leaders.scores[i - 1]; i--)
    leaders.tokens[i] = leaders.tokens[i - 1], leaders.scores[i] = leaders.scores[i - 1];
  leaders.tokens[i] = token, leaders.scores[i] = score;
}

INLINE int any_lane(ints mask) {
#if LANES == 16 && defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif LANES == 8 && defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  int any = 0;
  for (int i = 0; i < LANES; i++) any |= mask[i];
  return any;
#endif
}

INLINE words mix(words x) {
  x *= 0x21F0AAADu;
  return (x ^ x >> 15) * 0x735A2D97u;
}

INLINE floats uniforms(int first_token, const Rule *rule) {
  words bits;
  for (int i = 0; i < LANES; i++) bits[i] = first_token + 1 + i;
  bits = mix(bits);
  bits = mix(bits ^ bits >> 16 ^ rule->key[0]);
  bits = mix(bits ^ bits >> 16 ^ rule->key[1]) >> 1;
  floats uniform = (__builtin_convertvector((ints)bits, floats) + 0.5f) * 0x1p-31f;
  return choose(uniform < 1 - 0x1p-24f, uniform, splat(1 - 0x1p-24f));
}

// The summed weights of the values that reach `floor`. With no weights, their number.
static float mass_from(const float *values, const float *weights, int size, float floor) {
  floats total = splat(0);
  for (int i = 0; i < size; i += LANES)
    total += choose(AT(values + i) >= floor, weights ? AT(weights + i) : splat(1), splat(0));
  return sum_lanes(total);
}

// The highest floor that keeps `needed` mass. No value is above 0, so their bits are in order, and
// halving the range of those needs no sorting.
static float floor_keeping(const float *values, const float *weights, int size, float needed) {
  union { uint32_t bits; float value; } high = {.value = -0.0f}, low = {.value = -INFINITY}, middle;
  while (high.bits < low.bits) {
    middle.bits = high.bits + (low.bits - high.bits) / 2;
    float mass = mass_from(values, weights, size, middle.value);
    if (mass >= needed && mass > 0) low = middle;
    else high.bits = middle.bits + 1;
  }
  return low.value;
}

// scratch: [2, vocab rounded up to LANES]. A row that holds a NaN gets the score NaN.
static void lead_row(const float *logits, int vocab, const Rule *rule, Leaders leaders, float *scratch) {
  int size = CEIL_DIV(vocab, LANES) * LANES;
  float *values = memcpy(scratch, logits, vocab * sizeof(float)), *weights = scratch + size;
  for (int i = vocab; i < size; i++) values[i] = -INFINITY;
  for (int i = 0; i < leaders.count; i++) leaders.tokens[i] = i, leaders.scores[i] = -INFINITY;
  floats tops = splat(-INFINITY);
  ints broken = {0};
  for (int i = 0; i < size; i += LANES) {
    tops = larger(tops, AT(values + i));
    broken |= AT(values + i) != AT(values + i);
  }
  float top = max_lane(tops);
  if (any_lane(broken) || !isfinite(top)) {
    leaders.scores[0] = NAN;
    return;
  }

  if (rule->temperature == 0) {
    for (int i = 0; i < size; i += LANES)
      if (any_lane(AT(values + i) > weakest(leaders)))
        for (int lane = 0; lane < LANES; lane++) enter(leaders, i + lane, values[i + lane]);
    return;
  }

  for (int i = 0; i < size; i += LANES) AT(values + i) = (AT(values + i) - top) / rule->temperature;
  float floor = rule->floor;
  if (rule->top_k < vocab) floor = fmaxf(floor, floor_keeping(values, NULL, size, rule->top_k));
  if (rule->top_p < 1) {
    for (int i = 0; i < size; i += LANES) AT(weights + i) = exponential(AT(values + i));
    float needed = rule->top_p * mass_from(values, weights, size, floor);
    floor = fmaxf(floor, floor_keeping(values, weights, size, needed));
  }
  for (int i = 0; i < size; i += LANES) {
    // The noise is under -log(uniform), which the exponent bounds, so few tokens need a logarithm.
    floats uniform = uniforms(i, rule);
    floats most = __builtin_convertvector(127 - ((ints)uniform >> 23), floats) * 0.6932f;
    ints hopeful = (AT(values + i) >= floor) & (AT(values + i) + most > weakest(leaders));
    if (any_lane(hopeful))
      for (int lane = 0; lane < LANES; lane++)
        if (hopeful[lane]) enter(leaders, i + lane, values[i + lane] - logf(-log1pf(-uniform[lane])));
  }
  for (int i = 0; i < leaders.count; i++) leaders.scores[i] *= rule->temperature;
}
