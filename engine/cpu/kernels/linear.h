// A linear layer, whose weights are either plain (unquantised) numbers or quantised blocks.
#pragma once
#include "lora.h"
#include "plain.h"
#include "quantised.h"

// Converts one input row, out of `rows`, to the layout and number format that the layer's kernel reads.
// Here and below, `adapted` is null if no row has an adapter.
static void stage_row(const Linear *layer, const LoraRows *adapted, void *staged, int row, int rows,
                      const float *x) {
  if (adapted && layer->lora.a) keep_lora_input(&layer->lora, adapted, row, x, layer->inputs);
  if (layer->weights) stage_plain(staged, row, rows, x, layer->inputs);
  else if (layer->types == 1 << FP8) stage_floats(staged, row, rows, x, layer->inputs, layer->lead, layer->groups);
  else stage_rounded(staged, row, rows, x, layer->inputs, layer->lead, layer->groups, layer->types);
}

#define EARLY_BYTES (256 << 10)  // how much of the next layer's weights a waiting thread prefetches

// Chooses the weights to prefetch at barriers, where memory would idle for much of a small model's pass.
static void plan_prefetch(Member *me, const Linear *layer) {
  me->fetched = me->fetch_end = NULL;
  if (!layer || !layer->parts) return;
  int column = layer->outputs / PANEL * me->index / me->size * PANEL;
  const Part *part = part_of(layer->parts, &column);
  me->fetched = panel_at(part, column, layer->groups), me->fetch_end = me->fetched + EARLY_BYTES;
}

// out: [rows, layer->outputs]. `next` is the following layer, or null.
// One barrier waits for the staged rows, and another for the whole result.
static void multiply(Member *me, const Linear *layer, const Linear *next, const LoraRows *adapted,
                     const void *staged, int rows, float *out) {
  int adapts = adapted && layer->lora.a;
  barrier(me);
  if (adapts) shrink(me, &layer->lora, adapted, rows);
  if (layer->weights) multiply_plain(me, layer, staged, rows, out);
  else multiply_parts(me, layer->parts, layer->groups, staged, rows, layer->bias, out, layer->outputs);
  plan_prefetch(me, next);
  barrier(me);
  if (!adapts) return;
  expand(me, &layer->lora, adapted, rows, out, layer->outputs);
  barrier(me);
}
