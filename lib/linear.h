// The parts of a projection.
#ifndef KVPASS_LINEAR_H
#define KVPASS_LINEAR_H

#include "ranges.h"
#include "pack_inputs.h"

#define RUN_ROWS 192  // that share one unpacking of the weights

// Some panels' outputs for one row, which it packs itself. It is memory-bound.
void project_one_row(const struct linear *op, const struct matrix *matrix, struct place place, struct range panels);

// The same for a run of up to RUN_ROWS packed places with one expert. It is compute-bound.
void project_rows(const struct linear *op, const struct matrix *matrix, struct range run, struct range panels);

// Turns sums[count][PANEL] into one panel's outputs: the bias, the activation, the gate and the residual.
void apply_epilogue(const struct linear *op, const struct place *places, int64_t count, int64_t panel, const float *sums);

INLINE void prefetch_outputs(const struct linear *op, const struct place *places, int64_t count, int64_t panel) {
  int64_t columns = op->gated ? PANEL / 2 : PANEL;
  for (int64_t row = 0; row < count; row++) {
    for (int64_t at = places[row].row * op->width + panel * columns, end = at + columns; at < end; at += 16) {
      __builtin_prefetch(op->out + at, 1, 2);
      if (op->residual) __builtin_prefetch(op->residual + at, 0, 2);
    }
  }
}

#endif
