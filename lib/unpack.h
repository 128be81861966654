// A chunk of one panel, in the form that its dot product takes. It stays in the L1 cache for a whole run of rows.
#ifndef KVPASS_UNPACK_H
#define KVPASS_UNPACK_H

#include "matrix.h"

#define STRIPS (VECTORS / 2)  // a tile takes two vectors of columns at a time

// How DOT_I8 takes the codes' bias and zeros out of a total, with what pack_inputs.h calls its inputs' sum.
enum correction { BY_SUM, BY_ZEROS, FROM_START };

struct unpacked {
  uvec words[STRIPS][CHUNK_ROWS][2];  // a word has a column's weights for 1, 2 or 4 rows
  vec scales[CHUNK_GROUPS][VECTORS], zeros[CHUNK_ROWS / INT8_GROUP][VECTORS];  // DOT_F32 has neither, and DOT_I16 no zeros
  int64_t groups, group_rows;
  enum correction correction;
};

// It also prefetches half a chunk's bytes from `ahead` on.
void unpack_chunk(const struct matrix *matrix, enum dot_kind dot, int64_t panel, int64_t chunk, const char *ahead, struct unpacked *to);

#endif
