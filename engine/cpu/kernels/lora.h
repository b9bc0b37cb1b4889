// Adds the terms of LoRA adapters to a linear layer's result. `engine/nn/lora.py` describes the tables.
// Each row's sums have one order in a tile of any height, so its bits do not depend on the rest of the batch.
#pragma once
#include "plain.h"

#define LORA_PANEL 32   // the outputs in one panel of `b`
#define LORA_RANKS 4    // the rows of `a` that are multiplied together
#define LORA_ROWS 16    // the rows of the batch that reuse those while they are in the L1 cache
#define LORA_TILE (LANES == 16 ? 4 : 2)  // the rows of one adapter that share each weight that is loaded
#define LORA_PANELS 8   // the panels in one piece of work

INLINE floats load_weights(const Weight *p) {
  return NUMBERS == FLOAT32 ? AT(p) : NUMBERS == BFLOAT16 ? load_bfloat16(p) : load_float16(p);
}

INLINE int rank_of(const Lora *lora, const LoraRows *batch, int row) {
  return batch->slots[row] < 0 ? 0 : lora->ranks[batch->slots[row]];
}

// Keeps a row of the layer's input, since the layer's own kernel may be given it rounded.
static void keep_lora_input(const Lora *lora, const LoraRows *batch, int row, const float *x, int inputs) {
  if (!rank_of(lora, batch, row)) return;
  float *kept = batch->inputs + row * lora->inputs;
  memcpy(kept, x, inputs * sizeof *x);
  memset(kept + inputs, 0, (lora->inputs - inputs) * sizeof *x);
}

// Whether `LORA_TILE` rows from `row` on, and before `end`, have the same adapter.
INLINE int fills_tile(const LoraRows *batch, int row, int end) {
  int alike = row + LORA_TILE <= end;
  for (int r = 1; alike && r < LORA_TILE; r++) alike = batch->slots[row + r] == batch->slots[row];
  return alike;
}

// Multiplies `height` rows of inputs by the `LORA_RANKS` rows of `a` from `first` on.
INLINE void shrink_tile(const Lora *lora, const LoraRows *batch, int row, int first, const int height) {
  int64_t width = lora->matrices * lora->max_rank, inputs = lora->inputs;
  const Weight *a = (const Weight *)lora->a + (batch->slots[row] * width + first) * inputs;
  const float *x = batch->inputs + row * inputs;
  floats sums[LORA_TILE][LORA_RANKS] = {0};
  for (int i = 0; i < inputs; i += LANES)
    UNROLL for (int k = 0; k < LORA_RANKS; k++) {
      floats weights = load_weights(a + k * inputs + i);
      UNROLL for (int r = 0; r < height; r++) sums[r][k] += weights * AT(x + r * inputs + i);
    }
  UNROLL for (int r = 0; r < height; r++) UNROLL for (int k = 0; k < LORA_RANKS; k++)
    batch->hidden[(row + r) * width + first + k] = sum_lanes(sums[r][k]);
}

// Multiplies the inputs by `a`.
static void shrink(Member *me, const Lora *lora, const LoraRows *batch, int rows) {
  int tiles = lora->matrices * lora->max_rank / LORA_RANKS;
  SHARE(me, piece, tiles * CEIL_DIV(rows, LORA_ROWS)) {
    int first = piece % tiles * LORA_RANKS, top = piece / tiles * LORA_ROWS, end = MIN(rows, top + LORA_ROWS);
    for (int row = top, height; row < end; row += height) {
      height = fills_tile(batch, row, end) ? LORA_TILE : 1;
      if (first % lora->max_rank >= rank_of(lora, batch, row)) continue;
      if (height == 1) shrink_tile(lora, batch, row, first, 1);
      else shrink_tile(lora, batch, row, first, LORA_TILE);
    }
  }
}

// Adds one panel's terms to `height` rows of `out`.
INLINE void expand_tile(const Lora *lora, const LoraRows *batch, int row, int panel, float *out, int64_t stride,
                        const int height) {
  int64_t width = lora->matrices * lora->max_rank, size = lora->max_rank * LORA_PANEL;
  const int32_t *fields = lora->panels + 3 * panel;  // its first output, its outputs, and its matrix
  const Weight *b = (const Weight *)lora->b + (batch->slots[row] * lora->panel_count + panel) * size;
  const float *hidden = batch->hidden + row * width + fields[2] * lora->max_rank;
  floats sums[LORA_TILE][LORA_PANEL / LANES] = {0};
  for (int k = 0, rank = rank_of(lora, batch, row); k < rank; k++, b += LORA_PANEL)
    UNROLL for (int v = 0; v < LORA_PANEL / LANES; v++) {
      floats weights = load_weights(b + v * LANES);
      UNROLL for (int r = 0; r < height; r++) sums[r][v] += weights * splat(hidden[r * width + k]);
    }
  UNROLL for (int r = 0; r < height; r++) {
    float *own = out + (row + r) * stride + fields[0];
    if (fields[1] == LORA_PANEL) {
      UNROLL for (int v = 0; v < LORA_PANEL / LANES; v++) AT(own + v * LANES) += sums[r][v];
    } else {
      float terms[LORA_PANEL];
      UNROLL for (int v = 0; v < LORA_PANEL / LANES; v++) AT(terms + v * LANES) = sums[r][v];
      for (int column = 0; column < fields[1]; column++) own[column] += terms[column];
    }
  }
}

// Multiplies what `shrink` has left by `b`, and adds that to `out`, whose rows are `stride` apart.
static void expand(Member *me, const Lora *lora, const LoraRows *batch, int rows, float *out, int64_t stride) {
  SHARE(me, piece, CEIL_DIV(lora->panel_count, LORA_PANELS)) {
    int end = MIN(lora->panel_count, (piece + 1) * LORA_PANELS);
    for (int row = 0, height; row < rows; row += height) {
      height = fills_tile(batch, row, rows) ? LORA_TILE : 1;
      for (int panel = piece * LORA_PANELS; rank_of(lora, batch, row) && panel < end; panel++)
        if (height == 1) expand_tile(lora, batch, row, panel, out, stride, 1);
        else expand_tile(lora, batch, row, panel, out, stride, LORA_TILE);
    }
  }
}
