// Attention's two products, over a span of one KV head's cached tokens. Operands and results are rows at TILE_STRIDE.
#ifndef KVPASS_SPANS_H
#define KVPASS_SPANS_H

#include "heads.h"
#include "tile.h"

#define SPAN 256

struct span {
  int64_t slot, kv_head;
  int64_t start, count;  // the sequence's rows; scores start with a block
};

INLINE int64_t page_read(const struct heads *op, const struct span *span, int64_t row) {
  return max(page_of(op, span->slot, row), 0);
}

INLINE const char *block_at(const struct heads *op, const struct span *span, int64_t row) {
  return keys_of(op, page_read(op, span, row), span->kv_head) + key_place(op, row & -PANEL, 0) * size_of(op->cache_type);
}

INLINE const char *values_at(const struct heads *op, const struct span *span, int64_t row) {
  return values_of(op, page_read(op, span, row), span->kv_head) + value_place(op, row, 0) * size_of(op->cache_type);
}

// scores = queries x keys
void score_span(const struct heads *op, const struct span *span, int64_t rows, const float *queries, float *scores);

// outputs += weights x values
void add_span(const struct heads *op, const struct span *span, int64_t rows, float *weights, float *outputs);

#endif
