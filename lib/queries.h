// The queries that one piece of attention's work takes, and what they see.
#ifndef KVPASS_QUERIES_H
#define KVPASS_QUERIES_H

#include <float.h>

#include "heads.h"
#include "ranges.h"
#include "softmax.h"

// Queries [first, first + rows) of those that share a KV head, which are numbered token by token. All are of one run.
struct queries {
  int64_t kv_head, first_head, heads, first, rows;
};

// Steps through queries without dividing.
struct cursor {
  int64_t token, head;
};

INLINE struct cursor first_of(const struct queries *queries) {
  return (struct cursor){queries->first / queries->heads, queries->first_head + queries->first % queries->heads};
}

INLINE void advance(struct cursor *at, const struct queries *queries) {
  if (++at->head == queries->first_head + queries->heads) at->head = queries->first_head, at->token++;
}

// The cache rows that a token sees.
INLINE struct range rows_seen(const struct attention *attention, int64_t token) {
  const struct heads *op = &attention->heads;
  if (!is_in_cache(op, token)) return (struct range){0, 0};
  int64_t after = op->indices[token] + 1;
  int64_t seen = attention->chunked ? (after - 1) % attention->window + 1 : attention->window;
  return (struct range){seen ? held_before(op, after - seen) : 0, held_before(op, after)};
}

INLINE struct range union_of(struct range a, struct range b) { return (struct range){min(a.first, b.first), max(a.end, b.end)}; }
#define NO_ROWS ((struct range){INT64_MAX, 0})

INLINE struct softmax first_softmax(const struct attention *attention, struct cursor at, struct range seen, int takes_sinks) {
  const struct heads *op = &attention->heads;
  struct softmax softmax = {.first = seen.first, .end = seen.end, .row_max = -FLT_MAX};
  if (!is_in_cache(op, at.token)) return softmax;
  if (attention->sinks && takes_sinks) softmax.row_max = attention->sinks[at.head], softmax.total = 1;
  if (attention->slopes) {
    softmax.slope = attention->slopes[at.head] * op->token_parts;
    softmax.past_end = (float)((op->indices[at.token] - op->token_part) % op->token_parts) / op->token_parts;
  }
  return softmax;
}

INLINE float *output_of(const struct attention *attention, struct cursor at) {
  return attention->out + (at.token * attention->heads.query_heads + at.head) * attention->heads.value_width;
}

// `sums` may be the output itself.
static inline void write_output(const struct attention *attention, struct cursor query, const float *sums, float row_max, float total) {
  int64_t width = attention->heads.value_width, at = 0;
  float factor = total == 0 ? 0 : 1 / total, *out = output_of(attention, query);
  for (; at + LANES <= width; at += LANES) store(out + at, load(sums + at) * factor);
  for (; at < width; at++) out[at] = sums[at] * factor;
  if (attention->lse) attention->lse[query.token * attention->heads.query_heads + query.head] = total == 0 ? -FLT_MAX : row_max + log_of(total);
}

// In f32, over one of `parts` parts of the rows that the queries see. They fill up to MAX_TILES tiles, side by side.
#define MAX_TILES 4
INLINE int64_t tile_width(const struct heads *op) { return round_up(max(op->key_width, op->value_width), PANEL); }
void attend_f32(const struct attention *attention, const struct queries *queries, int64_t part, int64_t parts);

// In DOT_I16, for up to I16_QUERIES queries, and heads whose widths are multiples of PANEL up to I16_WIDTH.
#define I16_QUERIES 96
#define I16_WIDTH 128
void attend_i16(const struct attention *attention, const struct queries *queries);

#endif
