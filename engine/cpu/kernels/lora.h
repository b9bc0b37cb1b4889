// Adds the terms of LoRA adapters to a linear layer's result. `engine/nn/lora.py` describes the tables.
// Each row is computed by itself and in one order, so its bits do not depend on the rest of the batch.
#pragma once
#include "plain.h"

#define LORA_PANEL 32   // the outputs in one panel of `b`
#define LORA_RANKS 4    // the rows of `a` that are multiplied together
#define LORA_ROWS 16    // the rows of the batch that reuse those while they are in the L1 cache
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

// Multiplies the inputs by `a`. The threads' shares are fixed, so that `SHARE` can follow with no barrier.
static void shrink(Member *me, const Lora *lora, const LoraRows *batch, int rows) {
  int64_t width = lora->matrices * lora->max_rank, tiles = width / LORA_RANKS, inputs = lora->inputs;
  for (int piece = me->index; piece < tiles * CEIL_DIV(rows, LORA_ROWS); piece += me->size) {
    int first = piece % tiles * LORA_RANKS, top = piece / tiles * LORA_ROWS;
    for (int row = top; row < MIN(rows, top + LORA_ROWS); row++) {
      if (first % lora->max_rank >= rank_of(lora, batch, row)) continue;
      const Weight *a = (const Weight *)lora->a + (batch->slots[row] * width + first) * inputs;
      const float *x = batch->inputs + row * inputs;
      floats sums[LORA_RANKS][2] = {0};
      for (int i = 0; i < inputs; i += 2 * LANES)
        UNROLL for (int k = 0; k < LORA_RANKS; k++) UNROLL for (int half = 0; half < 2; half++)
          sums[k][half] += load_weights(a + k * inputs + i + half * LANES) * AT(x + i + half * LANES);
      for (int k = 0; k < LORA_RANKS; k++)
        batch->hidden[row * width + first + k] = sum_lanes(sums[k][0] + sums[k][1]);
    }
  }
}

// Multiplies what `shrink` has left by `b`, and adds that to `out`, whose rows are `stride` apart.
static void expand(Member *me, const Lora *lora, const LoraRows *batch, int rows, float *out, int64_t stride) {
  int64_t width = lora->matrices * lora->max_rank, size = lora->max_rank * LORA_PANEL;
  SHARE(me, piece, CEIL_DIV(lora->panel_count, LORA_PANELS)) {
    for (int row = 0; row < rows; row++) {
      int rank = rank_of(lora, batch, row), end = MIN(lora->panel_count, (piece + 1) * LORA_PANELS);
      for (int panel = piece * LORA_PANELS; rank && panel < end; panel++) {
        const int32_t *fields = lora->panels + 3 * panel;  // its first output, its outputs, and its matrix
        const Weight *b = (const Weight *)lora->b + (batch->slots[row] * lora->panel_count + panel) * size;
        const float *hidden = batch->hidden + row * width + fields[2] * lora->max_rank;
        float *own = out + row * stride + fields[0];
        floats sums[LORA_PANEL / LANES] = {0};
        for (int k = 0; k < rank; k++, b += LORA_PANEL)
          UNROLL for (int v = 0; v < LORA_PANEL / LANES; v++)
            sums[v] += load_weights(b + v * LANES) * splat(hidden[k]);
        if (fields[1] == LORA_PANEL) {
          UNROLL for (int v = 0; v < LORA_PANEL / LANES; v++) AT(own + v * LANES) += sums[v];
        } else {
          float terms[LORA_PANEL];
          UNROLL for (int v = 0; v < LORA_PANEL / LANES; v++) AT(terms + v * LANES) = sums[v];
          for (int column = 0; column < fields[1]; column++) own[column] += terms[column];
        }
      }
    }
  }
}
