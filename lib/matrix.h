// Finds and widens the parts of a weight that is laid out as kernels.h says.
#ifndef KVPASS_MATRIX_H
#define KVPASS_MATRIX_H

#include "bf12.h"
#include "dots.h"

#define VECTORS (PANEL / LANES)
#define WORD_ROW (4 * PANEL)

INLINE int is_plain(enum element type) { return type < INT8; }
INLINE int is_quantised(enum element type) { return type == INT8 || type == INT4 || type == FP8 || type == FP4; }
INLINE int bits_in(enum element type) { return type == BF12 ? 12 : type == INT4 || type == FP4 ? 4 : 8 * size_of(type); }
INLINE int row_bytes(enum element type) { return PANEL * bits_in(type) / 8; }
INLINE float zero_step(enum element type) { return type == INT4 ? 1.0f / 16 : 1; }

// What DOT_I8 adds to each code.
INLINE int code_bias(enum element type) { return type == INT4 ? 8 : !HAS_UNSIGNED_WEIGHTS ? 0 : type == FP4 ? 12 : 128; }

// Where dot_i8 sums in 16 bits, FP4's products fit only without their bias. So the totals start at minus what it will add,
// and may wrap on the way.
INLINE int starts_below_bias(enum element type) { return type == FP4 && HAS_DOT_I8_SCALED; }

INLINE int64_t zeros_at(const struct format *format) { return PANEL * size_of(format->scale_type); }

INLINE int64_t codes_at(const struct format *format) {
  if (!is_quantised(format->weight_type)) return format->weight_type == BF12 ? BF12_HEADER : 0;
  return zeros_at(format) + (format->has_zeros ? PANEL : 0);
}

INLINE int64_t group_bytes(const struct format *format) { return codes_at(format) + format->group * row_bytes(format->weight_type); }
INLINE int64_t padded_depth(const struct format *format) { return format->groups * format->group; }

INLINE int64_t rows_in_chunk(const struct format *format, int64_t chunk) {
  return min(format->chunk_rows, padded_depth(format) - chunk * format->chunk_rows);
}

struct matrix {
  const struct format *format;
  const uint32_t *order;  // or null
  const char *panels;
  int64_t panel_bytes, chunk_bytes, chunks;
  const uint32_t *first_exceptions;  // of each panel; only BF12 has these two
  const struct exception *exceptions;
};

// Matrix `number` of a weight that has so many `matrices`, each of so many `panels`.
INLINE struct matrix matrix_of(const struct format *format, const char *weight, int64_t matrices, int64_t panels, int64_t number) {
  int64_t order_bytes = format->has_order ? 4 * padded_depth(format) : 0, panel_bytes = format->groups * group_bytes(format);
  const char *start = weight + number * (order_bytes + panels * panel_bytes);
  struct matrix matrix = {.format = format, .order = order_bytes ? (const uint32_t *)start : 0, .panels = start + order_bytes,
                          .panel_bytes = panel_bytes, .chunk_bytes = format->chunk_rows / format->group * group_bytes(format),
                          .chunks = ceil_div(padded_depth(format), format->chunk_rows)};
  if (format->weight_type == BF12) {
    const char *index = weight + matrices * panels * panel_bytes;
    matrix.first_exceptions = (const uint32_t *)index + number * panels;
    matrix.exceptions = (const struct exception *)(index + bf12_index_bytes(matrices * panels));
  }
  return matrix;
}

INLINE const char *chunk_at(const struct matrix *matrix, int64_t panel, int64_t chunk) {
  return matrix->panels + panel * matrix->panel_bytes + chunk * matrix->chunk_bytes;
}

// The input column that a row of the panels multiplies; `depth` or more for padding.
INLINE int64_t column_at(const struct matrix *matrix, int64_t row) { return matrix->order ? matrix->order[row] : row; }

INLINE uvec load_words(const char *row, int vector) { return (uvec)load(row + 4 * LANES * vector); }

INLINE void load_plain_row(const enum element type, const char *row, vec *weights) {
  EACH(at, VECTORS / 2) load_pair(type, row, at * LANES, &weights[at], &weights[at + VECTORS / 2]);
}

// FP4 codes become integers, twice their values. These are the even or the odd nibbles of each word, as bytes.
INLINE uvec fp4_quads(uvec words, int is_odd, const int bias) { return (uvec)fp4_integers((bytes)(words >> 4 * is_odd & 0x0f0f0f0f), bias); }

// Code number `at` of each word.
INLINE vec widen_codes(enum element type, uvec words, int at) {
  if (type == FP4) return __builtin_convertvector((ivec)(fp4_quads(words, at / 2 % 2, 0) << (24 - at % 2 * 16 - at / 4 * 8)) >> 24, vec);
  int bits = bits_in(type);
  uvec top = words << (32 - bits - at % 2 * 16 - at / 2 * bits);
  if (type != FP8) return __builtin_convertvector((ivec)top >> (32 - bits), vec);
  // For a subnormal, the second form is the smaller.
  vec normal = (vec)((top >> 4 & 0x07f00000) + ((127 - 7) << 23));
  return (vec)((uvec)minimum(normal, 2 * normal - 0x1p-6f) | (top & 0x80000000));
}

// Codes 2 * `at` and the next of each word, for DOT_I16.
INLINE i16vec code_pairs(enum element type, uvec words, int at) {
  if (type == FP4) return (i16vec)((u16vec)fp4_quads(words, at % 2, 0) << (8 - at / 2 * 8)) >> 8;
  int bits = bits_in(type);
  return (i16vec)((u16vec)words << (16 - bits - at * bits)) >> (16 - bits);
}

// Four codes of each word, with their bias, for DOT_I8. Inputs are packed in the order that this leaves them in.
INLINE uvec code_quads(enum element type, uvec words, int at) {
  if (type == FP4) return fp4_quads(words, at, code_bias(FP4));
  if (type == INT4) return (words ^ 0x88888888) >> 4 * at & 0x0f0f0f0f;
  return words ^ 0x01010101u * code_bias(type);
}

INLINE vec powers_of_two(const char *exponents, int vector) { return (vec)(load_uint8(exponents + vector * LANES) << 23); }

// The scales for the codes as the functions above return them.
INLINE void load_scales(const enum element type, const struct format *format, const char *group, vec *scales) {
#define AS(stored) EACH(at, VECTORS) scales[at] = load_first(stored, group + at * LANES * size_of(stored), LANES)
  if ((type == FP4 || type == FP8) && format->scale_type == E8M0) EACH(at, VECTORS) scales[at] = powers_of_two(group, at);
  else if (format->scale_type == F16) AS(F16);
  else if (format->scale_type == BF16) AS(BF16);
  else AS(F32);
#undef AS
  if (type == FP4) EACH(at, VECTORS) scales[at] *= 0.5f;
}

// On the same scale as the codes.
INLINE vec load_zeros(const enum element type, const struct format *format, const char *group, int vector) {
  return load_int8(group + zeros_at(format) + vector * LANES) * zero_step(type);
}

// One vector of columns, before their scales, in 4 rows of a BF12 line. Each of the two `pairs` has two rows in bf16.
INLINE void decode_plane(const char *line, int plane, int vector, uvec *pairs) {
  bytes nibbles = (bytes)(load_words(line + 2 * BF12_PLANE, vector) >> 4 * plane & 0x0f0f0f0f);
  bytes low = (bytes)load_words(line + plane * BF12_PLANE, vector), high = high_bytes(nibbles);
  pairs[0] = zip_low(low, high), pairs[1] = zip_high(low, high);
}

INLINE vec even_row(uvec pairs) { return (vec)(pairs << 16); }
INLINE vec odd_row(uvec pairs) { return (vec)(pairs & 0xffff0000); }

#endif
