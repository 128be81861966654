// The product of a tile of packed rows and an unpacked chunk.
#ifndef KVPASS_GEMM_TILE_H
#define KVPASS_GEMM_TILE_H

#include "pack_inputs.h"
#include "unpack.h"

struct gemm_tile {
  const struct unpacked *weights;
  const char *records, *next_records;  // the next tile's are prefetched
  vec (*sums)[VECTORS];                // each row's accumulators
  const char *ahead;                   // the packed weights to prefetch next
  int64_t ahead_step;                  // for each LINE_ROWS rows of each strip
};

typedef void tile_function(struct gemm_tile *);

// For 1 to tile_rows(dot) rows.
tile_function *choose_tile(enum dot_kind dot, int64_t rows);

#endif
