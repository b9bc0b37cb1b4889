// A linear layer with 16- or 32-bit weights. Each weight is read from memory once for a whole group of rows.
// Every output is summed in input order, so a row's bits do not depend on the rest of the batch.
#pragma once
#include <math.h>

#include "team.h"

// From Zen 4 on, AMD multiplies bfloat16 pairs as quickly as single floats. Inputs are then rounded to
// bfloat16, as a GPU's are. Intel's instruction is no quicker than widening the weights.
#if NUMBERS == BFLOAT16 && LANES == 16 && defined(__AVX512BF16__) && \
    (defined(__znver3__) || defined(__znver4__) || defined(__znver5__) || defined(__znver6__))
#define PAIRED 1
#else
#define PAIRED 0
#endif

// Weights are stored as [panel][step][PANEL columns]. A step is one input, or two if PAIRED.
#if NUMBERS == FLOAT32
typedef uint32_t Weight;
#else
typedef uint16_t Weight;
#endif

#if PAIRED
#define STEP_INPUTS 2
typedef int32_t Input;  // two bfloat16 values
#else
#define STEP_INPUTS 1
typedef float Input;
#endif

#define STEP_BYTES ((int)sizeof(Weight) * STEP_INPUTS * PANEL)
#define CHUNK 128       // steps whose weights stay in the L1 cache while tiles reuse them
#define SHORT_RUN 32    // steps taken in one panel before moving to the next, when there is a single tile
#define STREAMS 4       // panels that a thread reads from memory side by side
#define GROUP_TILES 8   // tiles whose inputs stay in the L2 cache while panels reuse them

// bfloat16 keeps columns c and c + LANES in one word: a shift and a mask then unpack both.
INLINE int64_t place_of(int column, int k) {
  int place = NUMBERS == BFLOAT16 && !PAIRED ? column % LANES * 2 + column / LANES : column;
  return ((int64_t)k / STEP_INPUTS * PANEL + place) * STEP_INPUTS + k % STEP_INPUTS;
}

static void unpack_row(const Weight *panel, int inputs, int column, float *out) {
  for (int start = 0; start < inputs; start += LANES) {
    Weight own[LANES] = {0};
    int count = MIN(LANES, inputs - start);
    for (int k = 0; k < count; k++) own[k] = panel[place_of(column, start + k)];
    floats row = NUMBERS == FLOAT32 ? AT(own) : NUMBERS == BFLOAT16 ? load_bfloat16(own) : load_float16(own);
    memcpy(out + start, &row, count * sizeof *out);
  }
}

static void pack_panel(const Weight *source, int inputs, int columns, Weight *panel) {
  const int chunk = CHUNK * STEP_INPUTS;
  for (int start = 0; start < inputs; start += chunk)
    for (int column = 0; column < columns; column++) {
      const Weight *from = source + (int64_t)column * inputs + start;
      Weight *to = panel + place_of(column, start);
      // The processor's own prefetcher cannot follow this many rows.
      for (int k = 0; k < chunk; k += 64 / sizeof *from) __builtin_prefetch(from + chunk + k, 0, 2);
      for (int k = 0, count = MIN(chunk, inputs - start); k < count; k += STEP_INPUTS)
        memcpy(to + k * PANEL, from + k, STEP_INPUTS * sizeof *from);
    }
}

// staged: [chunk][row][CHUNK]
static void stage_plain(Input *staged, int row, int rows, const float *x, int width) {
  for (int start = 0; start < width; start += CHUNK * STEP_INPUTS) {
    Input *to = staged + (int64_t)start / STEP_INPUTS * rows + row * CHUNK;
    int count = MIN(CHUNK * STEP_INPUTS, width - start);
#if PAIRED
    uint16_t rounded[CHUNK * STEP_INPUTS];
    for (int k = 0; k < count; k++) rounded[k] = to_bfloat16(x[start + k]);
    memcpy(to, rounded, count * sizeof *rounded);
#else
    memcpy(to, x + start, count * sizeof *x);
#endif
  }
}

#define HIGH 0xffff0000u
INLINE void load_step(const char *p, floats *left, floats *right) {
#if NUMBERS == BFLOAT16 && LANES == 8 && defined(__AVX2__)
  static const words high[1] = {{HIGH, HIGH, HIGH, HIGH, HIGH, HIGH, HIGH, HIGH}};
  // The mask is read from memory, to save a register.
  __asm__ volatile("vmovdqu %2, %1; vpslld $16, %1, %0; vpand %3, %1, %1"
                   : "=&x"(*left), "=&x"(*right) : "m"(*(const words *)p), "m"(*high));
#elif NUMBERS == BFLOAT16 && !PAIRED
  words both = *(const words *)p;
  *left = (floats)(both << 16), *right = (floats)(both & HIGH);
#elif NUMBERS == FLOAT16
  *left = load_float16(p), *right = load_float16(p + STEP_BYTES / 2);
#else
  *left = AT(p), *right = AT(p + STEP_BYTES / 2);
#endif
}

INLINE floats add_product(floats sum, floats weights, Input x) {
#if PAIRED
  __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x - (ints){0}));
  return sum;
#else
  return add_products(sum, weights, splat(x));
#endif
}

// Adds one chunk to a tile's sums. Each step also prefetches from `ahead` plus the next of `offsets`,
// and `ahead` advances by `pace` bytes after every STREAMS steps.
INLINE void add_chunk(const int height, floats (*sums)[2], const Input *x, const char *weights,
                      int steps, const char *ahead, const int64_t *offsets, int pace) {
  floats left[TILE_ROWS], right[TILE_ROWS];
  UNROLL for (int r = 0; r < height; r++) left[r] = sums[r][0], right[r] = sums[r][1];
  for (const Input *end = x + steps; x < end; ahead += pace) {
    UNROLL for (int turn = 0; turn < STREAMS; turn++, x++, weights += STEP_BYTES) {
      UNROLL for (int line = 0; line < STEP_BYTES; line += 64)
        __builtin_prefetch(ahead + offsets[turn] + line);
      floats a, b;
      load_step(weights, &a, &b);
      UNROLL for (int r = 0; r < height; r++) {
        left[r] = add_product(left[r], a, x[r * CHUNK]);
        right[r] = add_product(right[r], b, x[r * CHUNK]);
      }
    }
  }
  UNROLL for (int r = 0; r < height; r++) sums[r][0] = left[r], sums[r][1] = right[r];
}

INLINE void write_sums(const Linear *layer, const floats *sums, int panel, float *row) {
  for (int half = 0; half < 2; half++) {
    int column = panel * PANEL + half * LANES;
    AT(row + column) = sums[half];
    if (layer->bias) AT(row + column) += AT(layer->bias + column);
  }
}

// Multiplies rows [first, first + count) by the panels `panel`, `panel + apart`, ... The panels take turns
// in short runs, and their next runs are prefetched together, a cache line from each in turn, because a core
// reads several distant streams from memory much faster than one stream.
static void multiply_panels(const Linear *layer, int panel, int apart, const Input *x, int rows, int first,
                            int count, float *out) {
  int streams = CEIL_DIV(layer->outputs / PANEL - panel, apart);
  _Alignas(64) floats sums[streams][count][2];
  memset(sums, 0, sizeof sums);
  int steps = layer->inputs / STEP_INPUTS, tiles = CEIL_DIV(count, TILE_ROWS);
  int lowest = count / tiles, taller = count % tiles, run = tiles == 1 ? SHORT_RUN : CHUNK;
  int pace = CEIL_DIV(STREAMS * STEP_BYTES, streams * tiles);
  int64_t stride = (int64_t)apart * steps * STEP_BYTES, offsets[STREAMS];
  for (int turn = 0; turn < STREAMS; turn++)
    offsets[turn] = turn % streams * stride + turn / streams * STEP_BYTES;
  for (int start = 0; start < steps; start += run) {
    int length = MIN(run, steps - start);
    const Input *inputs = x + (int64_t)(start / CHUNK * rows + first) * CHUNK + start % CHUNK;
    const char *weights = layer->weights + ((int64_t)panel * steps + start) * STEP_BYTES;
    const char *ahead = weights + run * STEP_BYTES;
    for (int stream = 0; stream < streams; stream++, weights += stride) {
      for (int tile = 0, row = 0; tile < tiles; tile++) {
        int height = lowest + (tile < taller);
        switch (height) {
#define CASE(n)                                                                                    \
  case n:                                                                                          \
    add_chunk(n, sums[stream] + row, inputs + row * CHUNK, weights, length, ahead, offsets, pace); \
    break;
          EACH_TILE_HEIGHT(CASE)
#undef CASE
        }
        row += height, ahead += pace * length / STREAMS;
      }
    }
  }
  for (int stream = 0; stream < streams; stream++)
    for (int r = 0; r < count; r++)
      write_sums(layer, sums[stream][r], panel + stream * apart, out + (first + r) * layer->outputs);
}

// out: [rows, layer->outputs]. The inputs are a multiple of STREAMS steps, and the outputs of PANEL.
static void multiply_plain(Member *me, const Linear *layer, const Input *x, int rows, float *out) {
  int panels = layer->outputs / PANEL, tiles = CEIL_DIV(rows, TILE_ROWS);
  int groups = CEIL_DIV(tiles, GROUP_TILES);
  // Every thread gets the same number of pieces, and a piece has at most STREAMS panels.
  int apart = MIN(panels, CEIL_DIV(panels, STREAMS * me->size) * me->size);
  SHARE(me, piece, groups * apart) {
    int group = piece / apart, first = group * tiles / groups * TILE_ROWS;
    int end = MIN(rows, (group + 1) * tiles / groups * TILE_ROWS);
    multiply_panels(layer, piece % apart, apart, x, rows, first, end - first, out);
  }
}
