// Packs and decodes the block types whose weights are integers, for a vector of outputs at a time.
// A panel holds a block's own bytes for PANEL outputs, interleaved: word i of all the outputs' blocks lies
// together, and so does each smaller scale. Each SIMD lane thus decodes one output.
// The only bytes that change are Q8_0's signed weights, which become unsigned.
#pragma once
#include "integers.h"

#define EACH_BLOCK_TYPE(X) X(Q8_0) X(Q4_0) X(Q4_K) X(Q5_K) X(Q6_K) X(MXFP4) X(INT4_G32) X(INT4_G64) X(INT4_G128)

typedef struct {
  int groups, bits;     // groups in a block, and bits in a weight
  int words, scales;    // 32-bit words and smaller scales in a block
  int scales_first;     // whether the scales come before the words in the file
} Layout;

static const Layout LAYOUTS[] = {
    [Q8_0] = {1, 8, 8, 1, 1},     [Q4_0] = {1, 4, 4, 1, 1},       [Q4_K] = {8, 4, 35, 2, 1},
    [Q5_K] = {8, 5, 43, 2, 1},    [Q6_K] = {8, 6, 52, 1, 0},      [MXFP4] = {1, 5, 4, 1, 1},
    [INT4_G32] = {1, 4, 5, 0, 0}, [INT4_G64] = {2, 4, 9, 0, 0},   [INT4_G128] = {4, 4, 17, 0, 0},
    [FP8] = {4, 8, 33, 0, 0},
};

INLINE int scale_bytes(int type) { return type == MXFP4 ? 1 : 2; }
INLINE int block_bytes(int type) { return 4 * LAYOUTS[type].words + scale_bytes(type) * LAYOUTS[type].scales; }
INLINE int is_int4(int type) { return type == INT4_G32 || type == INT4_G64 || type == INT4_G128; }
INLINE int has_offset(int type) { return type == Q4_K || type == Q5_K || type == MXFP4 || is_int4(type); }

// With q an unsigned byte, a weight is:
//   Q8_0, Q4_0  (q - the middle of its range) * scale
//   Q4_K, Q5_K  q * scale + other, as are INT4 and MXFP4
//   Q6_K        (q - 32) * scale in the group's first half, and (q - 32) * other in its second
typedef struct {
  floats scale, other;
} Scales;

#define MOST_GROUPS 8  // in a block

#define NIBBLES 0x0f0f0f0fu

#define WORD(i) (*(const words *)(block + ((i) * PANEL + lane) * 4))
#define SCALE(i) load_float16(block + (2 * LAYOUTS[type].words + (i)) * PANEL * 2 + lane * 2)
#define BY(bits) ((words){0} + (uint32_t)(bits))
#define FLOATS(x) __builtin_convertvector((ints)(x), floats)

// The location of one group's low bits, and of its high bits if it has any, in a panel's block.
typedef struct {
  const char *low, *high;
  int low_shift, high_shift;
} Group;

INLINE Group group_of(const int type, const char *block, size_t group) {
#define FROM(word) (block + (word) * PANEL * 4)
  if (type == Q6_K)
    return (Group){FROM(group / 4 * 16 + group % 2 * 8), FROM(32 + group / 4 * 8),
                   group / 2 % 2 * 4, group % 4 * 2};
  if (type == Q4_K || type == Q5_K)
    return (Group){FROM((type == Q4_K ? 3 : 11) + group / 2 * 8), FROM(3), group % 2 * 4, group};
  return (Group){FROM(is_int4(type) ? 4 * group : 0)};
#undef FROM
}

// Turns each byte's E2M1 code into twice its value plus 12.
INLINE words fp4_levels(words codes) {
  static const uint8_t levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
#if LANES == 16 && defined(__AVX512BW__)
  return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)levels)), (__m512i)codes);
#elif LANES == 8 && defined(__AVX2__)
  __m256i table = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)levels));
  return (words)_mm256_shuffle_epi8(table, (__m256i)codes);
#else
  uint8_t each[4 * LANES];
  memcpy(each, &codes, sizeof each);
  _Pragma("GCC unroll 1") for (int i = 0; i < 4 * LANES; i++) each[i] = levels[each[i]];
  memcpy(&codes, each, sizeof each);
  return codes;
#endif
}

// Decodes word `i` of a group into four unsigned bytes, for the LANES outputs from `lane` on.
INLINE words decode_word(const int type, Group g, int lane, size_t i) {
  const int halved = type == Q4_0 || type == MXFP4 || is_int4(type);  // Four words hold a group's nibbles.
  words low = *(const words *)(g.low + ((halved ? i % 4 : i) * PANEL + lane) * 4);
  if (type == Q8_0) return low;
  if (type == MXFP4) return fp4_levels(low >> i / 4 * 4 & NIBBLES);
  if (halved) return low >> i / 4 * 4 & NIBBLES;
  // VNNI takes whole bytes, so a high nibble stays where it is, and its scale makes up for that.
  if (type == Q4_K && VNNI) return low & NIBBLES << g.low_shift;
  low = low >> BY(g.low_shift) & NIBBLES;
  if (type == Q4_K) return low;
  words high = *(const words *)(g.high + (i * PANEL + lane) * 4);
  return low | (high >> BY(g.high_shift) << 4 & (type == Q6_K ? 0x30303030u : 0x10101010u));
}

INLINE Scales decode_scales(const int type, const char *block, const int group, int lane) {
  if (is_int4(type)) {
    words both = WORD(4 * LAYOUTS[type].groups);
    floats scale = (floats)(both & ~255u);
    return (Scales){scale, -scale * FLOATS(both & 255)};
  }
  if (type == MXFP4) {
    VECTOR(uint8_t, bytes);
    floats power = (floats)(__builtin_convertvector(*(const bytes *)(block + 16 * PANEL + lane), words) << 23);
    return (Scales){power * 0.5f, power * -6};
  }
  Scales s = {SCALE(0)};
  if (type == Q4_K || type == Q5_K) {
    words scales = WORD(0) & 0x3f3f3f3fu, mins = WORD(1) & 0x3f3f3f3fu;  // of four groups
    if (group >= 4) {
      scales = (WORD(0) >> 2 & 0x30303030u) | (WORD(2) & NIBBLES);
      mins = (WORD(1) >> 2 & 0x30303030u) | (WORD(2) >> 4 & NIBBLES);
    }
    if (type == Q4_K && VNNI && group % 2) s.scale *= 0x1p-4f;
    s.scale *= FLOATS(scales >> group % 4 * 8 & 255);
    s.other = -SCALE(1) * FLOATS(mins >> group % 4 * 8 & 255);
  }
  if (type == Q6_K) {
    words both = WORD(48 + group / 2) << (16 - group % 2 * 16);
    s.other = s.scale * FLOATS((ints)both >> 24), s.scale *= FLOATS((ints)(both << 8) >> 24);
  }
  return s;
}

#undef WORD
#undef SCALE
#undef BY
#undef FLOATS

// source: [columns, blocks] of the file's blocks.
static void pack_block_panel(int type, const char *source, int columns, int blocks, char *panel) {
  Layout layout = LAYOUTS[type];
  int size = scale_bytes(type);
  for (int block = 0; block < blocks; block++, panel += PANEL * block_bytes(type))
    for (int column = 0; column < columns; column++) {
      const char *own = source + ((int64_t)column * blocks + block) * block_bytes(type);
      const char *scales = layout.scales_first ? own : own + 4 * layout.words;
      const char *words = layout.scales_first ? own + size * layout.scales : own;
      for (int i = 0; i < layout.words; i++) {
        uint32_t word;
        memcpy(&word, words + 4 * i, 4);
        word ^= type == Q8_0 ? 0x80808080u : 0;
        memcpy(panel + (i * PANEL + column) * 4, &word, 4);
      }
      for (int i = 0; i < layout.scales; i++)
        memcpy(panel + 4 * layout.words * PANEL + (i * PANEL + column) * size, scales + size * i, size);
    }
}

static void dequantize_row(int type, const char *panels, int blocks, int64_t output, float *out) {
  int lane = output % LANES, first = output % PANEL - lane, has_min = has_offset(type);
  int middle = has_min ? 0 : 1 << (LAYOUTS[type].bits - 1);
  const char *block = panels + output / PANEL * blocks * PANEL * block_bytes(type);
  for (; blocks--; block += PANEL * block_bytes(type))
    for (int group = 0; group < LAYOUTS[type].groups; group++, out += GROUP) {
      Scales s = decode_scales(type, block, group, first);
      for (int k = 0; k < GROUP; k++) {
        int q = decode_word(type, group_of(type, block, group), first, k / 4)[lane] >> k % 4 * 8 & 255;
        float scale = type == Q6_K && k >= GROUP / 2 ? s.other[lane] : s.scale[lane];
        out[k] = (q - middle) * scale + (has_min ? s.other[lane] : 0);
      }
    }
}
