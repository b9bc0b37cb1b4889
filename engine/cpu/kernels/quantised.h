// A linear layer with quantised weights. Each group of weights is read and decoded once, and then
// multiplied by every row as integers. A row is rounded and summed by itself, always in the same order,
// so its bits do not depend on the rest of the batch.
#pragma once
#include "block_types.h"
#include "fp8.h"
#include "integers.h"
#include "rounded.h"
#include "team.h"

// Returns the part that holds `*output`, and makes `*output` relative to that part's first output.
INLINE const Part *part_of(const Part *part, int *output) {
  for (; *output >= part->outputs; part++) *output -= part->outputs;
  return part;
}

INLINE const char *panel_at(const Part *part, int64_t output, int groups) {
  return part->panels + output * (groups / LAYOUTS[part->type].groups) * block_bytes(part->type);
}

#define MAX_HEIGHT 6   // the most rows that are accumulated in registers together
#define BAND_ROWS 48   // rows whose inputs stay in the L2 cache while panels reuse them
#define AHEAD 16384    // how many bytes of weights ahead to prefetch into the L2 cache
#define NEAR_AHEAD 4096  // and into the L1 cache

#define EACH_VECTOR UNROLL for (int v = 0; v < 2; v++)

// With VNNI a group is decoded once, and two rows at a time hide the instructions' latency. Without VNNI
// the registers cannot hold a decoded group, so a type that is quick to decode is decoded word by word as
// it is used, for as many rows as the registers can hold sums for.
INLINE int decodes_lazily(const int type) { return !VNNI && type != Q5_K && type != Q6_K; }
INLINE int tile_height(const int type) { return !decodes_lazily(type) ? 2 : type == Q8_0 ? 4 : MAX_HEIGHT; }

INLINE int32_t start_of(const int type, const Rounded *x, const int half) {
  if (type == Q8_0 || is_int4(type)) return 0;
  return type == Q4_0 ? x->q4_start : type == Q6_K ? x->q6_starts[half] : (Number){.value = x->anchor}.bits;
}

// Adds one group's products to `height` rows. g: the scales of a panel's two vectors. sums: [height][PANEL].
INLINE void add_rows(const int type, const int height, Group group, words decoded[][2], const Scales *g,
                     const Rounded *x, float *sums) {
  const int bits = LAYOUTS[type].bits, halves = type == Q6_K ? 2 : 1, count = GROUP / 4 / halves;
  const int spare = type == Q8_0 && !VNNI;
#define EACH_SUM UNROLL for (int r = 0; r < height; r++) EACH_VECTOR
  floats totals[MAX_HEIGHT][2];
  // This barrier keeps the compiler from decoding once for all heights and spilling the result to the stack.
  if (!VNNI) __asm__ volatile("" : "+r"(group.low), "+r"(g));
  UNROLL for (int half = 0; half < halves; half++) {
    Dot dots[MAX_HEIGHT][2] = {0};
    UNROLL for (int i = 0, word = half * count; i < count; i++, word++) {
      words q[2];
      EACH_VECTOR q[v] = decodes_lazily(type) ? decode_word(type, group, v * LANES, word) : decoded[word][v];
      EACH_SUM add_word(dots[r] + v, start_of(type, x + r, half), q[v], x[r].values[word], i, count, bits);
    }
    EACH_SUM if (spare)
      add_word(dots[r] + v, 0, decode_word(type, group, v * LANES, x[r].halved), x[r].spare, 1, 2, bits);
    EACH_SUM {
      floats sum = half ? totals[r][v] : AT(sums + r * PANEL + v * LANES);
      floats scale = half ? g[v].other : g[v].scale;
      if (has_offset(type)) sum = add_products(sum, g[v].other, splat(x[r].total));
      ints dot = dots[r][v].sum;
      if (type == Q8_0)
        sum = add_products(sum, add_products(splat(x[r].total), __builtin_convertvector(dot, floats),
                                             splat(x[r].q8_scale)), scale * -128);
      else if (is_int4(type))
        sum = add_products(sum, __builtin_convertvector(dot, floats) * x[r].q8_scale, scale * -128);
      else sum = add_products(sum, (floats)dot - x[r].anchor, scale);
      if (half + 1 < halves) totals[r][v] = sum;
      else AT(sums + r * PANEL + v * LANES) = sum;
    }
  }
#undef EACH_SUM
}

// x: [groups][rows], from the first of `count` rows on. sums: [count][PANEL].
INLINE void add_panel(const int type, const char *block, int groups, const Rounded *x, int rows, int count,
                      float *sums) {
  const int in_block = LAYOUTS[type].groups, bytes = PANEL * block_bytes(type), share = bytes / in_block;
  const int height = tile_height(type);
  for (const char *end = block + groups / in_block * bytes; block < end; block += bytes) {
    Scales scales[MOST_GROUPS][2];
    EACH_VECTOR UNROLL for (int group = 0; group < in_block; group++)
      scales[group][v] = decode_scales(type, block, group, v * LANES);
    _Pragma("GCC unroll 1") for (size_t group = 0; group < in_block; group++, x += rows) {
      UNROLL for (int line = 0; line < share; line += 64) {
        // Prefetch into the L2 cache, which can have far more lines in flight than the L1 cache.
        __builtin_prefetch(block + AHEAD + group * share + line, 0, 2);
        // Then prefetch from there into the L1 cache. A large block is not read in order, so all of it is due.
        __builtin_prefetch(block + MAX(bytes, NEAR_AHEAD) + group * share + line);
      }
      Group g = group_of(type, block, group);
      words decoded[GROUP / 4][2];
      EACH_VECTOR UNROLL for (int i = 0; i < GROUP / 4; i++)
        decoded[i][v] = decode_word(type, g, v * LANES, i);
#define ADD_ROWS(height) add_rows(type, height, g, decoded, scales[group], x + r, sums + r * PANEL)
      int r = 0;
      for (; r + height <= count; r += height) ADD_ROWS(height);
      UNROLL for (int left = 1; left < height; left++)
        if (left == count - r) ADD_ROWS(left);
#undef ADD_ROWS
    }
  }
}

// Multiplies `count` rows from row `first` on. out: [count, width], from the panel's first output on.
static void multiply_block_panel(int type, const char *panel, int groups, const void *staged, int first,
                                 int rows, int count, const float *bias, float *out, int64_t width) {
  _Alignas(64) float sums[BAND_ROWS][PANEL];
  for (int r = 0; r < count; r++)
    for (int i = 0; i < PANEL; i += LANES) {
      AT(sums[r] + i) = splat(0);
      if (bias) AT(sums[r] + i) = AT(bias + i);
    }
  switch (type) {
#define CASE(type) \
  case type: add_panel(type, panel, groups, (const Rounded *)staged + first, rows, count, *sums); break;
    EACH_BLOCK_TYPE(CASE)
#undef CASE
    case FP8: add_fp8_panel(panel, groups, (const FloatGroup *)staged + first, rows, count, *sums);
  }
  for (int r = 0; r < count; r++) memcpy(out + r * width, sums[r], sizeof *sums);
}

// out: [rows, width].
static void multiply_parts(Member *me, const Part *parts, int groups, const void *staged, int rows,
                           const float *bias, float *out, int64_t width) {
  int panels = width / PANEL, bands = CEIL_DIV(rows, BAND_ROWS);
  SHARE(me, piece, bands * panels) {
    int band = piece / panels, first = band * rows / bands, end = (band + 1) * rows / bands;
    int column = piece % panels * PANEL, within = column;
    const Part *part = part_of(parts, &within);
    multiply_block_panel(part->type, panel_at(part, within, groups), groups, staged, first, rows, end - first,
                         bias ? bias + column : NULL, out + first * width + column, width);
  }
}
