#include "stage.h"

#include "functions.h"
#include "shares.h"

#define EXPERTS_AT_ONCE 512
#define ROUNDER 0x1.8p23f
#define LEAST_UNIT 1e-35f

// A line of values, whatever the instruction set's vectors are.
typedef float eight __attribute__((vector_size(4 * LINE_ROWS), aligned(4), may_alias));
typedef int32_t eight_words __attribute__((vector_size(4 * LINE_ROWS), aligned(4), may_alias));
typedef int16_t eight_halves __attribute__((vector_size(2 * LINE_ROWS), aligned(2), may_alias));
typedef int8_t sixteen_bytes __attribute__((vector_size(16), aligned(1), may_alias));

#define LARGER(a, b) (((a) & ((a) > (b))) | ((b) & ~((a) > (b))))
#define SWAPPED(a, by) __builtin_shufflevector(a, a, by, 1 ^ by, 2 ^ by, 3 ^ by, 4 ^ by, 5 ^ by, 6 ^ by, 7 ^ by)

struct source source_of(const struct linear *op, int64_t row) {
  const float *values = op->input + (op->input_rows == 1 ? row / op->choices : row) * op->depth;
  float centre = op->norm == NORM_LAYER ? mean_of(values, op->depth) : 0;
  return (struct source){values, centre, op->norm == NORM_NONE ? 1 : inverse_deviation(values, op->depth, centre, op->epsilon)};
}

// Copies elements [start, start + count) of an input row.
INLINE void normalise(const struct linear *op, const struct source source, int64_t start, int64_t count, float *to) {
  const float *from = source.values + start;
  int64_t at = 0;
  if (op->norm == NORM_NONE) {
    UNROLL_4 for (; at + LANES <= count; at += LANES) store(to + at, load(from + at));
    for (; at < count; at++) to[at] = from[at];
    return;
  }
  const float *scale = op->norm_weights + start, *shift = op->norm == NORM_LAYER ? scale + op->depth : 0;
  if (shift) {
    for (; at + LANES <= count; at += LANES) {
      store(to + at, (load(from + at) - source.centre) * source.factor * load(scale + at) + load(shift + at));
    }
  } else {
    UNROLL_4 for (; at + LANES <= count; at += LANES) store(to + at, load(from + at) * source.factor * load(scale + at));
  }
  for (; at < count; at++) to[at] = (from[at] - source.centre) * source.factor * scale[at] + (shift ? shift[at] : 0);
}

// Compared as integers, so that a NaN wins.
INLINE float largest_magnitude(const float *values, int64_t count) {
  eight_words peaks = {0};
  UNROLL_4 for (int64_t at = 0; at < count; at += LINE_ROWS) {
    eight_words magnitudes = *(const eight_words *)(values + at) & 0x7fffffff;
    peaks = LARGER(peaks, magnitudes);
  }
  peaks = LARGER(peaks, SWAPPED(peaks, 4));
  peaks = LARGER(peaks, SWAPPED(peaks, 2));
  return float_of(LARGER(peaks, SWAPPED(peaks, 1))[0]);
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
    *(eight_halves *)(to + 2 * at) = __builtin_convertvector((eight_words)shifted, eight_halves);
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
      lines[line] = (sixteen_bytes)__builtin_convertvector((eight_words)shifted, eight_halves);
    }
    *(sixteen_bytes *)(to + 16 * half) = format->weight_type == INT4 ? IN_CODE_ORDER(lines, 4, 1, 5, 2, 6, 3) : IN_CODE_ORDER(lines, 2, 1, 3, 4, 6, 5);
  }
  unit[SUMS_AT] = total_of(&sums) * *unit * (format->has_zeros ? 1 : code_bias(format->weight_type));
}

void stage_chunk(const struct linear *op, const struct matrix *matrix, enum dot_kind dot, const struct source *source,
                 int64_t chunk, char *record) {
  const struct format *format = &op->format;
  float unrounded[CHUNK_ROWS] ALIGNED, *values = dot == DOT_F32 ? (float *)record : unrounded, *units = units_of(dot, record);
  int64_t start = chunk * format->chunk_rows, count = round_up(rows_in_chunk(format, chunk), LINE_ROWS);
  int64_t at = matrix->order ? 0 : min(count, max(op->depth - start, 0));
  if (at) normalise(op, *source, start, at, values);
  for (; at < count; at++) {
    int64_t column = column_at(matrix, start + at);
    values[at] = 0;
    if (column < op->depth) normalise(op, *source, column, 1, values + at);
  }
  if (HAS_DOT_I16 && dot == DOT_I16) {
    int is_float = !is_quantised(format->weight_type);
    int64_t group = is_float ? count : format->group;
    for (at = 0; at < count; at += group) *units++ = round_to_i16(values + at, group, is_float, record + 2 * at);
  } else if (HAS_DOT_I8 && dot == DOT_I8) {
    for (at = 0; at < count; at += INT8_GROUP) round_to_i8(format, values + at, record + at, units++);
  }
}

static void stage_row(const struct linear *op, struct place place, int64_t number) {
  places_of(op)[number] = place;
  if (place.expert == op->matrices) return;
  const struct matrix matrix = matrix_of(&op->format, op->weight, op->matrices, panels_of(op), place.expert);
  const struct source source = source_of(op, place.row);
  for (int64_t chunk = 0; chunk < matrix.chunks; chunk++) {
    stage_chunk(op, &matrix, op->format.dot, &source, chunk, record_at(op, chunk, number));
  }
}

// Every workgroup does the whole counting sort, which is quick, and stages its own rows.
void kvpass_stage(const struct linear *op) {
  struct share own = share_of(rows_of(op), op->work);
  if (op->work.tokens == 1 || own.first == own.end) return;
  for (int64_t first = 0, placed = 0; first <= op->matrices; first += EXPERTS_AT_ONCE) {
    uint64_t experts = min(EXPERTS_AT_ONCE, op->matrices + 1 - first);
    int64_t next[EXPERTS_AT_ONCE];
    for (uint64_t at = 0; at < experts; at++) next[at] = 0;
    for (int64_t row = 0; row < rows_of(op); row++) {
      uint64_t at = expert_of(op, row) - first;
      if (at < experts) next[at]++;
    }
    for (uint64_t at = 0; at < experts; at++) placed += next[at], next[at] = placed - next[at];
    for (int64_t row = 0; row < own.end; row++) {
      uint64_t at = expert_of(op, row) - first;
      if (at >= experts) continue;
      if (row >= own.first) stage_row(op, (struct place){row, first + at}, next[at]);
      next[at]++;
    }
  }
}
