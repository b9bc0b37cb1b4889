// Samples a row of logits by adding seeded Gumbel noise. `Sampler` is the reference in torch.
#pragma once
#include <math.h>

#include "vector.h"

enum { KEY_RING = 512, IS_STOP = 1 << 29, COUNT_BITS = IS_STOP - 1 };

// One slot of Python's `SamplingTables`, which the GPU's sampler reads too.
typedef struct {
  float temperature;  // 0 is greedy
  float floor;        // the lowest scaled logit that `min_p` keeps
  float top_k, top_p, repetition, presence, frequency;
  int32_t min_length, counts_row, bias_row, unused[22];
  uint32_t keys[KEY_RING][2];
} SamplingRule;

// One record of Python's `SamplingBatch`.
typedef struct {
  int32_t slot, position, mask, depth, path[];
} SamplingRecord;

// The highest scores so far, highest first. In a tie the lowest token id wins.
typedef struct {
  int64_t *tokens;
  float *scores;
  int count;
} TopTokens;

INLINE float lowest_score(TopTokens best) { return best.scores[best.count - 1]; }

INLINE void insert_token(TopTokens best, int token, float score) {
  if (!(score > lowest_score(best))) return;
  int i = best.count - 1;
  for (; i > 0 && score > best.scores[i - 1]; i--)
    best.tokens[i] = best.tokens[i - 1], best.scores[i] = best.scores[i - 1];
  best.tokens[i] = token, best.scores[i] = score;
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

INLINE floats uniforms(int first_token, const uint32_t *key) {
  words bits;
  for (int i = 0; i < LANES; i++) bits[i] = first_token + 1 + i;
  bits = mix(bits);
  bits = mix(bits ^ bits >> 16 ^ key[0]);
  bits = mix(bits ^ bits >> 16 ^ key[1]) >> 1;
  floats uniform = (__builtin_convertvector((ints)bits, floats) + 0.5f) * 0x1p-31f;
  return choose(uniform < 1 - 0x1p-24f, uniform, splat(1 - 0x1p-24f));
}

// Sums the weights of the values that are at least `floor`. If `weights` is null, it counts those values.
static float mass_from(const float *values, const float *weights, int size, float floor) {
  floats total = splat(0);
  for (int i = 0; i < size; i += LANES)
    total += choose(AT(values + i) >= floor, weights ? AT(weights + i) : splat(1), splat(0));
  return sum_lanes(total);
}

// Returns the highest floor that keeps `needed` mass. No value is above 0, so the values are ordered by
// their bits, and a binary search over bit patterns replaces a sort.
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

INLINE float penalised(float logit, int32_t word, const SamplingRule *rule, int early) {
  if (early && word & IS_STOP) logit -= INFINITY;
  if (!(word & ~IS_STOP)) return logit;
  // Storing the product keeps the compiler from fusing it with a subtraction, which rounds differently.
  volatile float repeated = logit > 0 ? logit / rule->repetition : logit * rule->repetition;
  logit = repeated;
  int count = word & COUNT_BITS;
  if (count) logit -= rule->presence;
  if (rule->frequency != 0)
    while (count--) logit -= rule->frequency;
  return logit;
}

// Applies the grammar's mask, the biases and the penalties in place. counts: room for vocab + LANES words.
static void adjust_row(float *logits, int vocab, const SamplingRule *rule, const SamplingRecord *record,
                       const int32_t *state, const uint8_t *masks, const int64_t *guessed, int32_t *counts) {
  if (masks && record->mask >= 0) {
    const uint8_t *mask = masks + (int64_t)record->mask * CEIL_DIV(vocab, 8);
    for (int i = 0; i < vocab; i += 8)
      for (int bit = 0, allowed = mask[i / 8]; bit < 8; bit++)
        logits[i + bit] = allowed & 1 << bit ? logits[i + bit] : -INFINITY;
  }
  if (rule->bias_row >= 0) {
    const float *biases = (const float *)state + (int64_t)rule->bias_row * vocab;
    for (int i = 0; i < vocab; i++) logits[i] += biases[i];
  }
  if (rule->counts_row < 0) return;
  memcpy(counts, state + (int64_t)rule->counts_row * vocab, vocab * sizeof(int32_t));
  memset(counts + vocab, 0, LANES * sizeof(int32_t));
  for (int i = 0; i < record->depth; i++) {
    int64_t token = record->path[i] < 0 && guessed ? guessed[~record->path[i]] : record->path[i];
    if (token >= 0 && token < vocab) counts[token]++;
  }
  int early = record->position < rule->min_length;
  for (int i = 0; i < vocab; i += LANES) {
    ints group;
    memcpy(&group, counts + i, sizeof(group));
    if (any_lane(group != 0))
      for (int token = i; token < i + LANES; token++)
        if (counts[token]) logits[token] = penalised(logits[token], counts[token], rule, early);
  }
}

// values: [2, vocab rounded up to LANES], of which the first row has the logits. Both rows are overwritten.
// A row that holds a NaN gets the score NaN.
static void sample_row(float *values, int vocab, const SamplingRule *rule, const uint32_t *key,
                       TopTokens best) {
  int size = CEIL_DIV(vocab, LANES) * LANES;
  float *weights = values + size;
  for (int i = vocab; i < size; i++) values[i] = -INFINITY;
  for (int i = 0; i < best.count; i++) best.tokens[i] = i, best.scores[i] = -INFINITY;
  floats tops = splat(-INFINITY);
  ints broken = {0};
  for (int i = 0; i < size; i += LANES) {
    tops = larger(tops, AT(values + i));
    broken |= AT(values + i) != AT(values + i);
  }
  float top = max_lane(tops);
  if (any_lane(broken) || !isfinite(top)) {
    best.scores[0] = NAN;
    return;
  }

  if (rule->temperature == 0) {
    for (int i = 0; i < size; i += LANES)
      if (any_lane(AT(values + i) > lowest_score(best)))
        for (int lane = 0; lane < LANES; lane++) insert_token(best, i + lane, values[i + lane]);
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
    // The noise is below -log(uniform), which the float's exponent bounds, so few tokens need a logarithm.
    floats uniform = uniforms(i, key);
    floats most = __builtin_convertvector(127 - ((ints)uniform >> 23), floats) * 0.6932f;
    ints hopeful = (AT(values + i) >= floor) & (AT(values + i) + most > lowest_score(best));
    if (any_lane(hopeful))
      for (int lane = 0; lane < LANES; lane++)
        if (hopeful[lane]) insert_token(best, i + lane, values[i + lane] - logf(-log1pf(-uniform[lane])));
  }
  for (int i = 0; i < best.count; i++) best.scores[i] *= rule->temperature;
}
