// Arm's matrix instructions, smmla and bfmmla. Each multiplies two rows by two columns, 8 bytes deep.
#ifndef KVPASS_MMLA_H
#define KVPASS_MMLA_H

#include "unpack.h"

#if HAS_MMLA
// Two steps of a vector's words become both steps of its first two columns, and then of its last two.
INLINE void pair_steps(int64_t steps, struct unpacked *to) {
  for (int strip = 0; strip < STRIPS; strip++) {
    for (uvec(*words)[2] = to->words[strip]; words < to->words[strip] + steps; words += 2) {
      EACH(half, 2) {
        uint32x4_t first = (uint32x4_t)words[0][half], second = (uint32x4_t)words[1][half];
        words[0][half] = (uvec)vzip1q_u32(first, second), words[1][half] = (uvec)vzip2q_u32(first, second);
      }
    }
  }
}

INLINE uint16x8_t round_to_bf16(vec first, vec second) {
  return vreinterpretq_u16_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32((float32x4_t)first), (float32x4_t)second));
}

// From a chunk in f32 to the same form in bf16.
INLINE void narrow_to_bf16(struct unpacked *to) {
  for (int strip = 0; strip < STRIPS; strip++) {
    uvec(*words)[2] = to->words[strip];
    for (int64_t row = 0; row < to->group_rows; row += 4) {
      EACH(half, 2) {
        uint16x8_t upper = round_to_bf16((vec)words[row][half], (vec)words[row + 1][half]);
        uint16x8_t lower = round_to_bf16((vec)words[row + 2][half], (vec)words[row + 3][half]);
        uint16x8_t even = vzip1q_u16(upper, lower), odd = vzip2q_u16(upper, lower);
        words[row / 2][half] = (uvec)vzip1q_u16(even, odd), words[row / 2 + 1][half] = (uvec)vzip2q_u16(even, odd);
      }
    }
  }
}

INLINE void round_line_to_bf16(const float *values, char *to) { store((float *)to, (vec)round_to_bf16(load(values), load(values + LANES))); }

// `block` += two rows by two columns. It holds int32 for DOT_I8, and floats for DOT_BF16.
INLINE ivec dot_block(const enum dot_kind dot, ivec block, uvec rows, uvec columns) {
  if (dot == DOT_I8) return (ivec)vmmlaq_s32((int32x4_t)block, (int8x16_t)rows, (int8x16_t)columns);
  return (ivec)vbfmmlaq_f32((float32x4_t)block, vreinterpretq_bf16_u32((uint32x4_t)rows), vreinterpretq_bf16_u32((uint32x4_t)columns));
}

// Returns a tile's totals, as dot_i8 would. An odd last row is paired with itself.
INLINE void multiply_blocks(const enum dot_kind dot, const int rows, const char *input, const uvec (*words)[2], int64_t steps,
                            ivec (*totals)[2]) {
  ivec blocks[TILE_ROWS / 2][2][2];
  const int pairs = (rows + 1) / 2;
  EACH(pair, pairs) EACH(half, 2) EACH(side, 2) blocks[pair][half][side] = (ivec){0};
  for (const char *end = input + 4 * steps; input < end; input += 8, words += 2) {
    EACH(pair, pairs) {
      const uint8_t *first = (const uint8_t *)input + 2 * pair * RECORD_BYTES[dot];
      uvec both = (uvec)vcombine_u8(vld1_u8(first), vld1_u8(first + (2 * pair + 1 < rows ? RECORD_BYTES[dot] : 0)));
      EACH(half, 2) EACH(side, 2) blocks[pair][half][side] = dot_block(dot, blocks[pair][half][side], both, words[side][half]);
    }
  }
  EACH(row, rows) EACH(half, 2) {
    int64x2_t left = (int64x2_t)blocks[row / 2][half][0], right = (int64x2_t)blocks[row / 2][half][1];
    totals[row][half] = (ivec)(row % 2 ? vzip2q_s64(left, right) : vzip1q_s64(left, right));
  }
}
#endif

#endif
