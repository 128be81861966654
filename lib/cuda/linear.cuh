// What the projections share: their parameters, their inputs and the epilogue. ../kernels.h says what they compute.
#pragma once

#include "slabs.cuh"

constexpr u32 NO_ROW = ~0u;

// A row is one choice of one token.
struct Linear {
  BUFFER(const float, input);
  BUFFER(const float, norm_weights);
  BUFFER(char, packed_inputs);
  BUFFER(float, out);
  OPTIONAL_BUFFER(const float, bias);
  OPTIONAL_BUFFER(const float, residual);
  OPTIONAL_BUFFER(const u64, experts);
  ARGUMENT(tokens);
  CONSTANT(depth);
  CONSTANT(width);
  CONSTANT(norm);
  CONSTANT(activation);
  CONSTANT(gated);
  CONSTANT(matrices);
  CONSTANT(choices);
  CONSTANT(input_rows);
  FLOAT_CONSTANT(epsilon);
  CONSTANT(slabs);
  CONSTANT(panels);
  CONSTANT(terms);  // of a packed input
  CONSTANT(warps);

  INLINE u32 input_of(u32 row) const { return input_rows == 1 ? row / choices : row; }

  // A packed input is [slab][term][SLAB] in 16 bits. Then comes the scale that its products still need.
  static constexpr u32 TERM_BYTES = 2 * SLAB;
  INLINE char *packed_input(u32 number) const { return packed_inputs + (u64)number * ((slabs * terms + 1) * TERM_BYTES); }
  INLINE u64 term_at(u32 slab, u32 term) const { return (u64)(slab * terms * TERM_BYTES + in_quad() * 16) + term * TERM_BYTES; }
  INLINE float &packed_factor(u32 number) const { return *(float *)(packed_input(number) + slabs * terms * TERM_BYTES); }
};

// Zeros beyond `end`.
INLINE void load_eight(const float *row, u32 at, u32 end, float (&values)[8]) {
  if (at + 8 <= end && (u64)row % 16 == 0) {
    UNROLLED for (u32 half = 0; half < 8; half += 4) {
      float4 four = __ldg((const float4 *)(row + at + half));
      values[half] = four.x, values[half + 1] = four.y, values[half + 2] = four.z, values[half + 3] = four.w;
    }
  } else {
    UNROLLED for (u32 i = 0; i < 8; ++i) values[i] = at + i < end ? __ldg(row + at + i) : 0;
  }
}

// One input, normalised. An RMS norm's factor is left for the products, so that they need not wait for it.
class Input {
  const Linear &p;
  const float *row;
  float mean = 0, factor = 1;

public:
  float squares = 0;  // of what this thread has loaded

  // The whole block makes it.
  INLINE Input(const Linear &p, u32 number, void *scratch) : p(p), row(p.input + (u64)number * p.depth) {
    if (p.norm != NORM_LAYER) return;
    float sum = 0, deviations = 0;
    for (u32 at = threadIdx.x; at < p.depth; at += p.warps * WARP) sum += row[at];
    mean = reduce_block<Sum>(sum, scratch, p.warps) / p.depth;
    for (u32 at = threadIdx.x; at < p.depth; at += p.warps * WARP) deviations += (row[at] - mean) * (row[at] - mean);
    factor = rsqrtf(reduce_block<Sum>(deviations, scratch, p.warps) / p.depth + p.epsilon);
  }

  INLINE void load(u32 at, u32 end, float (&values)[8]) {
    end = min(end, p.depth);
    load_eight(row, at, end, values);
    if (p.norm == NORM_NONE) return;
    float scales[8], shifts[8];
    load_eight(p.norm_weights, at, end, scales);
    if (p.norm == NORM_RMS) {
      UNROLLED for (u32 i = 0; i < 8; ++i) squares += values[i] * values[i], values[i] *= scales[i];
    } else {
      load_eight(p.norm_weights + p.depth, at, end, shifts);
      UNROLLED for (u32 i = 0; i < 8; ++i) values[i] = (values[i] - mean) * factor * scales[i] + shifts[i];
    }
  }

  INLINE float late_factor(float all_squares) const {
    return p.norm == NORM_RMS ? rsqrtf(all_squares / p.depth + p.epsilon) : 1;
  }
};

INLINE u32 absmax_bits(const float (&values)[8], u32 so_far = 0) {
  UNROLLED for (float value : values) so_far = max(so_far, magnitude_bits(value));
  return so_far;
}

INLINE float activate(u32 activation, float x) {
  if (activation == IDENTITY) return x;
  if (activation == RELU) return x < 0 ? 0 : x;
  if (activation == GELU) return x * 0.5f * (1 + erff(x * 0.70710678f));
  float logit = activation == SILU ? x : (x + 0.044715f * x * x * x) * 1.59576912f;
  return x / (1 + __expf(-logit));
}

// A warp writes some rows of a panel, given each lane's column of their products.
template <u32 ROWS>
INLINE void apply_epilogue(const Linear &p, u32 matrix, u32 panel, const u32 (&rows)[ROWS], const float (&products)[ROWS]) {
  u32 columns = p.gated ? PANEL / 2 : PANEL, column = panel * columns + lane();
  bool has_column = lane() < columns && column < p.width;
  float bias = p.has_bias ? __ldg(p.bias + (matrix * p.panels + panel) * PANEL + lane()) : 0, residuals[ROWS];
  UNROLLED for (u32 i = 0; i < ROWS; ++i)
    residuals[i] = p.has_residual && has_column && rows[i] != NO_ROW ? p.residual[(u64)rows[i] * p.width + column] : 0;
  UNROLLED for (u32 i = 0; i < ROWS; ++i) {
    float sum = products[i] + bias, value = activate(p.activation, sum);
    if (p.gated) value *= __shfl_xor_sync(ALL_LANES, sum, PANEL / 2);
    if (has_column && rows[i] != NO_ROW) p.out[(u64)rows[i] * p.width + column] = value + residuals[i];
  }
}
