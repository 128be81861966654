// Rounds a group of inputs to the integers that a dot product takes. pack_inputs.h has their layout.
#ifndef KVPASS_ROUND_INPUTS_H
#define KVPASS_ROUND_INPUTS_H

#include "pack_inputs.h"

#define MIN_INPUT_SCALE 1e-35f

// A line of values, whatever the instruction set's vectors are.
typedef float f32x8 __attribute__((vector_size(4 * LINE_ROWS), aligned(4), may_alias));
typedef int32_t i32x8 __attribute__((vector_size(4 * LINE_ROWS), aligned(4), may_alias));
typedef int16_t i16x8 __attribute__((vector_size(2 * LINE_ROWS), aligned(2), may_alias));
typedef int8_t i8x16 __attribute__((vector_size(16), aligned(1), may_alias));

#define SWAPPED(a, by) __builtin_shufflevector(a, a, by, 1 ^ by, 2 ^ by, 3 ^ by, 4 ^ by, 5 ^ by, 6 ^ by, 7 ^ by)

INLINE void max_in_place(i32x8 *maxima, const i32x8 *others) {
#ifdef __AVX2__
  *maxima = (i32x8)_mm256_max_epi32((__m256i)*maxima, (__m256i)*others);
#else
  i32x8 is_larger = *others > *maxima;
  *maxima = (*others & is_larger) | (*maxima & ~is_larger);
#endif
}

// The low halves of a line that had ROUNDING_MAGIC added.
INLINE i8x16 narrow(const f32x8 *shifted) {
#ifdef __AVX2__
  __m256i whole = _mm256_sub_epi32((__m256i)*shifted, _mm256_set1_epi32(bits_of(ROUNDING_MAGIC)));
  return (i8x16)_mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
#else
  return (i8x16)__builtin_convertvector((i32x8)*shifted, i16x8);
#endif
}

// Compared as integers, so that a NaN wins.
INLINE float largest_magnitude(const float *values, int64_t count) {
  i32x8 maxima = {0};
  UNROLL_4 for (int64_t at = 0; at < count; at += LINE_ROWS) {
    i32x8 magnitudes = *(const i32x8 *)(values + at) & 0x7fffffff;
    max_in_place(&maxima, &magnitudes);
  }
  i32x8 others = SWAPPED(maxima, 4);
  max_in_place(&maxima, &others), others = SWAPPED(maxima, 2);
  max_in_place(&maxima, &others), others = SWAPPED(maxima, 1);
  max_in_place(&maxima, &others);
  return float_of(maxima[0]);
}

INLINE float total_of(const f32x8 *values) {
  f32x8 sums = *values + SWAPPED(*values, 4);
  sums += SWAPPED(sums, 2);
  return sums[0] + sums[1];
}

// Returns the scale. Float weights fill their 16 bits, so there the inputs' norm is limited too.
INLINE float round_to_i16(const float *values, int64_t count, int limits_norm, char *to) {
  float input_scale = largest_magnitude(values, count) * (1.0f / INT16_MAX) + MIN_INPUT_SCALE, inverse = 1 / input_scale;
  if (limits_norm) {
    f32x8 squares = {0};
    for (int64_t at = 0; at < count; at += LINE_ROWS) {
      f32x8 scaled = *(const f32x8 *)(values + at) * inverse;
      squares += scaled * scaled;
    }
    float excess = __builtin_sqrtf(total_of(&squares)) * (1.0f / INPUT_NORM);
    if (excess > 1) input_scale *= excess, inverse = 1 / input_scale;
  }
  for (int64_t at = 0; at < count; at += LINE_ROWS) {
    f32x8 shifted = *(const f32x8 *)(values + at) * inverse + ROUNDING_MAGIC;
    *(i8x16 *)(to + 2 * at) = narrow(&shifted);
  }
  return input_scale;
}

// The low bytes of two lines of halves, in the order of the codes in a word.
#define IN_CODE_ORDER(lines, a, b, c, d, e, f)                                                                      \
  __builtin_shufflevector(lines[0], lines[1], 0, 2 * a, 2 * b, 2 * c, 2 * d, 2 * e, 2 * f, 14, 16, 16 + 2 * a, 16 + 2 * b, \
                          16 + 2 * c, 16 + 2 * d, 16 + 2 * e, 16 + 2 * f, 30)

INLINE void round_to_i8(const struct format *format, const float *values, char *to, float *input_scale) {
  *input_scale = largest_magnitude(values, INT8_GROUP) * (1.0f / INT8_MAX) + MIN_INPUT_SCALE;
  float inverse = 1 / *input_scale;
  f32x8 sums = {0};
  EACH(half, INT8_GROUP / 16) {
    i8x16 lines[2];
    EACH(line, 2) {
      f32x8 shifted = *(const f32x8 *)(values + 16 * half + LINE_ROWS * line) * inverse + ROUNDING_MAGIC;
      sums += shifted - ROUNDING_MAGIC;
      lines[line] = narrow(&shifted);
    }
    *(i8x16 *)(to + 16 * half) = bits_in(format->weight_type) == 4 ? IN_CODE_ORDER(lines, 4, 1, 5, 2, 6, 3) : IN_CODE_ORDER(lines, 2, 1, 3, 4, 6, 5);
  }
  if (starts_below_bias(format->weight_type)) {
    sums += SWAPPED(sums, 4);
    i32x8 starts = (i32x8)((sums + SWAPPED(sums, 2)) * (float)-code_bias(FP4) + ROUNDING_MAGIC);
    input_scale[SUMS_AT] = float_of(((uint32_t)starts[0] & 0xffff) | (uint32_t)starts[1] << 16);
  } else {
    input_scale[SUMS_AT] = total_of(&sums) * *input_scale * (format->has_zeros ? 1 : code_bias(format->weight_type));
  }
}

// Rounding may add half a multiplier to a value, so this leaves room below INT16_MAX; and half a step to each of four.
#define SCALED_ABSMAX 32000
#define SCALED_SUM 126

INLINE void round_to_i8_scaled(const float *values, int64_t count, char *to, float *input_scale) {
  *input_scale = largest_magnitude(values, count) * (1.0f / SCALED_ABSMAX) + MIN_INPUT_SCALE;
  float inverse = 1 / *input_scale;
  f32x8 sums = {0};
  for (int64_t at = 0; at < count; at += LINE_ROWS, to += SCALED_LINE) {
    f32x8 scaled = *(const f32x8 *)(values + at) * inverse, sizes = (f32x8)((i32x8)scaled & 0x7fffffff);
    f32x8 net = scaled + SWAPPED(scaled, 2), gross = sizes + SWAPPED(sizes, 2);
    net += SWAPPED(net, 4), gross += SWAPPED(gross, 4);
    // The larger of the positive and the negative sum is half of this. It is rounded up, and at least 1.
    f32x8 multipliers = (gross + (f32x8)((i32x8)net & 0x7fffffff)) * (0.5f / SCALED_SUM) + 0.501f + ROUNDING_MAGIC;
    f32x8 shifted = scaled / (multipliers - ROUNDING_MAGIC) + ROUNDING_MAGIC;
    sums += (shifted - ROUNDING_MAGIC) * (multipliers - ROUNDING_MAGIC);
    i8x16 lines[2] = {narrow(&shifted), (i8x16)__builtin_shufflevector((i32x8)multipliers, (i32x8)multipliers, 0, 1, 0, 1)};
    // The next line, or the record's slack, takes the last 4 bytes.
    *(i8x16 *)to = __builtin_shufflevector(lines[0], lines[1], 0, 4, 2, 6, 8, 12, 10, 14, 16, 17, 20, 21, 16, 17, 20, 21);
  }
  input_scale[SUMS_AT] = total_of(&sums) * *input_scale;
}

#endif
