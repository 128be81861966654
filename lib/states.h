// What the recurrent kernels share: a call's runs of tokens, and the pages that those read and write.
#ifndef KVPASS_STATES_H
#define KVPASS_STATES_H

#include "simd.h"

// Consecutive tokens of one sequence. It ends at the next snapshot.
struct run {
  int64_t first, end;
  const float *from;  // null for zeros
  float *to;          // null if the tokens have no page
  float *snapshot;    // a second place for the last state, or null
};

INLINE float *state_page(const struct states *op, int64_t page, int64_t page_floats) {
  return (uint64_t)page < (uint64_t)op->table[TABLE_PAGE_COUNTS + op->pool] ? op->state + page * page_floats : 0;
}

static inline struct run run_from(const struct states *op, int64_t token, int64_t page_floats) {
  struct run run = {.first = token, .end = token + 1};
  int64_t slot = op->slots[token], index = op->indices[token], context = op->table[TABLE_CONTEXT];
  if ((uint64_t)slot >= (uint64_t)op->table[TABLE_SLOTS] || (uint64_t)index >= (uint64_t)context) return run;
  const int32_t *entries = op->table + TABLE_PAGE_COUNTS + op->pools + (slot * op->pools + op->pool) * op->table[TABLE_STRIDE];
  run.from = run.to = state_page(op, entries[0], page_floats);
  int64_t limit = context;
  float *at_limit = 0;
  for (const int32_t *pair = entries + 1; pair < entries + 1 + 2 * STATE_SNAPSHOTS && pair[0]; pair += 2) {
    float *page = state_page(op, pair[1], page_floats);
    if (page && pair[0] == index) run.from = page;
    if (page && pair[0] > index && pair[0] <= limit) limit = pair[0], at_limit = page;
  }
  if (!index) run.from = 0;
  for (index++; index < limit && run.end < op->work.tokens; index++, run.end++) {
    if (op->slots[run.end] != slot || op->indices[run.end] != index) break;
  }
  if (index == limit) run.snapshot = at_limit;
  return run;
}

// Copies `count` floats of each row, or without `from` clears them.
static inline void copy_rows(float *to, int64_t to_stride, const float *from, int64_t from_stride, int64_t rows, int64_t count) {
  for (int64_t row = 0; row < rows; row++) {
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES) store(to + row * to_stride + at, from ? load(from + row * from_stride + at) : splat(0));
    for (; at < count; at++) to[row * to_stride + at] = from ? from[row * from_stride + at] : 0;
  }
}

// The first `count` lanes.
INLINE vec load_some(const float *from, int64_t count) {
  if (count >= LANES) return load(from);
  vec value = {0};
  for (int lane = 0; lane < count; lane++) value[lane] = from[lane];
  return value;
}

INLINE void store_some(float *to, vec value, int64_t count) {
  if (count >= LANES) store(to, value);
  else for (int lane = 0; lane < count; lane++) to[lane] = value[lane];
}

#endif
