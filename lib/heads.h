// What the two attention kernels share: where a head is in `qkv` and in the cache, and its norm and rotation.
#ifndef KVPASS_HEADS_H
#define KVPASS_HEADS_H

#include "functions.h"

INLINE const float *row_of(const struct heads *op, int64_t token) {
  if (op->queries_only) return op->qkv + token * op->query_heads * op->key_width;
  return op->qkv + token * ((op->query_heads + op->kv_heads) * op->key_width + (op->latent ? 0 : op->kv_heads * op->value_width));
}

INLINE int64_t page_count(const struct heads *op) { return op->table[TABLE_PAGE_COUNTS + op->pool]; }

// The page that has a sequence's row, or -1.
INLINE int64_t page_of(const struct heads *op, int64_t slot, int64_t row) {
  int64_t stride = op->table[TABLE_STRIDE], number = row >> __builtin_ctzll(op->page_rows);
  if (number >= stride) return -1;
  int64_t page = op->table[TABLE_PAGE_COUNTS + op->pools + (slot * op->pools + op->pool) * stride + number];
  return (uint64_t)page < (uint64_t)page_count(op) ? page : -1;
}

INLINE int64_t row_in_page(const struct heads *op, int64_t row) { return row & (op->page_rows - 1); }

INLINE char *keys_of(const struct heads *op, int64_t page, int64_t kv_head) {
  int64_t head_elements = op->page_rows * (op->key_columns + op->value_columns);
  return op->cache + (page * op->kv_heads + kv_head) * head_elements * size_of(op->cache_type);
}

INLINE char *values_of(const struct heads *op, int64_t page, int64_t kv_head) {
  return keys_of(op, page, kv_head) + op->page_rows * op->key_columns * size_of(op->cache_type);
}

// Where an element of a sequence's row is among its page's keys, and among its values.
INLINE int64_t key_place(const struct heads *op, int64_t row, int64_t column) {
  return (row_in_page(op, row) & -PANEL) * op->key_columns + column * PANEL + (row & (PANEL - 1));
}

INLINE int64_t value_place(const struct heads *op, int64_t row, int64_t column) {
  int64_t panel = column - column % PANEL;
  return panel * op->page_rows + row_in_page(op, row) * min(PANEL, op->value_columns - panel) + column % PANEL;
}

INLINE int is_in_cache(const struct heads *op, int64_t token) {
  return (uint64_t)op->slots[token] < (uint64_t)op->table[TABLE_SLOTS] &&
         (uint64_t)op->indices[token] < (uint64_t)op->table[TABLE_CONTEXT];
}

// The most parts that split-KV may divide a query's keys into.
INLINE int64_t most_parts(const struct heads *op) { return op->partials ? max(min(KEY_PARTS, PART_SLOTS / op->work.tokens), 1) : 1; }

// How many of the tokens before `index` are this cache's.
INLINE int64_t held_before(const struct heads *op, int64_t index) {
  return ceil_div(max(index - op->token_part, 0), op->token_parts);
}

// `to` may be `from`.
INLINE void normalise_head(const float *from, const float *weights, int64_t width, float epsilon, float scale, float *to) {
  int64_t at = 0;
  scale *= inverse_deviation(from, width, 0, epsilon);
  for (; at + LANES <= width; at += LANES) store(to + at, load(from + at) * load(weights + at) * scale);
  for (; at < width; at++) to[at] = from[at] * weights[at] * scale;
}

INLINE void rotate_halves(const float *from, const float *cos, const float *sin, int64_t half, float scale, float *to) {
  int64_t at = 0;
  for (; at + LANES <= half; at += LANES) {
    vec low = load(from + at) * scale, high = load(from + half + at) * scale;
    store(to + at, low * load(cos + at) - high * load(sin + at));
    store(to + half + at, high * load(cos + half + at) + low * load(sin + half + at));
  }
  for (; at < half; at++) {
    float low = from[at] * scale, high = from[half + at] * scale;
    to[at] = low * cos[at] - high * sin[at];
    to[half + at] = high * cos[half + at] + low * sin[half + at];
  }
}

INLINE void rotate_neighbours(const float *from, const float *cos, const float *sin, int64_t width, float scale, float *to) {
  int64_t at = 0;
  for (; at + LANES <= width; at += LANES) {
    vec own = load(from + at) * scale, partner = own, sign = own;
    EACH(lane, LANES) partner[lane] = own[lane ^ 1], sign[lane] = lane % 2 ? 1 : -1;
    store(to + at, own * load(cos + at) + partner * sign * load(sin + at));
  }
  for (; at < width; at += 2) {
    float low = from[at] * scale, high = from[at + 1] * scale;
    to[at] = low * cos[at] - high * sin[at];
    to[at + 1] = high * cos[at + 1] + low * sin[at + 1];
  }
}

// Normalises, rotates and scales head `head` of a token; the key heads follow the query heads.
static inline void prepare_head(const struct heads *op, int64_t token, int64_t head, float scale, float *to) {
  int64_t width = op->key_width, start = op->rotary_start, rotated = op->rotary_width;
  const float *from = row_of(op, token) + head * width;
  const float *weights = op->norm_weights ? op->norm_weights + (head < op->query_heads ? 0 : width) : 0;
  if (weights && !op->norms_last) normalise_head(from, weights, width, op->epsilon, 1, to), from = to;
  float factor = op->norms_last ? 1 : scale;
  const float *cos = op->cos + token * rotated, *sin = op->sin + token * rotated;
  if (op->interleaved) {
    rotate_neighbours(from + start, cos, sin, rotated, factor, to + start);
  } else {
    rotate_halves(from + start, cos, sin, rotated / 2, factor, to + start);
  }
  for (int64_t at = 0; at < start; at++) to[at] = from[at] * factor;
  for (int64_t at = start + rotated; at < width; at++) to[at] = from[at] * factor;
  if (op->norms_last) normalise_head(to, weights, width, op->epsilon, scale, to);
}

#endif
