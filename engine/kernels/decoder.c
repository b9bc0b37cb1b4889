// A whole pass of a dense decoder in one call, and the library's other entry points.
// The structures are mirrored in `engine/kernels/structures.py`.
#include <stdlib.h>

#include "attention.h"
#include "linear.h"
#include "sampling.h"

typedef struct {
  Linear qkv, out, gate_up, down;
  const float *attention_norm, *mlp_norm, *query_norm, *key_norm;
  Cached *keys, *values;
  int64_t window;
  int64_t tap;  // its place in `tapped`, or -1
} Layer;

typedef struct {
  const Layer *layers;
  Linear head;
  const float *norm, *frequencies;
  void (*all_reduce)(int rows);  // sums `delta` over the ranks; null for a single rank
  int64_t layer_count, width, heads, kv_heads, dim, rotary_pairs, threads;
  double epsilon, rotary_scale;
} Model;

typedef struct {
  int32_t first_row, rows, start, trunk, blocks, parents;  // the last two are offsets in `tables`
} Span;

typedef struct {
  const Span *spans;
  const int32_t *tables, *positions, *span_of, *wanted;
  float *residual;  // [rows, width], holding the embeddings on entry
  float *delta;     // [rows, width]
  float *wide;      // [rows, widest layer]
  float *attended;  // [rows, heads * dim]
  float *rotations; // [rows, 2, rotary_pairs]
  float *scores;    // [threads, TILE_ROWS, scores_stride]
  float *logits;    // [wanted_count, head.outputs]
  float *tapped;    // [taps, rows, width]: the stream on entering those layers
  Staged staged;
  int64_t span_count, rows, wanted_count, scores_stride;
  int64_t whole;  // whether every row of `residual` must be final, and not just the wanted ones
} Pass;

static void normalise(float *out, const float *x, const float *weight, int width, float epsilon) {
  floats squares = splat(0);
  for (int i = 0; i < width; i += LANES) squares += AT(x + i) * AT(x + i);
  float scale = 1 / sqrtf(sum_lanes(squares) / width + epsilon);
  for (int i = 0; i < width; i += LANES) AT(out + i) = AT(x + i) * scale * AT(weight + i);
}

// Adds the last sublayer's result to the residual stream, and stages the stream's norm.
// `picked` maps a row of `delta` to its row in the stream, or is null where they are the same.
static void stage_stream(Member *me, const Model *m, const Pass *p, const float *weight, int rows,
                         const int32_t *picked, int add) {
  float normed[m->width];
  SHARE(me, row, rows) {
    float *x = p->residual + (picked ? picked[row] : row) * m->width;
    if (add)
      for (int i = 0; i < m->width; i += LANES) AT(x + i) += AT(p->delta + row * m->width + i);
    normalise(normed, x, weight, m->width, m->epsilon);
    stage_row(p->staged, row, rows, normed, m->width);
  }
}

static void stage_activation(Member *me, const Layer *layer, const Pass *p, int rows) {
  int width = layer->down.inputs;
  SHARE(me, row, rows) {
    float *gate = p->wide + row * layer->gate_up.outputs;
    for (int i = 0; i < width; i += LANES)
      AT(gate + i) = AT(gate + i) / (1 + exponential(-AT(gate + i))) * AT(gate + width + i);
    stage_row(p->staged, row, rows, gate, width);
  }
}

static Head head_of(const Model *m, const Layer *layer, const Pass *p, const Span *span, int head) {
  int64_t size = BLOCK * m->dim;
  return (Head){layer->keys + head * size, layer->values + head * size, p->tables + span->blocks,
                p->tables + span->parents, m->kv_heads * size, m->dim, span->trunk, layer->window};
}

static void rotate(const Model *m, const Pass *p, int row, float *x, const float *norm) {
  int pairs = m->rotary_pairs;
  const float *cosines = p->rotations + row * 2 * pairs, *sines = cosines + pairs;
  if (norm) normalise(x, x, norm, m->dim, m->epsilon);
  for (int i = 0; i < pairs; i++) {
    float a = x[i], b = x[i + pairs];
    x[i] = a * cosines[i] - b * sines[i];
    x[i + pairs] = b * cosines[i] + a * sines[i];
  }
}

// Rotates the queries and keys in `wide`, and writes the keys and values to the cache.
static void store(Member *me, const Model *m, const Layer *layer, const Pass *p) {
  int dim = m->dim, group = m->heads / m->kv_heads;
  float scale = 1 / sqrtf(dim);
  SHARE(me, head, m->kv_heads) {
    for (int row = 0; row < p->rows; row++) {
      const Span *span = p->spans + p->span_of[row];
      float *qkv = p->wide + row * layer->qkv.outputs;
      float *key = qkv + (m->heads + head) * dim, *value = key + m->kv_heads * dim;
      for (float *q = qkv + head * group * dim; q < qkv + (head + 1) * group * dim; q += dim) {
        rotate(m, p, row, q, layer->query_norm);
        for (int d = 0; d < dim; d += LANES) AT(q + d) *= scale;
      }
      rotate(m, p, row, key, layer->key_norm);
      Head h = head_of(m, layer, p, span, head);
      int slot = span->start + row - span->first_row;
      Cached *keys = key_at(&h, slot), *values = value_at(&h, slot);
      for (int d = 0; d < dim; d++) keys[d * BLOCK] = to_cached(key[d]);
      for (int d = 0; d < dim; d++) values[d] = to_cached(value[d]);
    }
  }
  barrier(me);
}

// tiles_before[s] counts, for one KV head, the tiles of queries in the spans before s.
static void attend_all(Member *me, const Model *m, const Layer *layer, const Pass *p,
                       const int *tiles_before) {
  int group = m->heads / m->kv_heads, tiles = tiles_before[p->span_count], s = 0;
  float *scores = p->scores + me->index * TILE_ROWS * p->scores_stride;
  SHARE(me, piece, tiles * m->kv_heads) {
    int head = piece / tiles, tile = piece % tiles;
    if (tile < tiles_before[s]) s = 0;
    while (tile >= tiles_before[s + 1]) s++;
    const Span *span = p->spans + s;
    int first = (tile - tiles_before[s]) * TILE_ROWS;
    int height = MIN(TILE_ROWS, span->rows * group - first);
    Query queries[TILE_ROWS];
    for (int i = 0; i < height; i++) {
      int offset = (first + i) / group, row = span->first_row + offset;
      int column = (head * group + (first + i) % group) * m->dim;
      queries[i] = (Query){p->wide + row * layer->qkv.outputs + column,
                           p->attended + row * m->heads * m->dim + column, span->start + offset,
                           p->positions[row]};
    }
    Head h = head_of(m, layer, p, span, head);
    attend(&h, queries, height, scores, p->scores_stride);
  }
  barrier(me);
}

static void project_down(Member *me, const Model *m, const Linear *layer, const Pass *p, int rows) {
  multiply(me, layer, p->staged, rows, p->delta);
  if (!m->all_reduce) return;
  if (me->index == 0) m->all_reduce(rows);
  barrier(me);
}

static void run_pass(Member *me, const Model *m, const Pass *p, const int *tiles_before) {
  int rows = p->rows, attended = m->heads * m->dim, pairs = m->rotary_pairs;
  const int32_t *picked = NULL;
  SHARE(me, row, rows) {
    for (int i = 0; i < pairs; i++) {
      float angle = p->positions[row] * m->frequencies[i];
      p->rotations[row * 2 * pairs + i] = cosf(angle) * (float)m->rotary_scale;
      p->rotations[(row * 2 + 1) * pairs + i] = sinf(angle) * (float)m->rotary_scale;
    }
  }
  barrier(me);
  for (int index = 0; index < m->layer_count; index++) {
    const Layer *layer = m->layers + index;
    stage_stream(me, m, p, layer->attention_norm, rows, NULL, index > 0);
    multiply(me, &layer->qkv, p->staged, rows, p->wide);
    if (layer->tap >= 0 && me->index == 0)
      memcpy(p->tapped + layer->tap * rows * m->width, p->residual, rows * m->width * sizeof(float));
    store(me, m, layer, p);
    if (index == m->layer_count - 1 && !p->whole) {
      // With the last keys and values stored, only rows whose logits are wanted matter.
      picked = p->wanted, rows = p->wanted_count;
      if (!rows) return;
    }
    attend_all(me, m, layer, p, tiles_before);
    SHARE(me, row, rows) {
      stage_row(p->staged, row, rows, p->attended + (picked ? picked[row] : row) * attended, attended);
    }
    project_down(me, m, &layer->out, p, rows);
    stage_stream(me, m, p, layer->mlp_norm, rows, picked, 1);
    multiply(me, &layer->gate_up, p->staged, rows, p->wide);
    stage_activation(me, layer, p, rows);
    project_down(me, m, &layer->down, p, rows);
  }
  if (p->whole) {
    stage_stream(me, m, p, m->norm, rows, NULL, 1);
    barrier(me);
    picked = p->wanted, rows = p->wanted_count;
    if (!rows) return;
  }
  stage_stream(me, m, p, m->norm, rows, picked, !p->whole);
  multiply(me, &m->head, p->staged, rows, p->logits);
}

void forward(const Model *m, const Pass *p) {
  Team team = {0};
  int tiles_before[p->span_count + 1];
  tiles_before[0] = 0;
  for (int s = 0; s < p->span_count; s++)
    tiles_before[s + 1] =
        tiles_before[s] + CEIL_DIV(p->spans[s].rows * (m->heads / m->kv_heads), TILE_ROWS);
#pragma omp parallel num_threads(MIN(m->threads, MAX_THREADS))
  {
    Member me = join(&team);
    run_pass(&me, m, p, tiles_before);
  }
}

void linear(const Linear *layer, const float *x, int rows, const Staged *staged, float *out,
            int threads) {
  Team team = {0};
#pragma omp parallel num_threads(MIN(threads, MAX_THREADS))
  {
    Member me = join(&team);
    SHARE(&me, row, rows) stage_row(*staged, row, rows, x + row * layer->inputs, layer->inputs);
    multiply(&me, layer, *staged, rows, out);
  }
}

// source: [outputs, inputs]. `packed` is zeroed and has room for a whole number of panels.
void pack(const Weight *source, int outputs, int inputs, Weight *packed, int threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t first = 0; first < outputs; first += PANEL)
    pack_panel(source + first * inputs, inputs, MIN(PANEL, outputs - first), packed + first * inputs);
}

// tokens and scores: [rows, count].
void best(const float *logits, int64_t stride, int rows, int vocab, const Rule *rules, int count,
          int64_t *tokens, float *scores, int threads) {
#pragma omp parallel num_threads(threads) if (rows > 1 && (int64_t)rows * vocab > 1 << 16)
  {
    float *scratch = malloc(2 * (vocab + LANES) * sizeof(float));
#pragma omp for
    for (int64_t row = 0; row < rows; row++) {
      Leaders leaders = {tokens + row * count, scores + row * count, count};
      lead_row(logits + row * stride, vocab, rules + row, leaders, scratch);
    }
    free(scratch);
  }
}

int panel_width(void) { return PANEL; }
int tile_rows(void) { return TILE_ROWS; }
int chunk_steps(void) { return CHUNK; }
