// Finds the parts of a weight that is laid out as kernels.h says.
#ifndef KVPASS_MATRIX_H
#define KVPASS_MATRIX_H

#include "simd.h"

// A plain weight counts as groups of one row, with neither scales nor zeros.
struct format {
  enum element type, scale_type;
  int64_t group, groups;
  int has_zeros, has_order;
  enum products products;
};

#define FORMAT \
  {weight_type, scale_type, group, groups, has_zeros, has_order, weight_type == FP8 ? FLOATS : min(products, BEST_PRODUCTS)}

INLINE int is_quantised(const struct format *format) { return format->type >= INT8; }
INLINE int bits_in(enum element type) { return type == INT4 ? 4 : 8 * size_of(type); }
INLINE float zero_unit(enum element type) { return type == INT4 ? 1.0f / 16 : 1; }

INLINE int64_t zeros_at(const struct format *format) { return PANEL * size_of(format->scale_type); }

INLINE int64_t codes_at(const struct format *format) {
  return is_quantised(format) ? zeros_at(format) + (format->has_zeros ? PANEL : 0) : 0;
}

INLINE int64_t group_bytes(const struct format *format) {
  return codes_at(format) + format->group * PANEL * bits_in(format->type) / 8;
}

INLINE int64_t panel_bytes(const struct format *format) { return format->groups * group_bytes(format); }
INLINE int64_t order_bytes(const struct format *format) { return format->has_order ? 4 * format->groups * format->group : 0; }

// The column of the input that a row of the panels meets. Padding meets none: it gives `depth` or more.
INLINE int64_t column_at(const struct format *format, const char *matrix, int64_t row) {
  return format->has_order ? ((const uint32_t *)matrix)[row] : row;
}

// Code number `at` of each word.
INLINE vec widen_codes(enum element type, uvec words, int at) {
  int bits = bits_in(type);
  uvec top = words << (32 - bits - at % 2 * 16 - at / 2 * bits);
  if (type != FP8) return __builtin_convertvector((ivec)top >> (32 - bits), vec);
  // With an exponent of 0 there is no leading 1, and the second form is the smaller.
  vec normal = (vec)((top >> 4 & 0x07f00000) + ((127 - 7) << 23));
  return (vec)((uvec)minimum(normal, 2 * normal - 0x1p-6f) | (top & 0x80000000));
}

#endif
