// A linear layer that reads each weight from memory once, however many rows there are.
// Every output is summed in input order, so a row's bits do not depend on the rest of the batch.
#pragma once
#include <math.h>

#include "team.h"

// From Zen 4 on, AMD multiplies bfloat16 pairs as quickly as single floats. Inputs are then rounded to
// bfloat16, as a GPU's are. Intel's instruction is no quicker than widening the weights.
#if WEIGHTS == BFLOAT16 && LANES == 16 && defined(__AVX512BF16__) && \
    (defined(__znver3__) || defined(__znver4__) || defined(__znver5__) || defined(__znver6__))
#define PAIRED 1
#else
#define PAIRED 0
#endif

// Weights are stored as [panel][step][PANEL columns]. A step is one input, or two for INT8 and PAIRED.
#if WEIGHTS == FLOAT32
typedef uint32_t Weight;
#elif WEIGHTS == INT8
typedef int8_t Weight;
#else
typedef uint16_t Weight;
#endif

#if WEIGHTS == INT8
#define STEP_INPUTS 2
typedef int32_t Input;  // two int16 values
typedef ints Sums;
#elif PAIRED
#define STEP_INPUTS 2
typedef int32_t Input;  // two bfloat16 values
typedef floats Sums;
#else
#define STEP_INPUTS 1
typedef float Input;
typedef floats Sums;
#endif

#define STEP_BYTES ((int)sizeof(Weight) * STEP_INPUTS * PANEL)
#define CHUNK 128       // steps whose weights stay in the first-level cache while tiles reuse them
#define SHORT_RUN 32    // steps of one stream at a time, when there is a single tile
#define STREAMS 4
#define GROUP_TILES 8   // tiles whose inputs stay in the second-level cache while panels go by

typedef struct {
  const char *weights;
  const float *scales, *bias;  // [outputs], or null
  int64_t inputs, outputs;     // multiples of STREAMS steps, and of PANEL
} Linear;

// Rows made ready for a linear layer.
typedef struct {
  Input *values;  // [chunk][row][CHUNK]
  float *scales;  // [row], for INT8
} Staged;

static void pack_panel(const Weight *source, int inputs, int columns, Weight *panel) {
  for (int start = 0; start < inputs; start += CHUNK)
    for (int column = 0; column < columns; column++) {
      // bfloat16 keeps columns c and c + LANES in one word: a shift and a mask then unpack both.
      int place = WEIGHTS == BFLOAT16 && !PAIRED ? column % LANES * 2 + column / LANES : column;
      for (int k = start; k < MIN(inputs, start + CHUNK); k++)
        panel[(k / STEP_INPUTS * PANEL + place) * STEP_INPUTS + k % STEP_INPUTS] =
            source[(int64_t)column * inputs + k];
    }
}

static void stage_row(Staged staged, int row, int rows, const float *x, int width) {
#if WEIGHTS == INT8
  float top = 1e-20f, total = 0;
#pragma omp simd reduction(max : top) reduction(+ : total)
  for (int k = 0; k < width; k++) {
    top = MAX(top, fabsf(x[k]));
    total += fabsf(x[k]);
  }
  // As fine a scale as lets a value fit int16, and its sum with any int8 weights fit int32.
  float scale = MAX(top / 32000, total / 16e6f), inverse = 1 / scale;
  staged.scales[row] = scale;
#endif
  for (int start = 0; start < width; start += CHUNK * STEP_INPUTS) {
    Input *to = staged.values + (int64_t)start / STEP_INPUTS * rows + row * CHUNK;
    int count = MIN(CHUNK * STEP_INPUTS, width - start);
#if WEIGHTS == INT8
    int16_t rounded[CHUNK * STEP_INPUTS];
    for (int k = 0; k < count; k++)
      rounded[k] = (int32_t)(x[start + k] * inverse + copysignf(0.5f, x[start + k]));
    memcpy(to, rounded, count * sizeof *rounded);
#elif PAIRED
    uint16_t rounded[CHUNK * STEP_INPUTS];
    for (int k = 0; k < count; k++) rounded[k] = to_bfloat16(x[start + k]);
    memcpy(to, rounded, count * sizeof *rounded);
#else
    memcpy(to, x + start, count * sizeof *x);
#endif
  }
}

#define HIGH 0xffff0000u
INLINE void load_step(const char *p, Sums *left, Sums *right) {
#if WEIGHTS == BFLOAT16 && LANES == 8 && defined(__AVX2__)
  static const words high[1] = {{HIGH, HIGH, HIGH, HIGH, HIGH, HIGH, HIGH, HIGH}};
  // The mask is read from memory, to save a register.
  __asm__ volatile("vmovdqu %2, %1; vpslld $16, %1, %0; vpand %3, %1, %1"
                   : "=&x"(*left), "=&x"(*right) : "m"(*(const words *)p), "m"(*high));
#elif WEIGHTS == BFLOAT16 && !PAIRED
  words both = *(const words *)p;
  *left = (floats)(both << 16), *right = (floats)(both & HIGH);
#elif WEIGHTS == FLOAT16
  *left = load_float16(p), *right = load_float16(p + STEP_BYTES / 2);
#elif WEIGHTS == INT8
  *left = load_int8_pairs(p), *right = load_int8_pairs(p + STEP_BYTES / 2);
#else
  *left = AT(p), *right = AT(p + STEP_BYTES / 2);
#endif
}

INLINE Sums add_product(Sums sum, Sums weights, Input x) {
#if WEIGHTS == INT8
  return add_pair_products(sum, weights, x - (ints){0});
#elif PAIRED
  __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x - (ints){0}));
  return sum;
#else
  return add_products(sum, weights, splat(x));
#endif
}

// Adds one chunk to a tile's sums. Each step also fetches from `ahead` plus the next of `offsets`,
// and `ahead` moves on by `pace` bytes each time that they have all had a turn.
INLINE void add_chunk(const int height, Sums (*sums)[2], const Input *x, const char *weights,
                      int steps, const char *ahead, const int64_t *offsets, int pace) {
  Sums left[TILE_ROWS], right[TILE_ROWS];
  UNROLL for (int r = 0; r < height; r++) left[r] = sums[r][0], right[r] = sums[r][1];
  for (const Input *end = x + steps; x < end; ahead += pace) {
    UNROLL for (int turn = 0; turn < STREAMS; turn++, x++, weights += STEP_BYTES) {
      UNROLL for (int line = 0; line < STEP_BYTES; line += 64)
        __builtin_prefetch(ahead + offsets[turn] + line);
      Sums a, b;
      load_step(weights, &a, &b);
      UNROLL for (int r = 0; r < height; r++) {
        left[r] = add_product(left[r], a, x[r * CHUNK]);
        right[r] = add_product(right[r], b, x[r * CHUNK]);
      }
    }
  }
  UNROLL for (int r = 0; r < height; r++) sums[r][0] = left[r], sums[r][1] = right[r];
}

INLINE void write_sums(const Linear *layer, Sums *sums, int panel, float scale, float *row) {
  for (int half = 0; half < 2; half++) {
    int column = panel * PANEL + half * LANES;
#if WEIGHTS == INT8
    floats y = __builtin_convertvector(sums[half], floats) * AT(layer->scales + column) * scale;
#else
    floats y = sums[half];
#endif
    if (layer->bias) y += AT(layer->bias + column);
    AT(row + column) = y;
  }
}

// The panels `panel`, `panel + apart`, ... for rows [first, first + count). They take turns in short
// runs, and the next runs of all of them are fetched together, a line from each in turn: a core reads
// several distant streams from memory much faster than one.
static void multiply_panels(const Linear *layer, int panel, int apart, Staged x, int rows, int first,
                            int count, float *out) {
  int streams = CEIL_DIV(layer->outputs / PANEL - panel, apart);
  _Alignas(64) Sums sums[streams][count][2];
  memset(sums, 0, sizeof sums);
  int steps = layer->inputs / STEP_INPUTS, tiles = CEIL_DIV(count, TILE_ROWS);
  int lowest = count / tiles, taller = count % tiles, run = tiles == 1 ? SHORT_RUN : CHUNK;
  int pace = CEIL_DIV(STREAMS * STEP_BYTES, streams * tiles);
  int64_t stride = (int64_t)apart * steps * STEP_BYTES, offsets[STREAMS];
  for (int turn = 0; turn < STREAMS; turn++)
    offsets[turn] = turn % streams * stride + turn / streams * STEP_BYTES;
  for (int start = 0; start < steps; start += run) {
    int length = MIN(run, steps - start);
    const Input *inputs = x.values + (int64_t)(start / CHUNK * rows + first) * CHUNK + start % CHUNK;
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
      write_sums(layer, sums[stream][r], panel + stream * apart, WEIGHTS == INT8 ? x.scales[first + r] : 1,
                 out + (first + r) * layer->outputs);
}

// out: [rows, layer->outputs]. Waits for the staged rows first, and for the whole result after.
static void multiply(Member *me, const Linear *layer, Staged x, int rows, float *out) {
  int panels = layer->outputs / PANEL, tiles = CEIL_DIV(rows, TILE_ROWS);
  int groups = CEIL_DIV(tiles, GROUP_TILES);
  // The same number of pieces for each thread, and as few as STREAMS allows.
  int apart = MIN(panels, CEIL_DIV(panels, STREAMS * me->size) * me->size);
  barrier(me);
  SHARE(me, piece, groups * apart) {
    int group = piece / apart, first = group * tiles / groups * TILE_ROWS;
    int end = MIN(rows, (group + 1) * tiles / groups * TILE_ROWS);
    multiply_panels(layer, piece % apart, apart, x, rows, first, end - first, out);
  }
  barrier(me);
}
