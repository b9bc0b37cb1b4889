// A linear layer over weights in blocks. Each group of weights is read and decoded once, and then
// multiplied by every row as integers. A row is rounded and summed by itself, always in the same order,
// so its bits do not depend on the rest of the batch.
#pragma once
#include <math.h>

#include "block_types.h"
#include "integers.h"
#include "team.h"

// A group of one row's inputs, rounded to 8 bits. It fills a cache line, so threads never share one.
typedef struct {
  _Alignas(64) int32_t values[GROUP / 4];
  float scale, total;
  // A float whose last place is worth `scale`, if that is a power of two. Integers that are added to
  // its bits come out scaled, which spares a multiplication.
  float anchor;
  int32_t q8_start, q4_start, q6_starts[2];  // sums begin with these, to take off the weights' middle
} Rounded;

// Outputs that have one block type.
typedef struct {
  const char *panels;
  int64_t type, outputs;  // a multiple of PANEL
} Part;

// The part that has an output, whose number it then counts from its own first.
INLINE const Part *part_of(const Part *part, int *output) {
  for (; *output >= part->outputs; part++) *output -= part->outputs;
  return part;
}

INLINE const char *panel_at(const Part *part, int64_t output, int groups) {
  return part->panels + output * (groups / LAYOUTS[part->type].groups) * block_bytes(part->type);
}

#define ABREAST 2      // rows whose sums are under way together, to hide the instructions' latency
#define BAND_ROWS 48   // rows whose inputs stay in the second-level cache while panels go by
#define AHEAD 16384    // bytes between the weights that are being fetched and those in use

typedef union {
  int32_t bits;
  float value;
} Number;

// Weights of fewer than 8 bits are so much coarser than the inputs that those can spare part of a bit.
static void round_group(const float *x, int power_of_two, Rounded *to) {
  // Sizes are compared by their bits, by which a NaN is the largest, so that it reaches the outputs.
  ints sizes = (Number){.value = 1e-25f}.bits - (ints){0};
  UNROLL for (int k = 0; k < GROUP; k += LANES) sizes = larger_ints(sizes, (ints)AT(x + k) & 0x7fffffff);
  Number scale = {.value = (Number){max_int_lane(sizes)}.value / 127};
  if (power_of_two && isfinite(scale.value)) scale.bits = (scale.bits + 0x7fffff) & 0x7f800000;
  float inverse = 1 / scale.value;
  ints halves = {0};  // the sums of both halves, in 16 bits each
  UNROLL for (int k = 0; k < GROUP; k += LANES) {
    ints values = (ints)(AT(x + k) * inverse + 0x1.8p23f) - (Number){.value = 0x1.8p23f}.bits;
    store_bytes((int8_t *)to->values + k, values);
    halves += values << (k < GROUP / 2 ? 0 : 16);
  }
  int32_t both = sum_int_lanes(halves), totals[2] = {(int16_t)both, (both - (int16_t)both) >> 16};
  uint32_t total = totals[0] + totals[1], anchor = (Number){.value = scale.value * 0x1.8p23f}.bits;
  to->scale = scale.value, to->total = (int32_t)total * scale.value, to->anchor = (Number){anchor}.value;
  to->q8_start = -128 * total, to->q4_start = anchor - 8 * total;
  for (int half = 0; half < 2; half++) to->q6_starts[half] = anchor - 32u * totals[half];
}

// staged: [groups][rows]. The blocks' inputs before `lead`, and after the row's, are another rank's.
static void stage_rounded(Rounded *staged, int row, int rows, const float *x, int width, int lead, int groups,
                          int power_of_two) {
  for (int group = 0, start = -lead; group < groups; group++, start += GROUP) {
    float padded[GROUP];
    int whole = start >= 0 && start + GROUP <= width;
    if (!whole)
      for (int k = 0; k < GROUP; k++) padded[k] = start + k >= 0 && start + k < width ? x[start + k] : 0;
    round_group(whole ? x + start : padded, power_of_two, staged + (int64_t)group * rows + row);
  }
}

INLINE int32_t start_of(const int type, const Rounded *x, const int half) {
  if (type == Q8_0) return x->q8_start;
  return type == Q4_0 ? x->q4_start : type == Q6_K ? x->q6_starts[half] : (Number){.value = x->anchor}.bits;
}

// g: a panel's two vectors. sums: [height][PANEL].
INLINE void add_rows(const int type, const int height, const Group *g, const Rounded *x, float *sums) {
  const int bits = LAYOUTS[type].bits, halves = type == Q6_K ? 2 : 1, count = GROUP / 4 / halves;
#define EACH_SUM UNROLL for (int r = 0; r < height; r++) UNROLL for (int v = 0; v < 2; v++)
  floats totals[ABREAST][2];
  UNROLL for (int half = 0; half < halves; half++) {
    Dot dots[ABREAST][2] = {0};
    UNROLL for (int i = 0, word = half * count; i < count; i++, word++)
      EACH_SUM add_word(dots[r] + v, start_of(type, x + r, half), g[v].q[word], x[r].values[word], i, count,
                        bits);
    EACH_SUM {
      floats sum = half ? totals[r][v] : AT(sums + r * PANEL + v * LANES);
      floats scale = half ? g[v].other : g[v].scale;
      if (type == Q4_K || type == Q5_K) sum = add_products(sum, g[v].other, splat(x[r].total));
      ints dot = dots[r][v].sum;
      if (type == Q8_0) sum = add_products(sum, __builtin_convertvector(dot, floats), scale * x[r].scale);
      else sum = add_products(sum, (floats)dot - x[r].anchor, scale);
      totals[r][v] = sum;
    }
  }
  EACH_SUM AT(sums + r * PANEL + v * LANES) = totals[r][v];
#undef EACH_SUM
}

// x: [groups][rows], from the first of `count` rows on. sums: [count][PANEL].
INLINE void add_panel(const int type, const char *block, int groups, const Rounded *x, int rows, int count,
                      float *sums) {
  const int in_block = LAYOUTS[type].groups, bytes = PANEL * block_bytes(type), share = bytes / in_block;
  for (const char *end = block + groups / in_block * bytes; block < end; block += bytes)
    _Pragma("GCC unroll 1") for (unsigned group = 0; group < in_block; group++, x += rows) {
      UNROLL for (int line = 0; line < share; line += 64) {
        // From memory into the second-level cache, which can wait for far more lines than the first.
        __builtin_prefetch(block + AHEAD + group * share + line, 0, 2);
        // A large block is not read in order, so the processor cannot foresee what the first needs.
        if (in_block > 1) __builtin_prefetch(block + bytes + group * share + line);
      }
      Group g[2] = {decode(type, block, group, 0), decode(type, block, group, LANES)};
      int r = 0;
      for (; r + ABREAST <= count; r += ABREAST) add_rows(type, ABREAST, g, x + r, sums + r * PANEL);
      for (; r < count; r++) add_rows(type, 1, g, x + r, sums + r * PANEL);
    }
}

// out: [count, width], from the panel's first output on.
static void multiply_block_panel(int type, const char *panel, int groups, const Rounded *x, int rows,
                                 int count, const float *bias, float *out, int64_t width) {
  _Alignas(64) float sums[BAND_ROWS][PANEL];
  for (int r = 0; r < count; r++)
    for (int i = 0; i < PANEL; i += LANES) {
      AT(sums[r] + i) = splat(0);
      if (bias) AT(sums[r] + i) = AT(bias + i);
    }
  switch (type) {
#define CASE(type) \
  case type: add_panel(type, panel, groups, x, rows, count, *sums); break;
    EACH_BLOCK_TYPE(CASE)
#undef CASE
  }
  for (int r = 0; r < count; r++) memcpy(out + r * width, sums[r], sizeof *sums);
}

// out: [rows, width].
static void multiply_parts(Member *me, const Part *parts, int groups, const Rounded *x, int rows,
                           const float *bias, float *out, int64_t width) {
  int panels = width / PANEL, bands = CEIL_DIV(rows, BAND_ROWS);
  SHARE(me, piece, bands * panels) {
    int band = piece / panels, first = band * rows / bands, end = (band + 1) * rows / bands;
    int column = piece % panels * PANEL, within = column;
    const Part *part = part_of(parts, &within);
    multiply_block_panel(part->type, panel_at(part, within, groups), groups, x + first, rows, end - first,
                         bias ? bias + column : NULL, out + first * width + column, width);
  }
}
