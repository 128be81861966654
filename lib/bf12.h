// BF12: bf16 weights, exactly, in 12 bits.
//
// In a group of rows, each column is divided by the power of two that puts its largest weight in [1, 2). The high byte
// of nearly every weight is then one of 7 values, or 0, and a sign: a nibble. A group is
//
//   the biased exponents of those scales [PANEL]; those of the factors that fit its columns to DOT_I16 [PANEL];
//   for each LINE_ROWS rows: low bytes of the first 4 rows [4 * PANEL]; of the others [4 * PANEL]; nibbles [4 * PANEL]
//
// where the first 4 rows have the low nibbles. A weight below 2^-13 is stored as 0, and listed as an exception. After the
// panels of all matrices comes a uint32 for each panel, and one more: its first exception. Then, at a multiple of 8
// bytes, come the exceptions.
#ifndef KVPASS_BF12_H
#define KVPASS_BF12_H

#include "kernels.h"

#define BF12_HEADER (2 * PANEL)
#define BF12_PLANE (4 * PANEL)
#define BF12_LINE (3 * BF12_PLANE)
#define BF12_HIGH_BASE 0x38  // plus a nibble's low 3 bits, unless they are 0

// By the Cauchy-Schwarz inequality, no sum of products overflows int32 if the L2 norms of a group of weights and of its
// inputs are at most these, before rounding.
#define WEIGHT_NORM 32700
#define INPUT_NORM 65000

struct exception {
  uint32_t place;  // (group * CHUNK_ROWS + row) * PANEL + column
  float weight;
};

// In a plane. Interleaving the bytes of each 16 then gives words with two rows of a column, in vectors of any width.
static inline int bf12_place(int row, int column) { return column / 4 * 16 + row % 4 / 2 * 8 + column % 4 * 2 + row % 2; }

static inline int64_t bf12_index_bytes(int64_t panels) { return (panels + 2) / 2 * 8; }

#endif
