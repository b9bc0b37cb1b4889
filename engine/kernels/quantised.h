// A linear layer over weights in blocks. Each group of weights is read and decoded once, and then
// multiplied by every row as integers. A row is rounded and summed by itself, always in the same order,
// so its bits do not depend on the rest of the batch.
#pragma once
#include <math.h>

#include "block_types.h"
#include "integers.h"
#include "team.h"

// A group of one row's inputs, rounded to 8 bits.
typedef struct {
  int32_t values[GROUP / 4];
  float scale, total;
  int32_t for_q8, for_q4, for_q6[2];  // what takes the middle of the weights' range off their products
} Rounded;

// Outputs that have one block type.
typedef struct {
  const char *panels;
  int64_t type, outputs;  // a multiple of PANEL
} Part;

#ifndef SIDE
#define SIDE (TILE_ROWS > 6 ? 2 : 1)  // vectors of outputs whose decoded weights fit the registers
#endif
#ifndef ABREAST
#define ABREAST 2      // rows whose sums are under way together, to hide the instructions' latency
#endif
#ifndef BAND_ROWS
#define BAND_ROWS 48   // rows whose inputs stay in the second-level cache while panels go by
#endif
#ifndef PANEL_STREAMS
#define PANEL_STREAMS 4
#endif
#ifndef AHEAD
#define AHEAD 2048
#endif
#ifndef HINT
#define HINT 3
#endif

static void round_group(const float *x, Rounded *to) {
  // Sizes are compared by their bits, by which a NaN is the largest, so that it reaches the outputs.
  union { int32_t bits; float value; } largest = {.value = 1e-30f};
  int32_t bits[GROUP], most = largest.bits;
  memcpy(bits, x, sizeof bits);
  for (int k = 0; k < GROUP; k++) most = MAX(most, bits[k] & 0x7fffffff);
  largest.bits = most;
  float top = largest.value, inverse = 127 / top;
  int8_t values[GROUP];
  int32_t totals[2];
  for (int half = 0; half < 2; half++) {
    int32_t total = 0;
#pragma omp simd reduction(+ : total)
    for (int k = half * GROUP / 2; k < (half + 1) * GROUP / 2; k++) {
      int32_t value = x[k] * inverse + copysignf(0.5f, x[k]);
      values[k] = value, total += value;
    }
    totals[half] = total;
  }
  memcpy(to->values, values, sizeof values);
  int32_t total = totals[0] + totals[1];
  to->scale = top / 127, to->total = total * to->scale;
  to->for_q8 = -128 * total, to->for_q4 = -8 * total;
  to->for_q6[0] = -32 * totals[0], to->for_q6[1] = -32 * totals[1];
}

// staged: [groups][rows]. The blocks' inputs before `lead`, and after the row's, are another rank's.
static void stage_rounded(Rounded *staged, int row, int rows, const float *x, int width, int lead, int groups) {
  for (int group = 0, start = -lead; group < groups; group++, start += GROUP) {
    float padded[GROUP];
    int whole = start >= 0 && start + GROUP <= width;
    for (int k = 0; !whole && k < GROUP; k++) padded[k] = start + k >= 0 && start + k < width ? x[start + k] : 0;
    round_group(whole ? x + start : padded, staged + (int64_t)group * rows + row);
  }
}

// sums: [height][PANEL], from the first of SIDE vectors on.
INLINE void add_rows(const int type, const int height, const Group *g, const Rounded *x, float *sums) {
  const int bits = LAYOUTS[type].bits, halves = type == Q6_K ? 2 : 1, count = GROUP / 4 / halves;
  const int step = MIN(count, DOT_WORDS);
  floats products[ABREAST][SIDE];
#define EACH_SUM UNROLL for (int r = 0; r < height; r++) UNROLL for (int v = 0; v < SIDE; v++)
  UNROLL for (int half = 0; half < halves; half++) {
    ints dots[ABREAST][SIDE];
    EACH_SUM dots[r][v] = (type == Q8_0 ? x[r].for_q8 : type == Q4_0 ? x[r].for_q4 : type == Q6_K ? x[r].for_q6[half] : 0) - (ints){0};
    UNROLL for (int i = half * count; i < (half + 1) * count; i += step)
      EACH_SUM dots[r][v] = add_dot(dots[r][v], g[v].q + i, x[r].values + i, step, bits);
    EACH_SUM {
      floats dot = __builtin_convertvector(dots[r][v], floats);
      if (half) products[r][v] = add_products(products[r][v], dot, g[v].other);
      else products[r][v] = dot * g[v].scale;
    }
  }
  EACH_SUM {
    floats sum = AT(sums + r * PANEL + v * LANES);
    if (type == Q4_K || type == Q5_K) sum = add_products(sum, g[v].other, splat(x[r].total));
    AT(sums + r * PANEL + v * LANES) = add_products(sum, products[r][v], splat(x[r].scale));
  }
#undef EACH_SUM
}

// The panels `panel`, `panel + apart`, ... of a part, for `count` rows. x: [groups][rows], from the first.
INLINE void add_panels(const int type, const char *first, int64_t stride, int streams, int groups,
                       const Rounded *x, int rows, int count, float *sums) {
  const int in_block = LAYOUTS[type].groups, bytes = PANEL * block_bytes(type);
  for (unsigned group = 0; group < groups; group++, x += rows) {
    const char *block = first + group / in_block * bytes;
    for (int stream = 0; stream < streams; stream++, block += stride) {
      const char *ahead = block + group % in_block * (bytes / in_block) + AHEAD + (in_block > 1) * bytes;
      if (AHEAD) UNROLL for (int line = 0; line < bytes / in_block; line += 64) __builtin_prefetch(ahead + line, 0, HINT);
      for (int lane = 0; lane < PANEL; lane += SIDE * LANES) {
        Group g[SIDE];
        UNROLL for (int v = 0; v < SIDE; v++) g[v] = decode(type, block, group % in_block, lane + v * LANES);
        float *own = sums + stream * count * PANEL + lane;
        int r = 0;
        for (; r + ABREAST <= count; r += ABREAST) add_rows(type, ABREAST, g, x + r, own + r * PANEL);
        for (; r < count; r++) add_rows(type, 1, g, x + r, own + r * PANEL);
      }
    }
  }
}

// out: [count, width], from the part's first output on.
static void multiply_block_panels(const Part *part, int panel, int apart, int groups, const Rounded *x,
                                  int rows, int count, const float *bias, float *out, int64_t width) {
  int streams = CEIL_DIV(part->outputs / PANEL - panel, apart);
  int64_t bytes = (int64_t)groups / LAYOUTS[part->type].groups * PANEL * block_bytes(part->type);
  _Alignas(64) float sums[streams][count][PANEL];
  memset(sums, 0, sizeof sums);
  switch (part->type) {
#define CASE(type)                                                                                     \
  case type:                                                                                           \
    add_panels(type, part->panels + panel * bytes, apart * bytes, streams, groups, x, rows, count, **sums); \
    break;
    EACH_BLOCK_TYPE(CASE)
#undef CASE
  }
  for (int stream = 0; stream < streams; stream++)
    for (int r = 0; r < count; r++)
      for (int i = 0, column = (panel + stream * apart) * PANEL; i < PANEL; i += LANES) {
        floats sum = AT(sums[stream][r] + i);
        if (bias) sum += AT(bias + column + i);
        AT(out + r * width + column + i) = sum;
      }
}

// out: [rows, width].
static void multiply_parts(Member *me, const Part *parts, int count, int groups, const Rounded *x, int rows,
                           const float *bias, float *out, int64_t width) {
  // The same number of pieces of a part for each thread, and as few as PANEL_STREAMS allows.
  int apart[count], pieces = 0, bands = CEIL_DIV(rows, BAND_ROWS);
  for (int i = 0; i < count; i++) {
    int panels = parts[i].outputs / PANEL;
    pieces += apart[i] = MIN(panels, CEIL_DIV(panels, PANEL_STREAMS * me->size) * me->size);
  }
  SHARE(me, piece, bands * pieces) {
    int band = piece / pieces, first = band * rows / bands, end = (band + 1) * rows / bands;
    int panel = piece % pieces, i = 0, column = 0;
    for (; panel >= apart[i]; i++) panel -= apart[i], column += parts[i].outputs;
    multiply_block_panels(parts + i, panel, apart[i], groups, x + first, rows, end - first,
                          bias ? bias + column : NULL, out + first * width + column, width);
  }
}
