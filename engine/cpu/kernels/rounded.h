// Quantises activations to 8 bits, with a scale for each group, as the input of a quantised linear layer.
#pragma once
#include <math.h>

#include "block_types.h"
#include "integers.h"

// A group of one row's inputs. It fills a cache line, so threads never share one.
typedef struct {
  _Alignas(64) int32_t values[GROUP / 4];
  float q8_scale, total;  // the scale over -128, which is Q8_0's offset, and the sum of the inputs
  // A float whose last mantissa bit is worth the scale, if the scale is a power of two. An integer that is
  // added to the float's bits comes out scaled, which saves a multiplication.
  float anchor;
  int32_t q4_start, q6_starts[2];  // initial values of the sums, which subtract the weights' zero point
  // Without VNNI, 8-bit weights limit the sum of each pair of inputs, which would make the scale coarser.
  // So the values of the largest word, whose index is `halved`, are halved, and `spare` holds the remainders.
  int32_t spare;
  uint32_t halved;
} Rounded;

typedef union {
  int32_t bits;
  float value;
} Number;

// Magnitudes are compared by their bits. A NaN is then the largest, and so propagates to the outputs.
#define LEAST_SIZE (Number){.value = 1e-25f}.bits

INLINE int32_t size_of(float x) { return (Number){.value = x}.bits & 0x7fffffff; }

INLINE float largest_input(const float *x) {
  ints sizes = LEAST_SIZE - (ints){0};
  UNROLL for (int k = 0; k < GROUP; k += LANES) sizes = larger_ints(sizes, (ints)AT(x + k) & 0x7fffffff);
  return (Number){max_int_lane(sizes)}.value;
}

// Returns the largest magnitude of an input or of a pair's sum. If `halved` is not null, the word with that
// magnitude counts as halved, and its index is written to `halved`.
INLINE float largest_pair(const float *x, uint32_t *halved) {
  int32_t pairs[GROUP / 2], first = LEAST_SIZE, second = LEAST_SIZE;
  _Pragma("omp simd") for (int k = 0; k < GROUP / 2; k++)
    pairs[k] = MAX(size_of(x[2 * k] + x[2 * k + 1]), MAX(size_of(x[2 * k]), size_of(x[2 * k + 1])));
  UNROLL for (int word = 0; word < GROUP / 4; word++) {
    int32_t size = (MAX(pairs[2 * word], pairs[2 * word + 1]) & ~7) | word;  // The low bits name the word.
    second = MAX(second, MIN(first, size)), first = MAX(first, size);
  }
  if (!halved) return (Number){first}.value;
  *halved = first & 7;
  return (Number){MAX(second, size_of((Number){first}.value / 2))}.value;
}

// `types` has a bit for each block type of the layer. GGUF's weights of fewer than 8 bits are so much coarser
// than the inputs that the inputs can afford a scale that is rounded up to a power of two. INT4, whose makers
// calibrate it for exact inputs, is never mixed with another type.
static void round_group(const float *x, int types, Rounded *to) {
  int coarse = types != 1 << Q8_0 && !is_int4(__builtin_ctz(types)), paired = !VNNI && types & 1 << Q8_0;
  to->spare = to->halved = 0;
  Number scale = {.value = (paired ? largest_pair(x, coarse ? NULL : &to->halved) : largest_input(x)) / 127};
  if (coarse && isfinite(scale.value)) scale.bits = (scale.bits + 0x7fffff) & 0x7f800000;
  float inverse = 1 / scale.value;
  int32_t whole[GROUP];
  ints halves = {0};  // the sums of both halves, in 16 bits each
  UNROLL for (int k = 0; k < GROUP; k += LANES) {
    ints values = (ints)(AT(x + k) * inverse + 0x1.8p23f) - (Number){.value = 0x1.8p23f}.bits;
    store_bytes((int8_t *)to->values + k, *(ints *)(whole + k) = values);
    halves += values << (k < GROUP / 2 ? 0 : 16);
  }
  if (paired && !coarse)
    for (uint32_t k = 0, word = to->halved; k < 4; k++) {
      int32_t value = whole[4 * word + k];
      ((int8_t *)(to->values + word))[k] = value >> 1, ((int8_t *)&to->spare)[k] = value - (value >> 1);
    }
  int32_t both = sum_int_lanes(halves), totals[2] = {(int16_t)both, (both - (int16_t)both) >> 16};
  uint32_t total = totals[0] + totals[1], anchor = (Number){.value = scale.value * 0x1.8p23f}.bits;
  to->q8_scale = scale.value / -128, to->total = (int32_t)total * scale.value;
  to->anchor = (Number){anchor}.value, to->q4_start = anchor - 8 * total;
  for (int half = 0; half < 2; half++) to->q6_starts[half] = anchor - 32u * totals[half];
}

// staged: [groups][rows]. The first `lead` inputs, and any past the row's end, are another rank's: zero here.
static void stage_rounded(Rounded *staged, int row, int rows, const float *x, int width, int lead, int groups,
                          int types) {
  for (int group = 0, start = -lead; group < groups; group++, start += GROUP) {
    float padded[GROUP];
    int whole = start >= 0 && start + GROUP <= width;
    if (!whole)
      for (int k = 0; k < GROUP; k++) padded[k] = start + k >= 0 && start + k < width ? x[start + k] : 0;
    round_group(whole ? x + start : padded, types, staged + (int64_t)group * rows + row);
  }
}
