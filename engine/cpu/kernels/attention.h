// Attention over paged keys and values, with a tree mask.
// A tree node's terms are summed in the order of its own path, so its result has the same bits as in
// plain decoding.
#pragma once
#include <math.h>

#include "vector.h"

#if NUMBERS == FLOAT32
typedef float Cached;
#define load_cached(p) AT(p)
#define to_cached(x) (x)
#elif NUMBERS == FLOAT16
typedef _Float16 Cached;
#define load_cached load_float16
#define to_cached(x) ((_Float16)(x))
#else
typedef uint16_t Cached;
#define load_cached load_bfloat16
#define to_cached to_bfloat16
#endif

#define KV_AHEAD 2  // how many cache blocks ahead to prefetch

// One KV head of one sequence. The first `committed` slots are text, and the later slots are tree nodes.
typedef struct {
  Cached *keys;    // [block][head][dim][BLOCK], already offset to this head
  Cached *values;  // [block][head][BLOCK][dim], likewise
  const int32_t *blocks, *pages, *parents;
  int64_t block_stride;
  int dim, committed, window;
} Head;

typedef struct {
  const float *vector;  // already scaled
  float *out;
  int slot, position;
  float sink;  // the attention sink's score, or -INFINITY
} Query;

INLINE int64_t page_start(const Head *h, int slot) {
  int block = h->blocks[slot / BLOCK];
  return (h->pages ? h->pages[block] : block) * h->block_stride;
}

INLINE Cached *key_at(const Head *h, int slot) {
  return h->keys + page_start(h, slot) + slot % BLOCK;
}

INLINE Cached *value_at(const Head *h, int slot) {
  return h->values + page_start(h, slot) + slot % BLOCK * h->dim;
}

// sums[r][:PANEL] += a[r][k] * b[k][:PANEL] over k, while prefetching the same part of `next`.
INLINE void accumulate(const int height, float *sums, int sums_stride, const float *a, int a_stride,
                       const Cached *b, const Cached *next, int b_stride, int count, int fresh) {
  floats left[TILE_ROWS], right[TILE_ROWS];
  UNROLL for (int r = 0; r < height; r++) {
    left[r] = fresh ? splat(0) : AT(sums + r * sums_stride);
    right[r] = fresh ? splat(0) : AT(sums + r * sums_stride + LANES);
  }
  for (int k = 0; k < count; k++, b += b_stride, next += PANEL) {
    __builtin_prefetch(next, 0, 2);
    floats first = load_cached(b), second = load_cached(b + LANES);
    UNROLL for (int r = 0; r < height; r++) {
      left[r] = add_products(left[r], first, splat(a[r * a_stride + k]));
      right[r] = add_products(right[r], second, splat(a[r * a_stride + k]));
    }
  }
  UNROLL for (int r = 0; r < height; r++) {
    AT(sums + r * sums_stride) = left[r];
    AT(sums + r * sums_stride + LANES) = right[r];
  }
}

static void accumulate_tile(int height, float *sums, int sums_stride, const float *a, int a_stride,
                            const Cached *b, const Cached *next, int b_stride, int count,
                            int fresh) {
  switch (height) {
#define CASE(n) \
  case n: accumulate(n, sums, sums_stride, a, a_stride, b, next, b_stride, count, fresh); break;
    EACH_TILE_HEIGHT(CASE)
#undef CASE
  }
}

// Writes the slots of a tree node's path, from the root down to the node, and returns the path's length.
static int path_of(const Head *h, const Query *query, int *path) {
  int length = MAX(0, query->position - h->committed + 1);
  for (int i = length - 1, node = query->slot - h->committed; i >= 0; i--, node = h->parents[node])
    path[i] = h->committed + node;
  return length;
}

// Turns scores[begin:end] into unnormalised weights, zero outside [low, high). Returns their sum.
static float softmax_terms(float *scores, int begin, int end, int low, int high, float sink) {
  for (int i = begin; i < low; i++) scores[i] = -INFINITY;
  for (int i = high; i < end; i++) scores[i] = -INFINITY;
  floats tops = splat(-INFINITY), totals = splat(0);
  for (int i = begin; i < end; i += LANES) tops = larger(tops, AT(scores + i));
  float top = MAX(sink, max_lane(tops));
  for (int i = begin; i < end; i += LANES) totals += AT(scores + i) = exponential(AT(scores + i) - top);
  return sum_lanes(totals) + (sink > -INFINITY ? expf(sink - top) : 0);
}

// Attends with up to TILE_ROWS queries of one KV head, in slot order. scores: [TILE_ROWS, stride].
static void attend(const Head *h, const Query *queries, int height, float *scores, int stride) {
  int dim = h->dim, slots = queries[height - 1].slot + 1, begin = slots, low[TILE_ROWS];
  int path[MAX(1, slots - h->committed)], end = CEIL_DIV(slots, PANEL) * PANEL;
  float vectors[TILE_ROWS * dim], sums[TILE_ROWS * dim], totals[TILE_ROWS];
  for (int r = 0; r < height; r++) {
    memcpy(vectors + r * dim, queries[r].vector, dim * sizeof(float));
    low[r] = h->window ? MAX(0, queries[r].position + 1 - h->window) : 0;
    begin = MIN(begin, low[r] / BLOCK * BLOCK);
  }

  for (int slot = begin; slot < end; slot += PANEL) {
    int following = (slot / BLOCK + KV_AHEAD) * BLOCK, past = following - CEIL_DIV(slots, BLOCK) * BLOCK;
    const Cached *next =
        past < 0 ? key_at(h, following) : value_at(h, begin + past < slots ? begin + past : begin);
    accumulate_tile(height, scores + slot, stride, vectors, dim, key_at(h, slot),
                    next + slot % BLOCK * dim, BLOCK, dim, 1);
  }

  for (int r = 0; r < height; r++) {
    float *row = scores + r * stride;
    for (int i = 0, length = path_of(h, queries + r, path); i < length; i++)
      row[h->committed + i] = row[path[i]];
    totals[r] = softmax_terms(row, begin, end, low[r], queries[r].position + 1, queries[r].sink);
  }

  memset(sums, 0, height * dim * sizeof(float));
  int shared = MIN(slots, h->committed);
  for (int slot = begin; slot < shared; slot += BLOCK) {
    const Cached *next = value_at(h, slot + KV_AHEAD * BLOCK < slots ? slot + KV_AHEAD * BLOCK : slot);
    for (int d = 0; d < dim; d += PANEL)
      accumulate_tile(height, sums + d, dim, scores + slot, stride, value_at(h, slot) + d,
                      next + d * BLOCK, dim, MIN(BLOCK, shared - slot), 0);
  }

  for (int r = 0; r < height; r++) {
    float *sum = sums + r * dim;
    int length = path_of(h, queries + r, path);
    for (int i = MAX(0, low[r] - h->committed); i < length; i++)
      for (int d = 0; d < dim; d += LANES)
        AT(sum + d) = add_products(AT(sum + d), load_cached(value_at(h, path[i]) + d),
                                   splat(scores[r * stride + h->committed + i]));
    for (int d = 0; d < dim; d += LANES) AT(queries[r].out + d) = AT(sum + d) / totals[r];
  }
}
