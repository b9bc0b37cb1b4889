// Finds the accepted branch of one request's tree. `engine/sampling/tree_walk.py` is the definition.
#pragma once
#include <math.h>

#include "vector.h"

INLINE int64_t cache_slot_of(const int32_t *table, int64_t slot) {
  return (int64_t)table[slot / BLOCK] * BLOCK + slot % BLOCK;
}

// Row 0 of a request is its root, and row `1 + i` is node `i`.
static void walk_tree(const TreeBatch *b, int64_t request) {
  const int64_t *picks = b->picks + request * (1 + b->nodes), *tree = b->trees + request * b->tree_stride;
  const int32_t *table = b->tables + request * b->table_width;
  int64_t length = b->lengths[request], room = MAX(0, b->max_lengths[request] - length);
  int64_t row = 0, count = 0, finite = 1;
  for (int64_t place = 0; place <= b->depth; place++) {  // Once a pick has no child, every later turn finds the same.
    int64_t child = 0;
    finite &= isfinite(b->scores[request * (1 + b->nodes) + row]) != 0;
    b->tokens[request * (1 + b->depth) + place] = picks[row];
    for (int64_t node = 0; node < b->nodes && place < MIN(tree[0], room - 1); node++)
      if (b->parent_rows[node] == row && tree[1 + node] == picks[row]) child = 1 + node;
    if (child) row = child, count++;
    if (place < b->depth) {
      b->moves[request * b->depth + place] = cache_slot_of(table, length + (child ? child - 1 : place));
      b->moves[(b->requests + request) * b->depth + place] = cache_slot_of(table, length + place);
    }
  }
  b->counts[request] = MIN(count + 1, room), b->finite[request] = finite;
}
