#include "unpack.h"

#include "mmla.h"

INLINE void put(struct unpacked *to, int64_t step, int vector, uvec words) { to->words[vector / 2][step][vector % 2] = words; }

// Prefetches half as many bytes as the `count` that were just read.
INLINE const char *prefetch_ahead(const char *ahead, const int count) {
  EACH(line, (count / 2 + 63) / 64) __builtin_prefetch(ahead + 64 * line, 0, 2);
  return ahead + count / 2;
}

// A plain weight's depth is not padded.
INLINE void load_or_zeros(const enum element type, const char *from, int64_t row, int64_t rows, vec *weights) {
  EACH(at, VECTORS) weights[at] = splat(0);
  if (row < rows) load_plain_row(type, from + row * row_bytes(type), weights);
}

INLINE void unpack_plain(const enum element type, const enum dot_kind dot, const char *from, int64_t rows, const char *ahead,
                         struct unpacked *to) {
  vec even[VECTORS], odd[VECTORS], squares[VECTORS], factors[VECTORS];
  EACH(at, VECTORS) squares[at] = splat(0);
  for (int64_t row = 0; dot == DOT_I16 && row < rows; row += 2) {
    load_or_zeros(type, from, row, rows, even), load_or_zeros(type, from, row + 1, rows, odd);
    EACH(at, VECTORS) squares[at] += even[at] * even[at] + odd[at] * odd[at];
  }
  for (int at = 0; dot == DOT_I16 && at < VECTORS; at++) {
    vec exact = i16_scales_for(squares[at]);
    // Rounded up to a power of two, which leaves the larger 16-bit weights exact.
    vec powers = (vec)(((uvec)exact + 0x007fffff) & 0x7f800000);
    to->scales[0][at] = select_lanes((uvec)(exact < __builtin_inff()), powers, splat(__builtin_nanf("")));
  }
  if (dot == DOT_I16) EACH(at, VECTORS) factors[at] = 1 / to->scales[0][at];
  for (int64_t row = 0, end = to->group_rows; row < end; row += 2) {
    ahead = prefetch_ahead(ahead, 2 * row_bytes(type));
    load_or_zeros(type, from, row, rows, even), load_or_zeros(type, from, row + 1, rows, odd);
    EACH(at, VECTORS) {
      if (dot == DOT_I16) put(to, row / 2, at, round_pairs(even[at], odd[at], factors[at]));
      if (dot == DOT_F32) put(to, row, at, (uvec)even[at]), put(to, row + 1, at, (uvec)odd[at]);
    }
  }
}

// DOT_I16 leaves the exceptions out: they are about as small as what it rounds away.
INLINE void unpack_bf12(const enum dot_kind dot, const char *group, int64_t rows, const char *ahead, struct unpacked *to) {
  vec factors[VECTORS];
  EACH(at, VECTORS) factors[at] = powers_of_two(group + (dot == DOT_I16 ? PANEL : 0), at);
  if (dot == DOT_I16) EACH(at, VECTORS) to->scales[0][at] = powers_of_two(group, at) / factors[at];
  const char *line = group + BF12_HEADER;
  for (uint64_t row = 0; row < (uint64_t)rows; row += LINE_ROWS, line += BF12_LINE) {
    ahead = prefetch_ahead(ahead, BF12_LINE);
    EACH(at, VECTORS) {
      uvec pairs[LINE_ROWS / 2];
      EACH(plane, 2) decode_plane(line, plane, at, pairs + 2 * plane);
      EACH(pair, LINE_ROWS / 2) {
        vec even = even_row(pairs[pair]), odd = odd_row(pairs[pair]);
        if (dot == DOT_I16) put(to, row / 2 + pair, at, round_pairs(even, odd, factors[at]));
        if (dot == DOT_F32) put(to, row + 2 * pair, at, (uvec)(even * factors[at])), put(to, row + 2 * pair + 1, at, (uvec)(odd * factors[at]));
      }
    }
  }
}

static void put_exceptions(const struct matrix *matrix, int64_t panel, int64_t chunk, struct unpacked *to) {
  for (int64_t at = matrix->first_exceptions[panel]; at < matrix->first_exceptions[panel + 1]; at++) {
    struct exception each = matrix->exceptions[at];
    int row = each.place / PANEL % CHUNK_ROWS, vector = each.place % PANEL / LANES;
    if (each.place / PANEL / CHUNK_ROWS == chunk) to->words[vector / 2][row][vector % 2][each.place % LANES] = bits_of(each.weight);
  }
}

// DOT_I16 takes each code less its zero, exactly, and so in sixteenths for INT4.
INLINE void unpack_codes(const enum element type, const enum dot_kind dot, const struct format *format, const char *group,
                         int64_t rows, const char *ahead, struct unpacked *to) {
  const int is_i8 = dot == DOT_I8 || dot == DOT_I8_SCALED, codes = 32 / bits_in(type), steps = codes / (is_i8 ? 4 : dot == DOT_I16 ? 2 : 1);
  const int64_t group_rows = format->group, parts = dot == DOT_I8 ? group_rows / INT8_GROUP : 1;
  for (int64_t step = 0, number = 0; rows > 0; rows -= group_rows) {
    vec scales[VECTORS], zeros[VECTORS];
    i16vec zero_pairs[VECTORS];
    load_scales(type, format, group, scales);
    EACH(at, VECTORS) {
      zeros[at] = format->has_zeros ? load_zeros(type, format, group, at) : splat(0);
      uvec whole = (uvec)__builtin_convertvector(zeros[at] / zero_step(type), ivec);
      zero_pairs[at] = (i16vec)((whole & 0xffff) | whole << 16);
    }
    for (int64_t end = number + parts; dot != DOT_F32 && number < end; number++) {
      EACH(at, VECTORS) to->scales[number][at] = scales[at] * (dot == DOT_I16 ? zero_step(type) : 1);
      if (is_i8) EACH(at, VECTORS) to->zeros[number][at] = zeros[at] + (float)code_bias(type);
    }
    ahead += codes_at(format) / 2, group += codes_at(format);
    for (int64_t left = group_rows; left > 0; left -= codes, group += WORD_ROW, step += steps) {
      ahead = prefetch_ahead(ahead, WORD_ROW);
      EACH(at, VECTORS) {
        uvec words = load_words(group, at);
        EACH(own, steps) {
          if (is_i8) put(to, step + own, at, code_quads(type, words, own));
          if (dot == DOT_I16) put(to, step + own, at, (uvec)(code_pairs(type, words, own) * (int16_t)(1 / zero_step(type)) - zero_pairs[at]));
          if (dot == DOT_F32) put(to, step + own, at, (uvec)((widen_codes(type, words, own) - zeros[at]) * scales[at]));
        }
      }
    }
  }
}

INLINE void unpack_as(const enum element type, const enum dot_kind dot, const struct format *format, const char *from, int64_t rows,
                      const char *ahead, struct unpacked *to) {
  to->group_rows = dot == DOT_I8 ? INT8_GROUP : dot != DOT_F32 && is_quantised(type) ? format->group : round_up(rows, LINE_ROWS);
  to->groups = ceil_div(rows, to->group_rows), to->correction = starts_below_bias(type) ? FROM_START : format->has_zeros ? BY_ZEROS : BY_SUM;
  if (is_plain(type)) unpack_plain(type, dot, from, rows, ahead, to);
  if (type == BF12) unpack_bf12(dot, from, rows, ahead, to);
  if (is_quantised(type)) unpack_codes(type, dot, format, from, rows, ahead, to);
}

void unpack_chunk(const struct matrix *matrix, enum dot_kind dot, int64_t panel, int64_t chunk, const char *ahead, struct unpacked *to) {
  const struct format format = *matrix->format;
#if HAS_MMLA
  if (dot == DOT_BF16) {
    unpack_chunk(matrix, DOT_F32, panel, chunk, ahead, to);
    narrow_to_bf16(to);
    return;
  }
#endif
#define FOR(type, kind) \
  if (has_dot(kind) && format.weight_type == type && dot == kind) \
    unpack_as(type, kind, &format, chunk_at(matrix, panel, chunk), rows_in_chunk(&format, chunk), ahead, to);
#define FOR_ALL_BUT_FP8(kind) FOR(F32, kind) FOR(F16, kind) FOR(BF16_PAIRS, kind) FOR(BF12, kind) FOR(INT8, kind) FOR(INT4, kind) FOR(FP4, kind)
  FOR_ALL_BUT_FP8(DOT_F32) FOR(FP8, DOT_F32) FOR_ALL_BUT_FP8(DOT_I16)
  FOR(INT8, DOT_I8) FOR(INT4, DOT_I8) FOR(FP4, DOT_I8) FOR(INT8, DOT_I8_SCALED)
  if (matrix->exceptions && dot == DOT_F32) put_exceptions(matrix, panel, chunk, to);
#if HAS_MMLA
  if (dot == DOT_I8) pair_steps(to->groups * INT8_GROUP / 4, to);
#endif
}
