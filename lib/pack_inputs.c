#include "pack_inputs.h"

#include "functions.h"
#include "mmla.h"
#include "ranges.h"
#include "round_inputs.h"

#define EXPERTS_AT_ONCE 512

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

void pack_chunk(const struct linear *op, const struct matrix *matrix, enum dot_kind dot, const struct source *source,
                 int64_t chunk, char *record) {
  const struct format *format = &op->format;
  float unrounded[CHUNK_ROWS] ALIGNED, *values = dot == DOT_F32 ? (float *)record : unrounded, *input_scales = input_scales_of(dot, record);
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
    for (at = 0; at < count; at += group) *input_scales++ = round_to_i16(values + at, group, is_float, record + 2 * at);
  } else if (HAS_DOT_I8 && dot == DOT_I8) {
    for (at = 0; at < count; at += INT8_GROUP) round_to_i8(format, values + at, record + at, input_scales++);
  } else if (HAS_DOT_I8_SCALED && dot == DOT_I8_SCALED) {
    for (at = 0; at < count; at += format->group) round_to_i8_scaled(values + at, format->group, record + at / LINE_ROWS * SCALED_LINE, input_scales++);
  }
#if HAS_MMLA
  for (at = 0; dot == DOT_BF16 && at < count; at += LINE_ROWS) round_line_to_bf16(values + at, record + 2 * at);
#endif
}

// `last` is the place that was packed before, or -1. A token's choices mostly take the same records, which are then copied.
static void pack_row(const struct linear *op, struct place place, int64_t number, int64_t last) {
  const struct matrix matrix = matrix_of(&op->format, op->weight, op->matrices, panels_of(op), place.expert);
  if (last >= 0 && op->input_rows == 1 && !matrix.order && places_of(op)[last].row / op->choices == place.row / op->choices) {
    for (int64_t chunk = 0, size = RECORD_BYTES[op->format.dot]; chunk < matrix.chunks; chunk++) {
      char *from = record_at(op, chunk, last), *to = record_at(op, chunk, number);
      for (int64_t at = 0; at < size; at += sizeof(vec)) store((float *)(to + at), load(from + at));
    }
    return;
  }
  const struct source source = source_of(op, place.row);
  for (int64_t chunk = 0; chunk < matrix.chunks; chunk++) {
    pack_chunk(op, &matrix, op->format.dot, &source, chunk, record_at(op, chunk, number));
  }
}

// Every workgroup does the whole counting sort, which is quick, and packs its own rows.
void kvpass_pack_inputs(const struct linear *op) {
  struct range own = workgroup_range(rows_of(op), op->work);
  if (op->work.tokens == 1 || own.first == own.end) return;
  for (int64_t first = 0, placed = 0, last = -1; first <= op->matrices; first += EXPERTS_AT_ONCE) {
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
      int64_t number = next[at]++;
      if (row < own.first) continue;
      struct place place = places_of(op)[number] = (struct place){row, first + at};
      if (place.expert < op->matrices) pack_row(op, place, number, last), last = number;
    }
  }
}
