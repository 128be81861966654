// The one matrix product under both projections and attention.
#ifndef KVPASS_TILE_H
#define KVPASS_TILE_H

#include "simd.h"

// Left operands are staged at a fixed stride: all rows are then addressed from one register, and do not
// compete for the same cache sets as rows of 2048 or 4096 floats would.
#define STAGED_DEPTH MAX_HEAD_WIDTH
#define STAGED_STRIDE (STAGED_DEPTH + 16)

#define HAS_SPARE_REGISTERS (TILE_ROWS >= 12)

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

// The same, adding, for up to STREAM_ROWS rows and a dense panel that has yet to come from memory, with sums PANEL apart.
// `next` is where the caller reads after this.
#define STREAM_ROWS 12
void multiply_stream(int64_t rows, const float *staged, enum element type, const char *panel, int64_t depth,
                     float *sums, const char *next);

// How far ahead of a lone stream memory is asked for.
#define FAR_BYTES 4096

// A run of one panel's rows, or of its groups, from number `first` on.
struct piece {
  const char *weight;
  int64_t first;
  float *sums;
};

// For each of STREAMS pieces, sums += the one staged row x its `depth` rows.
void multiply_pieces(enum element type, const struct piece *pieces, const float *staged, int64_t depth);

// So few rows leave registers for STREAMS panels at once.
#define FEW_ROWS (STREAMS == 1 ? 0 : TILE_ROWS / STREAMS / (PANEL / 2 / LANES))

// The same for 2 to FEW_ROWS staged rows, and `count` pieces that all start at their row 0: STREAMS of them, or one.
void multiply_side_by_side(int64_t rows, int64_t count, enum element type, const struct piece *pieces,
                           const float *staged, int64_t depth);

#endif
