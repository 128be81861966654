// Rounds a group of inputs to the integers that a dot product takes. stage.h says how they lie.
#ifndef KVPASS_ROUND_INPUTS_H
#define KVPASS_ROUND_INPUTS_H

#include "stage.h"

#define LEAST_UNIT 1e-35f

// A line of values, whatever the instruction set's vectors are.
typedef float eight __attribute__((vector_size(4 * LINE_ROWS), aligned(4), may_alias));
typedef int32_t eight_words __attribute__((vector_size(4 * LINE_ROWS), aligned(4), may_alias));
typedef int16_t eight_halves __attribute__((vector_size(2 * LINE_ROWS), aligned(2), may_alias));
typedef int8_t sixteen_bytes __attribute__((vector_size(16), aligned(1), may_alias));

#define SWAPPED(a, by) __builtin_shufflevector(a, a, by, 1 ^ by, 2 ^ by, 3 ^ by, 4 ^ by, 5 ^ by, 6 ^ by, 7 ^ by)

INLINE void raise_to(eight_words *peaks, const eight_words *others) {
#ifdef __AVX2__
  *peaks = (eight_words)_mm256_max_epi32((__m256i)*peaks, (__m256i)*others);
#else
  eight_words is_larger = *others > *peaks;
  *peaks = (*others & is_larger) | (*peaks & ~is_larger);
#endif
}

// The low halves of a line that had ROUNDER added.
INLINE sixteen_bytes narrow(const eight *shifted) {
#ifdef __AVX2__
  __m256i whole = _mm256_sub_epi32((__m256i)*shifted, _mm256_set1_epi32(bits_of(ROUNDER)));
  return (sixteen_bytes)_mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
#else
  return (sixteen_bytes)__builtin_convertvector((eight_words)*shifted, eight_halves);
#endif
}

// Compared as integers, so that a NaN wins.
INLINE float largest_magnitude(const float *values, int64_t count) {
  eight_words peaks = {0};
  UNROLL_4 for (int64_t at = 0; at < count; at += LINE_ROWS) {
    eight_words magnitudes = *(const eight_words *)(values + at) & 0x7fffffff;
    raise_to(&peaks, &magnitudes);
  }
  eight_words others = SWAPPED(peaks, 4);
  raise_to(&peaks, &others), others = SWAPPED(peaks, 2);
  raise_to(&peaks, &others), others = SWAPPED(peaks, 1);
  raise_to(&peaks, &others);
  return float_of(peaks[0]);
}

INLINE float total_of(const eight *values) {
  eight sums = *values + SWAPPED(*values, 4);
  sums += SWAPPED(sums, 2);
  return sums[0] + sums[1];
}

// Gives the unit. Float weights fill their 16 bits, so there the inputs' norm is limited too.
INLINE float round_to_i16(const float *values, int64_t count, int limits_norm, char *to) {
  float unit = largest_magnitude(values, count) * (1.0f / INT16_MAX) + LEAST_UNIT, inverse = 1 / unit;
  if (limits_norm) {
    eight squares = {0};
    for (int64_t at = 0; at < count; at += LINE_ROWS) {
      eight scaled = *(const eight *)(values + at) * inverse;
      squares += scaled * scaled;
    }
    float excess = __builtin_sqrtf(total_of(&squares)) * (1.0f / INPUT_NORM);
    if (excess > 1) unit *= excess, inverse = 1 / unit;
  }
  for (int64_t at = 0; at < count; at += LINE_ROWS) {
    eight shifted = *(const eight *)(values + at) * inverse + ROUNDER;
    *(sixteen_bytes *)(to + 2 * at) = narrow(&shifted);
  }
  return unit;
}

// The low bytes of two lines of halves, in the order of the codes in a word.
#define IN_CODE_ORDER(lines, a, b, c, d, e, f)                                                                      \
  __builtin_shufflevector(lines[0], lines[1], 0, 2 * a, 2 * b, 2 * c, 2 * d, 2 * e, 2 * f, 14, 16, 16 + 2 * a, 16 + 2 * b, \
                          16 + 2 * c, 16 + 2 * d, 16 + 2 * e, 16 + 2 * f, 30)

INLINE void round_to_i8(const struct format *format, const float *values, char *to, float *unit) {
  *unit = largest_magnitude(values, INT8_GROUP) * (1.0f / INT8_MAX) + LEAST_UNIT;
  float inverse = 1 / *unit;
  eight sums = {0};
  EACH(half, INT8_GROUP / 16) {
    sixteen_bytes lines[2];
    EACH(line, 2) {
      eight shifted = *(const eight *)(values + 16 * half + LINE_ROWS * line) * inverse + ROUNDER;
      sums += shifted - ROUNDER;
      lines[line] = narrow(&shifted);
    }
    *(sixteen_bytes *)(to + 16 * half) = bits_in(format->weight_type) == 4 ? IN_CODE_ORDER(lines, 4, 1, 5, 2, 6, 3) : IN_CODE_ORDER(lines, 2, 1, 3, 4, 6, 5);
  }
  if (starts_below_bias(format->weight_type)) {
    sums += SWAPPED(sums, 4);
    eight_words starts = (eight_words)((sums + SWAPPED(sums, 2)) * (float)-code_bias(FP4) + ROUNDER);
    unit[SUMS_AT] = float_of(((uint32_t)starts[0] & 0xffff) | (uint32_t)starts[1] << 16);
  } else {
    unit[SUMS_AT] = total_of(&sums) * *unit * (format->has_zeros ? 1 : code_bias(format->weight_type));
  }
}

// Rounding may add half a multiplier to a value, so this leaves room below INT16_MAX; and half a unit to each of four.
#define SCALED_PEAK 32000
#define SCALED_SUM 126

INLINE void round_to_i8_scaled(const float *values, int64_t count, char *to, float *unit) {
  *unit = largest_magnitude(values, count) * (1.0f / SCALED_PEAK) + LEAST_UNIT;
  float inverse = 1 / *unit;
  eight sums = {0};
  for (int64_t at = 0; at < count; at += LINE_ROWS, to += SCALED_LINE) {
    eight scaled = *(const eight *)(values + at) * inverse, sizes = (eight)((eight_words)scaled & 0x7fffffff);
    eight net = scaled + SWAPPED(scaled, 2), gross = sizes + SWAPPED(sizes, 2);
    net += SWAPPED(net, 4), gross += SWAPPED(gross, 4);
    // The larger of the positive and the negative sum is half of this. It is rounded up, and at least 1.
    eight multipliers = (gross + (eight)((eight_words)net & 0x7fffffff)) * (0.5f / SCALED_SUM) + 0.501f + ROUNDER;
    eight shifted = scaled / (multipliers - ROUNDER) + ROUNDER;
    sums += (shifted - ROUNDER) * (multipliers - ROUNDER);
    sixteen_bytes lines[2] = {narrow(&shifted), (sixteen_bytes)__builtin_shufflevector((eight_words)multipliers, (eight_words)multipliers, 0, 1, 0, 1)};
    // The next line, or the record's slack, takes the last 4 bytes.
    *(sixteen_bytes *)to = __builtin_shufflevector(lines[0], lines[1], 0, 4, 2, 6, 8, 12, 10, 14, 16, 17, 20, 21, 16, 17, 20, 21);
  }
  unit[SUMS_AT] = total_of(&sums) * *unit;
}

#endif
