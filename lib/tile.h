// The product of a tile's rows and a panel of the cache, in f32.
#ifndef KVPASS_TILE_H
#define KVPASS_TILE_H

#include "simd.h"

// Left operands and sums lie at a fixed stride: all rows are then addressed from one register, and do not
// compete for the same cache sets.
#define TILE_DEPTH MAX_HEAD_WIDTH
#define TILE_STRIDE (TILE_DEPTH + 16)

// sums[row][0..PANEL) = (or +=) lhs[row][0..depth) x panel[0..depth)[0..PANEL), for 1 to TILE_ROWS rows.
// `panel_stride` is in bytes. `next` is the panel that the caller reads after this one, which is prefetched.
void multiply_tile(const char *next, int64_t rows, const float *lhs, enum element type, const char *panel,
                   int64_t panel_stride, int64_t depth, float *sums, int accumulate);

#endif
