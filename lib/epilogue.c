// A projection's epilogue: the bias, the activation, the gate and the residual.
#include "functions.h"
#include "linear.h"

INLINE void epilogue_as(const int gated, const enum activation activation, const struct linear *op, const struct place *places,
                      int64_t count, int64_t panel, const float *sums) {
  const int columns = gated ? PANEL / 2 : PANEL;
  const int64_t width = op->width;
  const float *bias = op->bias ? op->bias + (places->expert * panels_of(op) + panel) * PANEL : 0, *residual = op->residual;
  float *out = op->out;
  for (int64_t row = 0; row < count; row++, sums += PANEL) {
    for (int at = 0; at < columns; at += LANES) {
      vec value = activate(activation, bias ? load(sums + at) + load(bias + at) : load(sums + at));
      int up = at + PANEL / 2;
      if (gated) value *= bias ? load(sums + up) + load(bias + up) : load(sums + up);
      int64_t column = panel * columns + at, to = places[row].row * width + column;
      if (column + LANES <= width) {
        store(out + to, residual ? value + load(residual + to) : value);
      } else {
        for (int64_t lane = 0; column + lane < width; lane++) out[to + lane] = value[lane] + (residual ? residual[to + lane] : 0);
      }
    }
  }
}

// The two usual kinds of projection get loops of their own.
void apply_epilogue(const struct linear *op, const struct place *places, int64_t count, int64_t panel, const float *sums) {
  if (!op->gated && op->activation == IDENTITY) {
    epilogue_as(0, IDENTITY, op, places, count, panel, sums);
  } else if (op->gated && op->activation == SILU) {
    epilogue_as(1, SILU, op, places, count, panel, sums);
  } else {
    epilogue_as(op->gated, op->activation, op, places, count, panel, sums);
  }
}
