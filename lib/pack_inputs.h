// Packs a projection's input rows: normalised, in the weight's order, and rounded for its dot product.
//
// `packed_inputs` is [chunk][place] records of RECORD_BYTES[dot], then a `struct place` for each place. Places are sorted by
// expert. At that fixed stride, a tile addresses all its rows from one register, and they do not compete for cache sets.
//
// A record has CHUNK_ROWS values, then CHUNK_GROUPS floats. For DOT_I16, those are each group's scale. For DOT_I8, they
// are the scale of each INT8_GROUP values, then their sums. Without zeros, a sum is multiplied by the codes' bias.
// If totals start below that bias, a sum's bits are their start: 16 for the even values, and 16 for the odd ones.
//
// DOT_I8_SCALED has a scale and a sum for each group, and SCALED_LINE bytes for each line: its values in int8, then a
// 16-bit multiplier for the even ones, and one for the odd ones. Of those four, the positive ones add up to at most 128, and
// so do the negative ones, so their products with unsigned bytes fit 16 bits.
#ifndef KVPASS_PACK_INPUTS_H
#define KVPASS_PACK_INPUTS_H

#include "matrix.h"

#define SUMS_AT (CHUNK_ROWS / INT8_GROUP)
#define SCALED_LINE (LINE_ROWS + 4)

// Which row of the call a packed row is, and its expert.
struct place {
  int32_t row, expert;  // `matrices` if the row has no expert
};

INLINE float *input_scales_of(enum dot_kind dot, const char *record) { return (float *)(record + RECORD_BYTES[dot]) - CHUNK_GROUPS; }

INLINE int64_t rows_of(const struct linear *op) { return op->work.tokens * op->choices; }
INLINE int64_t panels_of(const struct linear *op) { return ceil_div(op->width, op->gated ? PANEL / 2 : PANEL); }

INLINE int64_t expert_of(const struct linear *op, int64_t row) {
  int64_t expert = op->experts ? op->experts[row] : op->choices == 1 ? 0 : row % op->choices;
  return (uint64_t)expert < (uint64_t)op->matrices ? expert : op->matrices;
}

INLINE char *record_at(const struct linear *op, int64_t chunk, int64_t place) {
  return op->packed_inputs + (chunk * rows_of(op) + place) * RECORD_BYTES[op->format.dot];
}

INLINE struct place *places_of(const struct linear *op) {
  return (struct place *)record_at(op, ceil_div(padded_depth(&op->format), op->format.chunk_rows), 0);
}

// An input row, and the statistics of its norm.
struct source {
  const float *values;
  float centre, factor;
};

struct source source_of(const struct linear *op, int64_t row);

void pack_chunk(const struct linear *op, const struct matrix *matrix, enum dot_kind dot, const struct source *source,
                 int64_t chunk, char *record);

#endif
