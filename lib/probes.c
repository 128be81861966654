// Loops that do nothing but read memory, or multiply: the limits that `kvpass bench` holds the kernels against.
#include "simd.h"

#define LINE 64

INLINE float read_streams(const char *from, int64_t bytes, const int streams, int64_t ahead) {
  uvec seen = {0};
  int64_t length = bytes / streams / LINE * LINE;
  for (int64_t at = 0; at < length; at += LINE) {
    EACH(stream, streams) {
      if (ahead) __builtin_prefetch(from + stream * length + at + ahead);
      seen ^= (uvec)load(from + stream * length + at);
    }
  }
  return sum_lanes((vec)seen);
}

// Reads each line in 1 to 4 `streams`, and asks for it `ahead` bytes early.
float kvpass_probe_read(const char *from, int64_t bytes, int64_t streams, int64_t ahead) {
  if (streams == 1) return read_streams(from, bytes, 1, ahead);
  if (streams == 2) return read_streams(from, bytes, 2, ahead);
  return streams == 3 ? read_streams(from, bytes, 3, ahead) : read_streams(from, bytes, 4, ahead);
}

// Does that many operations, in independent multiply-adds.
float kvpass_probe_multiply(int64_t operations, float factor) {
  vec sums[2 * TILE_ROWS];
  EACH(at, 2 * TILE_ROWS) sums[at] = splat(at);
  for (; operations > 0; operations -= 4 * TILE_ROWS * LANES) EACH(at, 2 * TILE_ROWS) sums[at] = sums[at] * factor + 1;
  EACH(at, 2 * TILE_ROWS - 1) sums[at + 1] += sums[at];
  return sum_lanes(sums[2 * TILE_ROWS - 1]);
}
