// The product of staged rows and a panel of the cache, in f32.
#ifndef KVPASS_TILE_H
#define KVPASS_TILE_H

#include "simd.h"

// Left operands are staged at a fixed stride: all rows are then addressed from one register, and do not
// compete for the same cache sets as rows of 2048 or 4096 floats would.
#define STAGED_DEPTH MAX_HEAD_WIDTH
#define STAGED_STRIDE (STAGED_DEPTH + 16)

// Memory to ask for during a product, and how far that moves on with each row of a panel.
struct prefetch {
  const char *at;
  int64_t step;
};
#define NOTHING ((struct prefetch){0})

// sums[row][0..PANEL) = (or +=) staged[row][0..depth) x panel[0..depth)[0..PANEL), for 1 to TILE_ROWS rows.
// `panel_stride` is in bytes, `sums_stride` in floats. `later` is what the caller will need, at most LATER_STEP a row.
#define LATER_STEP 32
void multiply_tile(int64_t rows, const float *staged, enum element type, const char *panel,
                   int64_t panel_stride, int64_t depth, float *sums, int64_t sums_stride, int accumulate,
                   struct prefetch later);

// The same, where the panel that the caller reads next does not follow this one in memory.
void multiply_tile_before(const char *next, int64_t rows, const float *staged, enum element type, const char *panel,
                          int64_t panel_stride, int64_t depth, float *sums, int accumulate);

// How far ahead of a lone stream memory is asked for.
#define FAR_BYTES 4096

#endif
