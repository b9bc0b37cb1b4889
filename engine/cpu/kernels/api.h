// The structures and functions that Python uses. Both the C compiler and cffi read this file, and cffi
// has no preprocessor, so the only directive allowed here is a #define of an integer.
// `library.py` turns data pointers into integers for cffi. Give any other pointer its own declaration.

#define GROUP 32  // the number of quantised inputs that are decoded and scaled together
#define STAGING_SLACK 256  // the floats that `staged` needs for each row, besides one for each input

enum { Q8_0, Q4_0, Q4_K, Q5_K, Q6_K, MXFP4, INT4_G32, INT4_G64, INT4_G128, FP8 };
enum { ATTENTION, SILU, GELU_TANH };  // Kinds of sublayer. The last two are gated MLPs.

// Consecutive outputs of a quantised layer that have the same block type.
typedef struct {
  const char *panels;
  int64_t type, outputs;  // `outputs` is a multiple of PANEL.
} Part;

// A layer's `LoraTable`, whose definition gives the shapes. `a` is null if the layer has none.
typedef struct {
  const void *a, *b;
  const int32_t *panels, *ranks;
  int64_t matrices, max_rank, inputs, panel_count;
} Lora;

// The rows of a batch in which some row has an adapter.
typedef struct {
  const int32_t *slots;  // [rows]: each row's LoRA slot, or -1
  float *inputs;         // scratch: [rows, Lora.inputs]
  float *hidden;         // scratch: [rows, Lora.matrices * Lora.max_rank]
} LoraRows;

typedef struct {
  const char *weights;  // unquantised weights, or null
  const Part *parts;    // quantised weights, or null
  const float *bias;    // [outputs], or null
  int64_t inputs, outputs;
  int64_t groups, lead;  // the blocks' groups of inputs, and how many leading inputs are another rank's
  int64_t types;         // a bit for each block type in `parts`
  Lora lora;
} Linear;

// An attention or MLP block with its norms. A pointer is null if the sublayer has no such part.
typedef struct {
  Linear up, down;
  const float *norm, *post_norm, *query_norm, *key_norm, *sinks, *frequencies;
  void *keys, *values;  // this layer's KV cache
  const int32_t *pages;  // each block's page in that cache, or null if it is the block itself
  int64_t kind;
  int64_t aux_index;  // where in `aux_states` this sublayer's input is saved, or -1
  int64_t heads, kv_heads, dim, rotary_pairs, window, stores, value_norm, gated;
  double residual_scale, scale, rotary_scale;
} Sublayer;

typedef struct {
  const Sublayer *sublayers;
  Linear head;
  const float *norm;
  void (*all_reduce)(int rows);  // Sums `delta` over the ranks. It is null for a single rank.
  const int32_t *lora_slots;     // the LoRA slot of each block of the KV cache, or null without adapters
  int64_t count;
  int64_t last_attention;  // After this sublayer only `logit_rows` are computed. With -1 all rows are.
  int64_t width, threads;
  double epsilon;
} Model;

typedef struct {
  int32_t first_row, rows, start, committed, blocks, parents;  // The last two are offsets in `tables`.
} Span;

// The inputs, outputs and scratch buffers of one forward pass.
typedef struct {
  const Span *spans;
  const int32_t *tables, *positions, *span_of, *logit_rows;
  float *residual;    // [rows, width], updated in place
  float *delta;       // [rows, width]: a sublayer's output
  float *wide;        // [rows, widest layer]: the output of `up`
  float *attended;    // [rows, heads * dim]
  float *rotations;   // [rows, 2, rotary_pairs]
  float *scores;      // [threads, TILE_ROWS, scores_stride]
  float *logits;      // [logit_count, head.outputs]
  float *aux_states;  // [aux layers, rows, width]: the residual on entering each of those layers
  void *staged;       // the next linear layer's input, in the layout that its kernel reads
  float *lora_inputs, *lora_hidden;  // the scratch of `LoraRows`, for the widest layer
  int64_t span_count, rows, logit_count, scores_stride;
} Pass;

// A chunk of tokens for one linear attention layer.
typedef struct {
  const float *mixed;      // [sequences, history + slots, channels]: queries, keys and values
  const float *gates;      // [sequences, slots, 2, heads]: strengths (beta) and decays, as projected
  const int64_t *earlier;  // [history, sequences, slots]: rows of ancestors in `mixed`, with the parent last
  const float *conv;       // [history + 1, channels]
  const float *rates, *decay_bias;  // [heads]
  const float *state;               // [sequences, heads, key_dim, value_dim]
  float *out;                       // [sequences, heads, slots, value_dim]
  float *final_state;               // the state after the last slot, or null
  int64_t sequences, slots, history, key_heads, heads, key_dim, value_dim;
} DeltaChunk;

// The arguments and results of a `TreeWalk`, whose definition gives their shapes.
typedef struct {
  const int64_t *picks;
  const float *scores;
  const int64_t *trees, *parent_rows, *lengths, *max_lengths;
  const int32_t *tables;
  int64_t *tokens, *counts, *finite, *moves;
  int64_t requests, nodes, depth, tree_stride, table_width;
} TreeBatch;

// Runs the sublayers [first, end). If they include the model's last sublayer, it computes the logits too.
void forward(const Model *m, const Pass *p, int first, int end);
void linear(const Linear *layer, const float *x, int rows, void *staged, float *out, int threads);
// Adds the adapters' terms for the rows `x` to `out`, whose rows are `stride` apart.
void add_lora(const Lora *lora, const LoraRows *batch, const float *x, int rows, int inputs, float *out,
              int64_t stride, int threads);
void delta_rule(const DeltaChunk *s, int threads);
// These two reorder [outputs, inputs] weights or [outputs, blocks] quantised blocks into panels.
// `packed` must be zeroed, and have room for a whole number of panels.
void pack(const void *source, int outputs, int inputs, void *packed, int threads);
void pack_blocks(int type, const char *source, int outputs, int blocks, char *packed, int threads);
// Reads the weights of the given outputs back from what `pack` has made. out: [count, inputs].
void unpack_rows(const void *packed, int inputs, const int64_t *outputs, int count, float *out);
// Dequantises the weights of the given outputs into `out`: [count, the inputs of all the blocks].
void dequantize_rows(const Part *part, int blocks, const int64_t *outputs, int count, float *out);
// Finds the best tokens of each row of a `SamplingBatch`. tokens, scores: [rows, count].
void sample_rows(const float *logits, int64_t stride, int rows, int vocab, const void *slots,
                 const int32_t *state, const int32_t *records, int record_words, const void *masks,
                 const int64_t *guessed, int count, int64_t *tokens, float *scores, int threads);
void walk_trees(const TreeBatch *batch);
int panel_width(void);
int tile_rows(void);
