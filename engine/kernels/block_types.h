// GGUF's block types, read a vector of outputs at a time.
// A panel holds the file's own bytes for PANEL outputs, with each 32-bit word of a block, and then each
// of its float16 scales, set beside the same one of the other outputs. A lane is thus one output.
#pragma once
#include "integers.h"

#define EACH_BLOCK_TYPE(X) X(Q8_0) X(Q4_0) X(Q4_K) X(Q5_K) X(Q6_K)
enum { Q8_0, Q4_0, Q4_K, Q5_K, Q6_K };

#define GROUP 32  // inputs that are decoded, and scaled, together

typedef struct {
  int groups, bits;     // in a block, and of a weight
  int words, scales;    // 32-bit words and float16 scales in a block
  int scales_first;     // in the file
} Layout;

static const Layout LAYOUTS[] = {
    [Q8_0] = {1, 8, 8, 1, 1},  [Q4_0] = {1, 4, 4, 1, 1},  [Q4_K] = {8, 4, 35, 2, 1},
    [Q5_K] = {8, 5, 43, 2, 1}, [Q6_K] = {8, 6, 52, 1, 0},
};

INLINE int block_bytes(int type) { return 4 * LAYOUTS[type].words + 2 * LAYOUTS[type].scales; }

// With q an unsigned byte, a weight is:
//   Q8_0, Q4_0  (q - the middle of its range) * scale
//   Q4_K, Q5_K  q * scale + other
//   Q6_K        (q - 32) * scale in the group's first half, and (q - 32) * other in its second
typedef struct {
  words q[GROUP / 4];
  floats scale, other;
} Group;

#define NIBBLES 0x0f0f0f0fu

// One group of a panel's block, for the LANES outputs from `lane` on.
INLINE Group decode(const int type, const char *block, unsigned group, int lane) {
#define WORD(i) (*(const words *)(block + ((i) * PANEL + lane) * 4))
#define SCALE(i) load_float16(block + (2 * LAYOUTS[type].words + (i)) * PANEL * 2 + lane * 2)
#define BY(bits) ((words){0} + (bits))
#define FLOATS(x) __builtin_convertvector((ints)(x), floats)
  Group g = {.scale = SCALE(0)};
  UNROLL for (int i = 0; i < GROUP / 4; i++) {
    if (type == Q8_0) g.q[i] = WORD(i) ^ 0x80808080u;
    if (type == Q4_0) g.q[i] = WORD(i % 4) >> i / 4 * 4 & NIBBLES;
    // VNNI takes whole bytes, so a high nibble stays where it is, and its scale makes up for that.
    if (type == Q4_K && VNNI) g.q[i] = WORD(3 + group / 2 * 8 + i) & NIBBLES << group % 2 * 4;
    else if (type == Q4_K || type == Q5_K)
      g.q[i] = WORD((type == Q4_K ? 3 : 11) + group / 2 * 8 + i) >> BY(group % 2 * 4) & NIBBLES;
    if (type == Q5_K) g.q[i] |= WORD(3 + i) >> BY(group) << 4 & 0x10101010u;
    if (type == Q6_K)
      g.q[i] = (WORD(group / 4 * 16 + group % 2 * 8 + i) >> BY(group / 2 % 2 * 4) & NIBBLES) |
               (WORD(32 + group / 4 * 8 + i) >> BY(group % 4 * 2) << 4 & 0x30303030u);
  }
  if (type == Q4_K || type == Q5_K) {
    words by = BY(group % 4 * 8), scale = WORD(0) >> by, least = WORD(1) >> by, low = WORD(2) >> by;
    if (group >= 4) scale = (scale >> 2 & 48) | (low & 15), least = (least >> 2 & 48) | (low >> 4 & 15);
    g.scale *= FLOATS(scale & 63), g.other = -SCALE(1) * FLOATS(least & 63);
    if (type == Q4_K && VNNI) g.scale *= (const float[]){1, 0x1p-4f}[group & 1];
  }
  if (type == Q6_K) {
    words both = WORD(48 + group / 2) << BY(16 - group % 2 * 16);
    g.other = g.scale * FLOATS((ints)both >> 24), g.scale *= FLOATS((ints)(both << 8) >> 24);
  }
  return g;
#undef WORD
#undef SCALE
#undef BY
#undef FLOATS
}

// source: [columns, blocks] of the file's blocks.
static void pack_block_panel(int type, const char *source, int columns, int blocks, char *panel) {
  Layout layout = LAYOUTS[type];
  for (int block = 0; block < blocks; block++, panel += PANEL * block_bytes(type))
    for (int column = 0; column < columns; column++) {
      const char *own = source + ((int64_t)column * blocks + block) * block_bytes(type);
      const char *scales = layout.scales_first ? own : own + 4 * layout.words;
      const char *words = layout.scales_first ? own + 2 * layout.scales : own;
      for (int i = 0; i < layout.words; i++) memcpy(panel + (i * PANEL + column) * 4, words + 4 * i, 4);
      for (int i = 0; i < layout.scales; i++)
        memcpy(panel + ((2 * layout.words + i) * PANEL + column) * 2, scales + 2 * i, 2);
    }
}

// The weights of one output, as numbers.
static void expand_output(int type, const char *panels, int blocks, int64_t output, float *out) {
  int lane = output % LANES, least = type == Q4_K || type == Q5_K;
  int middle = least ? 0 : 1 << (LAYOUTS[type].bits - 1);
  const char *block = panels + output / PANEL * blocks * PANEL * block_bytes(type);
  for (; blocks--; block += PANEL * block_bytes(type))
    for (int group = 0; group < LAYOUTS[type].groups; group++, out += GROUP) {
      Group g = decode(type, block, group, output % PANEL - lane);
      for (int k = 0; k < GROUP; k++) {
        float scale = type == Q6_K && k >= GROUP / 2 ? g.other[lane] : g.scale[lane];
        out[k] = ((int)(g.q[k / 4][lane] >> k % 4 * 8 & 255) - middle) * scale + (least ? g.other[lane] : 0);
      }
    }
}
