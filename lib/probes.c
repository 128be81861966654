// Loops that do nothing but read memory, or multiply: the roofline that `kvpass bench` compares the kernels with.
#include "mmla.h"

#define LINE 64

INLINE float read_streams(const char *from, int64_t size, const int streams, int64_t ahead) {
  uvec seen = {0};
  int64_t length = size / streams / LINE * LINE;
  for (int64_t at = 0; at < length; at += LINE) {
    EACH(stream, streams) {
      if (ahead) __builtin_prefetch(from + stream * length + at + ahead);
      seen ^= (uvec)load(from + stream * length + at);
    }
  }
  return sum_lanes((vec)seen);
}

// Reads each line in 1 to 4 `streams`, and prefetches it `ahead` bytes early.
float kvpass_probe_read(const char *from, int64_t size, int64_t streams, int64_t ahead) {
  if (streams == 1) return read_streams(from, size, 1, ahead);
  if (streams == 2) return read_streams(from, size, 2, ahead);
  return streams == 3 ? read_streams(from, size, 3, ahead) : read_streams(from, size, 4, ahead);
}

INLINE float multiply_floats(int64_t operations, float factor) {
  vec sums[2 * TILE_ROWS];
  EACH(at, 2 * TILE_ROWS) sums[at] = splat(at);
  for (; operations > 0; operations -= 4 * TILE_ROWS * LANES) EACH(at, 2 * TILE_ROWS) sums[at] = sums[at] * factor + 1;
  EACH(at, 2 * TILE_ROWS - 1) sums[at + 1] += sums[at];
  return sum_lanes(sums[2 * TILE_ROWS - 1]);
}

// A tile's products, without its epilogue.
INLINE float multiply_narrow(const enum dot_kind dot, int64_t operations) {
  ivec totals[TILE_ROWS][2], operands[TILE_ROWS + 2];
  EACH(row, TILE_ROWS) EACH(half, 2) totals[row][half] = (ivec){0};
  EACH(at, TILE_ROWS + 2) operands[at] = (ivec){0};
  for (; operations > 0; operations -= (dot == DOT_I8 ? 16 : 8) * (1 + HAS_MMLA) * TILE_ROWS * LANES) {
    __asm__ volatile("" : : "r"(operands) : "memory");
    uvec weights[2] = {(uvec)operands[TILE_ROWS], (uvec)operands[TILE_ROWS + 1]};
    EACH(row, TILE_ROWS) {
      ivec inputs = operands[row];
#if HAS_MMLA
      EACH(half, 2) totals[row][half] = dot_block(dot, totals[row][half], (uvec)inputs, weights[half]);
#else
      EACH(half, 2) totals[row][half] = (dot == DOT_I8 ? dot_i8 : dot_i16)(totals[row][half], weights[half], inputs);
#endif
    }
  }
  ivec all = {0};
  EACH(row, TILE_ROWS) EACH(half, 2) all |= totals[row][half];
  return all[0];
}

// Does that many operations, in independent multiply-adds.
float kvpass_probe_multiply(int64_t dot, int64_t operations, float factor) {
  if (dot == DOT_F32) return multiply_floats(operations, factor);
  return dot == DOT_I8 ? multiply_narrow(DOT_I8, operations) : multiply_narrow(HAS_MMLA ? DOT_BF16 : DOT_I16, operations);
}
