// A linear layer with FP8 (E4M3) weights. The weights are widened to float32, and the inputs are not rounded.
// A panel's block holds 128 steps of PANEL bytes, one step for each input, and then a scale for each output.
// Each group of inputs is summed from zero and then scaled, whatever the number of rows.
#pragma once
#include "block_types.h"

typedef struct {
  float values[GROUP];
} FloatGroup;

#define FP8_INPUTS 128
#define FP8_HEIGHT 6
#define FP8_AHEAD 8192  // how many bytes of weights ahead to prefetch

static void pack_fp8_panel(const char *source, int columns, int blocks, char *panel) {
  for (int block = 0; block < blocks; block++, panel += PANEL * block_bytes(FP8))
    for (int column = 0; column < columns; column++) {
      const char *own = source + ((int64_t)column * blocks + block) * block_bytes(FP8);
      for (int k = 0; k < FP8_INPUTS; k++) panel[k * PANEL + column] = own[k];
      memcpy(panel + FP8_INPUTS * PANEL + 4 * column, own + FP8_INPUTS, 4);
    }
}

// staged: [groups][rows]. The first `lead` inputs, and any past the row's end, are another rank's: zero here.
static void stage_floats(FloatGroup *staged, int row, int rows, const float *x, int width, int lead, int groups) {
  for (int group = 0, start = -lead; group < groups; group++, start += GROUP) {
    float *to = staged[(int64_t)group * rows + row].values;
    if (start >= 0 && start + GROUP <= width) memcpy(to, x + start, sizeof(FloatGroup));
    else
      for (int k = 0; k < GROUP; k++) to[k] = start + k >= 0 && start + k < width ? x[start + k] : 0;
  }
}

// With its exponent and mantissa moved into a float16, a weight comes out 256 times too small.
INLINE void load_fp8_step(const char *p, floats *left, floats *right) {
#if LANES == 8 && defined(__AVX2__) && defined(__F16C__)
  __m256i wide = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)p)), 7);
  wide = _mm256_and_si256(wide, _mm256_set1_epi16((short)0xbfff));
  *left = (floats)_mm256_cvtph_ps(_mm256_castsi256_si128(wide));
  *right = (floats)_mm256_cvtph_ps(_mm256_extracti128_si256(wide, 1));
#else
  VECTOR(int8_t, bytes);
  halves first = __builtin_convertvector(*(const bytes *)p, halves) << 7 & 0xbfff;
  halves second = __builtin_convertvector(*(const bytes *)(p + LANES), halves) << 7 & 0xbfff;
  *left = load_float16(&first), *right = load_float16(&second);
#endif
}

static void dequantize_fp8_row(const char *panels, int blocks, int64_t output, float *out) {
  const char *block = panels + output / PANEL * blocks * PANEL * block_bytes(FP8);
  for (int column = output % PANEL; blocks--; block += PANEL * block_bytes(FP8))
    for (int k = 0; k < FP8_INPUTS; k++) {
      floats both[2], scales = AT(block + FP8_INPUTS * PANEL + column / LANES * LANES * 4);
      load_fp8_step(block + k * PANEL, both, both + 1);
      *out++ = both[column / LANES][column % LANES] * (256 * scales[column % LANES]);
    }
}

// Adds one block's products to `height` rows. A few rows take several groups side by side, so that no
// multiplication waits for the one before. x: [groups][rows]. sums: [height][PANEL].
INLINE void add_fp8_block(const int height, const char *block, const FloatGroup *x, int rows, float *sums) {
  const int together = height == 1 ? 4 : height <= 3 ? 2 : 1;
  const char *scales = block + FP8_INPUTS * PANEL;
#define EACH_RUN UNROLL for (int run = 0; run < together; run++)
#define EACH_ROW UNROLL for (int r = 0; r < height; r++)
  for (int group = 0; group < FP8_INPUTS / GROUP; group += together, x += together * rows) {
    floats left[4][FP8_HEIGHT], right[4][FP8_HEIGHT];
    EACH_RUN EACH_ROW left[run][r] = right[run][r] = splat(0);
    const char *weights = block + group * GROUP * PANEL;
    _Pragma("GCC unroll 2") for (int k = 0; k < GROUP; k++) {
      UNROLL for (int line = 0; line < together * PANEL; line += 64)
        __builtin_prefetch(weights + FP8_AHEAD + k * together * PANEL + line, 0, 2);
      EACH_RUN {
        floats a, b;
        load_fp8_step(weights + (run * GROUP + k) * PANEL, &a, &b);
        EACH_ROW {
          floats input = splat(x[run * rows + r].values[k]);
          left[run][r] = add_products(left[run][r], a, input);
          right[run][r] = add_products(right[run][r], b, input);
        }
      }
    }
    floats first = AT(scales) * 256, second = AT(scales + 4 * LANES) * 256;
    EACH_RUN EACH_ROW {
      AT(sums + r * PANEL) = add_products(AT(sums + r * PANEL), left[run][r], first);
      AT(sums + r * PANEL + LANES) = add_products(AT(sums + r * PANEL + LANES), right[run][r], second);
    }
  }
#undef EACH_RUN
#undef EACH_ROW
}

// x: [groups][rows], from the first of `count` rows on. sums: [count][PANEL].
static void add_fp8_panel(const char *block, int groups, const FloatGroup *x, int rows, int count, float *sums) {
  for (int group = 0; group < groups; group += FP8_INPUTS / GROUP, block += PANEL * block_bytes(FP8))
    for (int r = 0; r < count; r += FP8_HEIGHT) {
      const FloatGroup *own = x + (int64_t)group * rows + r;
      switch (MIN(FP8_HEIGHT, count - r)) {
#define CASE(height) \
  case height: add_fp8_block(height, block, own, rows, sums + r * PANEL); break;
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#undef CASE
      }
    }
}
