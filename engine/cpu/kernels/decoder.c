// The decoder's forward pass on a CPU, and the other entry points that `api.h` declares.
#include <stdlib.h>

#include "attention.h"
#include "delta.h"
#include "linear.h"
#include "sampling.h"
#include "tree_walk.h"

static void normalise(float *out, const float *x, const float *weight, int width, float epsilon) {
  floats squares = splat(0);
  for (int i = 0; i < width; i += LANES) squares += AT(x + i) * AT(x + i);
  float scale = 1 / sqrtf(sum_lanes(squares) / width + epsilon);
  for (int i = 0; i < width; i += LANES)
    AT(out + i) = AT(x + i) * scale * (weight ? AT(weight + i) : splat(1));
}

// Adds the output of `last` to the residual, then normalises the residual and stages it as `next`'s input.
// `last` and `norm` may be null. `picked` maps a row of `delta` to its residual row, or is null if all match.
static void stage_residual(Member *me, const Model *m, const Pass *p, const Sublayer *last,
                           const float *norm, const Linear *next, const LoraRows *adapted, int rows,
                           const int32_t *picked) {
  float normed[m->width];
  SHARE(me, row, rows) {
    float *x = p->residual + (picked ? picked[row] : row) * m->width, *delta = p->delta + row * m->width;
    if (last) {
      float scale = last->residual_scale;
      if (last->post_norm) normalise(delta, delta, last->post_norm, m->width, m->epsilon);
      for (int i = 0; i < m->width; i += LANES) AT(x + i) = (AT(x + i) + AT(delta + i)) * scale;
    }
    if (!norm) continue;
    normalise(normed, x, norm, m->width, m->epsilon);
    stage_row(next, adapted, p->staged, row, rows, normed);
  }
}

static void stage_activation(Member *me, const Sublayer *s, const Pass *p, const LoraRows *adapted, int rows) {
  int width = s->down.inputs;
  SHARE(me, row, rows) {
    float *gates = p->wide + row * s->up.outputs;
    for (int i = 0; i < width; i += LANES) {
      floats x = AT(gates + i), gate = x;
      if (s->kind == GELU_TANH) gate = 1.59576912f * (x + 0.044715f * x * x * x);
      AT(gates + i) = times_sigmoid(x, gate) * AT(gates + width + i);
    }
    stage_row(&s->down, adapted, p->staged, row, rows, gates);
  }
}

static Head head_of(const Sublayer *s, const Pass *p, const Span *span, int head) {
  int64_t size = BLOCK * s->dim;
  return (Head){(Cached *)s->keys + head * size, (Cached *)s->values + head * size, p->tables + span->blocks,
                s->pages, p->tables + span->parents, s->kv_heads * size, s->dim, span->committed, s->window};
}

static void find_rotations(Member *me, const Sublayer *s, const Pass *p) {
  int pairs = s->rotary_pairs;
  SHARE(me, row, p->rows) {
    for (int i = 0; i < pairs; i++) {
      float angle = p->positions[row] * s->frequencies[i];
      p->rotations[row * 2 * pairs + i] = cosf(angle) * (float)s->rotary_scale;
      p->rotations[(row * 2 + 1) * pairs + i] = sinf(angle) * (float)s->rotary_scale;
    }
  }
  barrier(me);
}

static void rotate(const Model *m, const Sublayer *s, const Pass *p, int row, float *x, const float *norm) {
  int pairs = s->rotary_pairs;
  const float *cosines = p->rotations + row * 2 * pairs, *sines = cosines + pairs;
  if (norm) normalise(x, x, norm, s->dim, m->epsilon);
  for (int i = 0; i < pairs; i++) {
    float a = x[i], b = x[i + pairs];
    x[i] = a * cosines[i] - b * sines[i];
    x[i + pairs] = b * cosines[i] + a * sines[i];
  }
}

// Rotates the queries and keys in `wide`, and writes the keys and values to the cache.
static void rotate_and_store(Member *me, const Model *m, const Sublayer *s, const Pass *p) {
  int dim = s->dim, group = s->heads / s->kv_heads;
  float scale = s->scale;
  SHARE(me, head, s->kv_heads) {
    for (int row = 0; row < p->rows; row++) {
      const Span *span = p->spans + p->span_of[row];
      float *qkv = p->wide + row * s->up.outputs;
      for (float *q = qkv + head * group * dim; q < qkv + (head + 1) * group * dim; q += dim) {
        rotate(m, s, p, row, q, s->query_norm);
        for (int d = 0; d < dim; d += LANES) AT(q + d) *= scale;
      }
      if (!s->stores) continue;
      float *key = qkv + (s->heads + head) * dim, *value = key + s->kv_heads * dim;
      rotate(m, s, p, row, key, s->key_norm);
      if (s->value_norm) normalise(value, value, NULL, dim, m->epsilon);
      Head h = head_of(s, p, span, head);
      int slot = span->start + row - span->first_row;
      Cached *keys = key_at(&h, slot), *values = value_at(&h, slot);
      for (int d = 0; d < dim; d++) keys[d * BLOCK] = to_cached(key[d]);
      for (int d = 0; d < dim; d++) values[d] = to_cached(value[d]);
    }
  }
  barrier(me);
}

static void attend_all(Member *me, const Sublayer *s, const Pass *p) {
  // tiles_before[n] counts, for one KV head, the tiles of queries in the spans before n.
  int group = s->heads / s->kv_heads, tiles_before[p->span_count + 1], tiles = 0, n = 0;
  for (int i = 0; i < p->span_count; i++)
    tiles_before[i] = tiles, tiles += CEIL_DIV(p->spans[i].rows * group, TILE_ROWS);
  tiles_before[p->span_count] = tiles;
  float *scores = p->scores + me->index * TILE_ROWS * p->scores_stride;
  SHARE(me, piece, tiles * s->kv_heads) {
    int head = piece / tiles, tile = piece % tiles;
    if (tile < tiles_before[n]) n = 0;
    while (tile >= tiles_before[n + 1]) n++;
    const Span *span = p->spans + n;
    int first = (tile - tiles_before[n]) * TILE_ROWS;
    int height = MIN(TILE_ROWS, span->rows * group - first);
    Query queries[TILE_ROWS];
    for (int i = 0; i < height; i++) {
      int offset = (first + i) / group, row = span->first_row + offset;
      int own = head * group + (first + i) % group;
      queries[i] = (Query){p->wide + row * s->up.outputs + own * s->dim,
                           p->attended + (row * s->heads + own) * s->dim, span->start + offset,
                           p->positions[row], s->sinks ? s->sinks[own] : -INFINITY};
    }
    Head h = head_of(s, p, span, head);
    attend(&h, queries, height, scores, p->scores_stride);
  }
  barrier(me);
}

static void stage_attended(Member *me, const Sublayer *s, const Pass *p, const LoraRows *adapted, int rows,
                           const int32_t *picked) {
  int width = s->heads * s->dim;
  SHARE(me, row, rows) {
    int own = picked ? picked[row] : row;
    float *x = p->attended + own * width;
    const float *gates = p->wide + own * s->up.outputs + width + s->stores * 2 * s->kv_heads * s->dim;
    for (int i = 0; s->gated && i < width; i += LANES) AT(x + i) = times_sigmoid(AT(x + i), AT(gates + i));
    stage_row(&s->down, adapted, p->staged, row, rows, x);
  }
}

static void project_down(Member *me, const Model *m, const Sublayer *s, const Pass *p,
                         const LoraRows *adapted, int rows) {
  const Linear *next = s + 1 < m->sublayers + m->count ? &s[1].up : &m->head;
  multiply(me, &s->down, next, adapted, p->staged, rows, p->delta);
  if (!m->all_reduce) return;
  if (is_callers_turn(me)) m->all_reduce(rows);
  barrier(me);
}

// Writes each row's LoRA slot, and returns whether any row has an adapter.
static int find_lora_slots(const Model *m, const Pass *p, int32_t *slots) {
  int any = 0;
  for (int row = 0; m->lora_slots && row < p->rows; row++) {
    const Span *span = p->spans + p->span_of[row];
    slots[row] = m->lora_slots[p->tables[span->blocks + (span->start + row - span->first_row) / BLOCK]];
    any |= slots[row] >= 0;
  }
  return any;
}

static void run(Member *me, const Model *m, const Pass *p, int first, int end) {
  int rows = p->rows;
  int32_t slots[rows + 1];
  const LoraRows lora_rows = {slots, p->lora_inputs, p->lora_hidden};
  const LoraRows *adapted = find_lora_slots(m, p, slots) ? &lora_rows : NULL;
  const int32_t *picked = NULL;
  const Sublayer *last = NULL;
  const float *rotated = NULL;  // the frequencies that `rotations` was made from
  for (int index = first; index < end; index++) {
    const Sublayer *s = m->sublayers + index;
    stage_residual(me, m, p, last, s->norm, &s->up, adapted, rows, picked);
    multiply(me, &s->up, &s->down, adapted, p->staged, rows, p->wide);
    if (s->aux_index >= 0 && is_callers_turn(me))
      memcpy(p->aux_states + s->aux_index * rows * m->width, p->residual, rows * m->width * sizeof(float));
    if (s->kind == ATTENTION) {
      if (s->frequencies && s->frequencies != rotated) find_rotations(me, s, p), rotated = s->frequencies;
      rotate_and_store(me, m, s, p);
      if (index == m->last_attention) {
        picked = p->logit_rows, rows = p->logit_count;
        for (int row = 0; adapted && row < rows; row++) slots[row] = slots[picked[row]];
      }
      if (!rows) return;
      attend_all(me, s, p);
      stage_attended(me, s, p, adapted, rows, picked);
    } else {
      stage_activation(me, s, p, adapted, rows);
    }
    project_down(me, m, s, p, adapted, rows);
    last = s;
  }
  if (!picked) {
    stage_residual(me, m, p, last, NULL, NULL, NULL, rows, NULL);
    if (end < m->count || !p->logit_count) return;
    barrier(me);
    last = NULL;
  }
  stage_residual(me, m, p, last, m->norm, &m->head, NULL, p->logit_count, p->logit_rows);
  multiply(me, &m->head, NULL, NULL, p->staged, p->logit_count, p->logits);
}

void forward(const Model *m, const Pass *p, int first, int end) {
  Team team = {0};
#pragma omp parallel num_threads(MIN(m->threads, MAX_THREADS))
  {
    Member me = join(&team);
    run(&me, m, p, first, end);
  }
}

void linear(const Linear *layer, const float *x, int rows, void *staged, float *out, int threads) {
  Team team = {0};
#pragma omp parallel num_threads(MIN(threads, MAX_THREADS))
  {
    Member me = join(&team);
    SHARE(&me, row, rows) stage_row(layer, NULL, staged, row, rows, x + row * layer->inputs);
    multiply(&me, layer, NULL, NULL, staged, rows, out);
  }
}

void add_lora(const Lora *lora, const LoraRows *batch, const float *x, int rows, int inputs, float *out,
              int64_t stride, int threads) {
  Team team = {0};
#pragma omp parallel num_threads(MIN(threads, MAX_THREADS))
  {
    Member me = join(&team);
    SHARE(&me, row, rows) keep_lora_input(lora, batch, row, x + (int64_t)row * inputs, inputs);
    barrier(&me);
    shrink(&me, lora, batch, rows);
    barrier(&me);
    expand(&me, lora, batch, rows, out, stride);
  }
}

void pack(const void *source, int outputs, int inputs, void *packed, int threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t first = 0; first < outputs; first += PANEL)
    pack_panel((const Weight *)source + first * inputs, inputs, MIN(PANEL, outputs - first),
               (Weight *)packed + first * inputs);
}

void pack_blocks(int type, const char *source, int outputs, int blocks, char *packed, int threads) {
  int64_t bytes = (int64_t)blocks * block_bytes(type);
#pragma omp parallel for num_threads(threads)
  for (int64_t first = 0; first < outputs; first += PANEL) {
    int columns = MIN(PANEL, outputs - first);
    if (type == FP8) pack_fp8_panel(source + first * bytes, columns, blocks, packed + first * bytes);
    else pack_block_panel(type, source + first * bytes, columns, blocks, packed + first * bytes);
  }
}

void unpack_rows(const void *packed, int inputs, const int64_t *outputs, int count, float *out) {
  for (int64_t i = 0; i < count; i++) {
    const Weight *panel = (const Weight *)packed + outputs[i] / PANEL * PANEL * inputs;
    unpack_row(panel, inputs, outputs[i] % PANEL, out + i * inputs);
  }
}

void dequantize_rows(const Part *part, int blocks, const int64_t *outputs, int count, float *out) {
  int64_t width = blocks * LAYOUTS[part->type].groups * GROUP;
  for (int i = 0; i < count; i++) {
    if (part->type == FP8) dequantize_fp8_row(part->panels, blocks, outputs[i], out + i * width);
    else dequantize_row(part->type, part->panels, blocks, outputs[i], out + i * width);
  }
}

void sample_rows(const float *logits, int64_t stride, int rows, int vocab, const void *slots,
                 const int32_t *state, const int32_t *records, int record_words, const void *masks,
                 const int64_t *guessed, int count, int64_t *tokens, float *scores, int threads) {
#pragma omp parallel num_threads(threads) if (rows > 1 && (int64_t)rows * vocab > 1 << 16)
  {
    float *scratch = malloc(3 * (vocab + LANES) * sizeof(float));
    int32_t *counts = (int32_t *)scratch + 2 * (vocab + LANES);
#pragma omp for
    for (int64_t row = 0; row < rows; row++) {
      TopTokens best = {tokens + row * count, scores + row * count, count};
      const SamplingRecord *record = (const SamplingRecord *)(records + row * record_words);
      const SamplingRule *rule = (const SamplingRule *)slots + record->slot;
      memcpy(scratch, logits + row * stride, vocab * sizeof(float));
      adjust_row(scratch, vocab, rule, record, state, masks, guessed, counts);
      sample_row(scratch, vocab, rule, rule->keys[record->position % KEY_RING], best);
    }
    free(scratch);
  }
}

void walk_trees(const TreeBatch *batch) {
  for (int64_t request = 0; request < batch->requests; request++) walk_tree(batch, request);
}

int panel_width(void) { return PANEL; }
int tile_rows(void) { return TILE_ROWS; }
