// Linear attention by the gated delta rule. `LinearAttentionLayer` is the reference in torch.
// The kernel goes token by token down each path, so a tree node gets the same bits as in plain decoding.
#pragma once
#include <math.h>
#include <stdlib.h>

#include "vector.h"

static void convolve(const DeltaChunk *s, int sequence, int slot, int channel, int count, float *out) {
  int64_t channels = 2 * s->key_heads * s->key_dim + s->heads * s->value_dim;
  const float *own = s->mixed + (sequence * (s->history + s->slots) + s->history + slot) * channels;
  for (int c = channel; c < channel + count; c += LANES, out += LANES) {
    floats sum = AT(own + c) * AT(s->conv + s->history * channels + c);
    for (int tap = 0; tap < s->history; tap++) {
      int64_t row = s->earlier[(tap * s->sequences + sequence) * s->slots + slot];
      sum += AT(s->mixed + row * channels + c) * AT(s->conv + tap * channels + c);
    }
    AT(out) = times_sigmoid(sum, sum);
  }
}

static void scale_to_length(float *x, int width, float length) {
  floats squares = splat(0);
  for (int i = 0; i < width; i += LANES) squares += AT(x + i) * AT(x + i);
  float scale = length / sqrtf(sum_lanes(squares) + 1e-6f);
  for (int i = 0; i < width; i += LANES) AT(x + i) *= scale;
}

// vector · state, for LANES columns. Four independent sums hide the latency of the additions.
INLINE floats read_state(const float *vector, const floats *state, int dim) {
  floats sums[4] = {0};
  for (int i = 0; i < dim; i += 4) UNROLL for (int j = 0; j < 4; j++) sums[j] += vector[i + j] * state[i + j];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

static void solve_head(const DeltaChunk *s, int sequence, int head) {
  int slots = s->slots, dim = s->key_dim, width = s->value_dim, keys = s->key_heads * dim;
  int key = head / (s->heads / s->key_heads) * dim, parents[slots], forks[slots], kept = 0;
  int64_t own = sequence * s->heads + head;
  float *vectors = malloc(slots * 2 * dim * sizeof(float)), *out = s->out + own * slots * width;
  float strengths[slots], decays[slots];
  for (int t = 0; t < slots; t++) {
    float *q = vectors + t * 2 * dim, *k = q + dim;
    convolve(s, sequence, t, key, dim, q), scale_to_length(q, dim, 1 / sqrtf(dim));
    convolve(s, sequence, t, keys + key, dim, k), scale_to_length(k, dim, 1);
    convolve(s, sequence, t, 2 * keys + head * width, width, out + t * width);
    const float *gates = s->gates + (sequence * slots + t) * 2 * s->heads + head;
    float x = gates[s->heads] + s->decay_bias[head];
    float fading = s->rates[head] * (x > 20 ? x : log1pf(expf(x)));
    strengths[t] = 1 / (1 + expf(-gates[0])), decays[t] = fading < -60 ? 0 : expf(fading);
    int64_t parent = s->earlier[((s->history - 1) * s->sequences + sequence) * slots + t];
    parents[t] = parent - sequence * (s->history + slots) - s->history, forks[t] = -1;
    if (parents[t] != t - 1 && forks[parents[t]] < 0) forks[parents[t]] = kept++;
  }
  // Columns of the state do not mix. The state is saved after each slot at which the tree forks.
  floats state[dim], *saved = malloc(kept * sizeof state);
  for (int column = 0; column < width; column += LANES) {
    for (int i = 0; i < dim; i++) state[i] = AT(s->state + (own * dim + i) * width + column);
    for (int t = 0; t < slots; t++) {
      const float *q = vectors + t * 2 * dim, *k = q + dim;
      if (parents[t] != t - 1) memcpy(state, saved + forks[parents[t]] * dim, sizeof state);
      floats change = (AT(out + t * width + column) - read_state(k, state, dim) * decays[t]) * strengths[t];
      for (int i = 0; i < dim; i++) state[i] = state[i] * decays[t] + k[i] * change;
      AT(out + t * width + column) = read_state(q, state, dim);
      if (forks[t] >= 0) memcpy(saved + forks[t] * dim, state, sizeof state);
    }
    for (int i = 0; s->final_state && i < dim; i++)
      AT(s->final_state + (own * dim + i) * width + column) = state[i];
  }
  free(saved), free(vectors);
}

void delta_rule(const DeltaChunk *s, int threads) {
#pragma omp parallel for num_threads(threads)
  for (int piece = 0; piece < s->sequences * s->heads; piece++)
    solve_head(s, piece / s->heads, piece % s->heads);
}
