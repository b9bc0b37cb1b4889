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
  int64_t coarse;        // whether any part has fewer than 8 bits
} Linear;

// Makes one of `rows` rows ready for the layer.
static void stage_row(const Linear *layer, void *staged, int row, int rows, const float *x) {
  if (layer->weights) stage_plain(staged, row, rows, x, layer->inputs);
  else stage_rounded(staged, row, rows, x, layer->inputs, layer->lead, layer->groups, layer->coarse);
}

// out: [rows, layer->outputs]. Waits for the staged rows first, and for the whole result after.
static void multiply(Member *me, const Linear *layer, const void *staged, int rows, float *out) {
  barrier(me);
  if (layer->weights)
    multiply_plain(me, &(Plain){layer->weights, layer->bias, layer->inputs, layer->outputs}, staged, rows, out);
  else
    multiply_parts(me, layer->parts, layer->groups, staged, rows, layer->bias, out, layer->outputs);
  barrier(me);
}
