// The product of staged rows and quantised panels.
#ifndef KVPASS_QUANTISED_H
#define KVPASS_QUANTISED_H

#include "matrix.h"
#include "tile.h"

#define ROW_GROUPS (STAGED_DEPTH / MIN_GROUP)

// What is known of one group of a staged row. Its values are worth `unit` each, and a zero point of 1 takes
// `sum` from their product.
struct summary {
  float unit, sum;
};

// Summarises a staged row. Unless its products are FLOATS, each group then starts with its values as 16-bit integers.
void summarise_groups(const struct format *format, float *staged, int64_t groups, struct summary *summaries);

// sums[row][0..PANEL) += staged[row] x `groups` groups of a panel. The rows' summaries lie ROW_GROUPS apart.
void multiply_groups(const struct format *format, int64_t rows, const float *staged, const struct summary *summaries,
                     const char *panel, int64_t groups, float *sums, struct prefetch later);

// The same for the pieces of one row.
void multiply_group_pieces(const struct format *format, const struct piece *pieces, const float *staged,
                           const struct summary *summaries, int64_t groups);

#endif
