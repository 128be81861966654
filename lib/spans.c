#include "spans.h"

// multiply_tile for a panel that may have fewer than PANEL columns; the other sums are left undefined.
// Whole rows are read where they end before `limit`, and are otherwise padded in a copy.
static void multiply_clipped(const char *next, int64_t rows, const float *lhs, enum element type, const char *panel,
                             int64_t stride, int64_t depth, const char *limit, float *sums,
                             int accumulate) {
  int64_t row_bytes = PANEL * size_of(type);
  if (panel + (depth - 1) * stride + row_bytes <= limit) {
    multiply_tile(next, rows, lhs, type, panel, stride, depth, sums, accumulate);
    return;
  }
  for (int64_t at = 0; at < depth; at++, panel += stride) {
    float padded[PANEL] ALIGNED;
    for (int64_t byte = 0; byte < row_bytes; byte++) {
      ((char *)padded)[byte] = byte < limit - panel ? panel[byte] : 0;
    }
    multiply_tile(next, rows, lhs + at, type, (char *)padded, 0, 1, sums, accumulate || at);
  }
}

// The scales that go with a column of `count` INT8 keys from `row` on, all in one block.
INLINE vec key_scales(const struct heads *op, const char *keys, int64_t row, int64_t column, int64_t count) {
  uvec bytes[2];
  EACH(byte, 2) {
    const char *from = keys + key_place(op, row, op->key_width + column / PANEL * 2 + byte);
    bytes[byte] = (uvec)__builtin_convertvector(load_first(INT8, from, count), ivec);
  }
  return (vec)(bytes[0] << 24 >> 8 | bytes[1] << 24);
}

// scores = queries x the block of keys from row `block` on.
static void score_block(const struct heads *op, const char *keys, int64_t block, int64_t rows, const float *queries,
                        float *scores, const char *next) {
  int64_t size = size_of(op->cache_type);
  if (op->cache_type != INT8) {
    multiply_tile(next, rows, queries, op->cache_type, keys + key_place(op, block, 0) * size, PANEL * size,
                  op->key_width, scores, 0);
    return;
  }
  float *unscaled = scores + SPAN;  // a tile's row is longer than a span
  for (int64_t first = 0; first < op->key_width; first += PANEL) {
    multiply_tile(next + first * PANEL, rows, queries + first, INT8, keys + key_place(op, block, first), PANEL,
                  min(PANEL, op->key_width - first), unscaled, 0);
    for (int64_t at = 0; at < PANEL; at += LANES) {
      vec scales = key_scales(op, keys, block + at, first, LANES);
      for (int64_t own = at; own < rows * TILE_STRIDE; own += TILE_STRIDE) {
        store(scores + own, load(unscaled + own) * scales + (first ? load(scores + own) : splat(0)));
      }
    }
  }
}

// outputs += weights x `count` values from row `start` on, all in one page.
static void add_values(const struct heads *op, const char *values, int64_t start, int64_t count, const char *limit,
                       int64_t rows, float *weights, float *outputs, const char *next) {
  int64_t size = size_of(op->cache_type);
  float *scaled = op->cache_type == INT8 ? weights + SPAN : weights;
  for (int64_t column = 0; column < op->value_width; column += PANEL) {
    if (op->cache_type == INT8) {
      float scales[SPAN] ALIGNED;
      int64_t low = op->value_width + column / PANEL * 2;
      for (int64_t at = 0; at < round_up(count, LANES); at++) {
        const uint8_t *bytes = (const uint8_t *)values;
        scales[at] = at < count ? float_of((uint32_t)bytes[value_place(op, start + at, low)] << 16 |
                                           (uint32_t)bytes[value_place(op, start + at, low + 1)] << 24) : 0;
      }
      for (int64_t own = 0; own < rows * TILE_STRIDE; own += TILE_STRIDE) {
        for (int64_t at = 0; at < count; at += LANES) store(scaled + own + at, load(weights + own + at) * load(scales + at));
      }
    }
    const char *after = column + PANEL < op->value_width ? values + value_place(op, start, column + PANEL) * size : next;
    multiply_clipped(after, rows, scaled, op->cache_type, values + value_place(op, start, column) * size,
                     min(PANEL, op->value_columns - column) * size, count, limit, outputs + column, 1);
  }
}

// outputs += weights x values, where the values are the first columns of `count` keys from row `start` on, in one page.
// Keys are stored a column at a time, so these sums run along the lanes.
static void add_latent_values(const struct heads *op, const char *keys, int64_t start, int64_t count, int64_t rows,
                              const float *weights, float *outputs) {
  int64_t before = start % LANES;  // a vector must not cross a block's end
  start -= before, count += before, weights -= before;
  int64_t size = size_of(op->cache_type), padded = round_up(count, LANES);
  for (int64_t column = 0; column < op->value_width; column++) {
    float values[SPAN] ALIGNED;
    for (int64_t at = 0; at < count; at += LANES) {
      vec stored = load_first(op->cache_type, keys + key_place(op, start + at, column) * size, min(LANES, count - at));
      if (op->cache_type == INT8) stored *= key_scales(op, keys, start + at, column, min(LANES, count - at));
      store(values + at, stored);
    }
    for (int64_t at = 0; at < before; at++) values[at] = 0;
    for (int64_t row = 0; row < rows; row++) {
      vec sums = {0};
      for (int64_t at = 0; at < padded; at += LANES) sums += load(weights + row * TILE_STRIDE + at) * load(values + at);
      outputs[row * TILE_STRIDE + column] += sum_lanes(sums);
    }
  }
}

// Pages are scattered, so each product prefetches what the next one reads: a span's keys, its values, the next span's keys.
void score_span(const struct heads *op, const struct span *span, int64_t rows, const float *queries, float *scores) {
  for (int64_t at = 0, row = span->start; at < span->count; at += PANEL, row += PANEL) {
    const char *next = at + PANEL < span->count || op->latent ? block_at(op, span, row + PANEL) : values_at(op, span, span->start);
    score_block(op, keys_of(op, page_read(op, span, row), span->kv_head), row, rows, queries, scores + at, next);
  }
}

void add_span(const struct heads *op, const struct span *span, int64_t rows, float *weights, float *outputs) {
  const char *limit = keys_of(op, page_count(op), 0);
  for (int64_t at = 0, count; at < span->count; at += count) {
    int64_t row = span->start + at, page = page_read(op, span, row);
    count = min(span->count - at, op->page_rows - row_in_page(op, row));
    if (op->latent) {
      add_latent_values(op, keys_of(op, page, span->kv_head), row, count, rows, weights + at, outputs);
    } else {
      const char *next = at + count < span->count ? values_at(op, span, row + count) : block_at(op, span, row + count);
      add_values(op, values_of(op, page, span->kv_head), row, count, limit, rows, weights + at, outputs, next);
    }
  }
}
