// A linear layer, whose weights are either plain numbers or blocks.
#pragma once
#include "plain.h"
#include "quantised.h"

// Room for staged rows is as for their floats, and this many more for each.
#define STAGING_SLACK 256

typedef struct {
  const char *weights;  // plain ones, or null
  const Part *parts;    // otherwise
  const float *bias;    // [outputs], or null
  int64_t inputs, outputs;
  int64_t groups, lead;  // the blocks' groups, and how many of their inputs precede the layer's
  int64_t types;         // a bit for each part's block type
} Linear;

// Makes one of `rows` rows ready for the layer.
static void stage_row(const Linear *layer, void *staged, int row, int rows, const float *x) {
  if (layer->weights) stage_plain(staged, row, rows, x, layer->inputs);
  else stage_rounded(staged, row, rows, x, layer->inputs, layer->lead, layer->groups, layer->types);
}

#define EARLY_BYTES (256 << 10)  // of the next layer, which a waiting thread fetches

// Between layers the memory would stand idle, which in a small model is much of a pass.
static void expect(Member *me, const Linear *layer) {
  me->fetched = me->wanted = NULL;
  if (!layer || !layer->parts) return;
  int column = layer->outputs / PANEL * me->index / me->size * PANEL;
  const Part *part = part_of(layer->parts, &column);
  me->fetched = panel_at(part, column, layer->groups), me->wanted = me->fetched + EARLY_BYTES;
}

// out: [rows, layer->outputs]. `next` is the layer after it, or null.
// Waits for the staged rows first, and for the whole result after.
static void multiply(Member *me, const Linear *layer, const Linear *next, const void *staged, int rows,
                     float *out) {
  barrier(me);
  if (layer->weights)
    multiply_plain(me, &(Plain){layer->weights, layer->bias, layer->inputs, layer->outputs}, staged, rows, out);
  else
    multiply_parts(me, layer->parts, layer->groups, staged, rows, layer->bias, out, layer->outputs);
  expect(me, next);
  barrier(me);
}
