// What the kernels of the cache share: a token's heads, and its sequence's pages. ../kernels.h gives their layout.
// The caches here are f32, f16 or bf16, and not latent.
#pragma once

#include "block.cuh"
#include "halves.cuh"
#include "memory.cuh"

enum table_field { TABLE_SLOTS, TABLE_CONTEXT, TABLE_STRIDE, TABLE_PAGE_COUNTS };

struct Heads {
  BUFFER(const float, qkv);
  OPTIONAL_BUFFER(const float, norm_weights);
  BUFFER(const float, cos);
  BUFFER(const float, sin);
  BUFFER(const u64, slots);
  BUFFER(const u64, indices);
  BUFFER(const u32, table);
  BUFFER(char, cache);
  BUFFER(u32, partials);  // it starts with PART_SLOTS counters for each query head
  CONSTANT(query_heads);
  CONSTANT(kv_heads);
  CONSTANT(key_width);
  CONSTANT(value_width);
  CONSTANT(rotary_start);
  CONSTANT(rotary_width);
  CONSTANT(interleaved);
  CONSTANT(norms_last);
  CONSTANT(has_value_norm);
  CONSTANT(queries_only);
  CONSTANT(cache_type);
  CONSTANT(pool);
  CONSTANT(pools);
  CONSTANT(page_rows);
  CONSTANT(token_part);
  CONSTANT(token_parts);
  CONSTANT(warps);
  FLOAT_CONSTANT(epsilon);

  const u32 element_bytes = cache_type == F32 ? 4 : 2;

  // In bytes from the start of a head's part of the page that has the row.
  INLINE u32 key_at(u32 row, u32 column) const {
    return (row % page_rows / PANEL * PANEL * key_width + column * PANEL + row % PANEL) * element_bytes;
  }
  INLINE u32 value_at(u32 row, u32 column) const {
    const u32 before = column / PANEL * PANEL, columns = min(value_width - before, PANEL);
    return ((key_width + before) * page_rows + row % page_rows * columns + column % PANEL) * element_bytes;
  }
};

// A token's sequence. A row is a token that this device holds.
class Sequence {
  const Heads &p;
  const u32 *pages;
  u32 page_count;

public:
  u32 index, context;
  bool is_in_cache;

  INLINE Sequence(const Heads &p, u32 token) : p(p) {
    const u64 slot = __ldg(p.slots + token), whole_index = __ldg(p.indices + token);
    context = __ldg(p.table + TABLE_CONTEXT), page_count = __ldg(p.table + TABLE_PAGE_COUNTS + p.pool);
    is_in_cache = slot < __ldg(p.table + TABLE_SLOTS) && whole_index < context;
    index = whole_index;
    pages = p.table + TABLE_PAGE_COUNTS + p.pools + (slot * p.pools + p.pool) * __ldg(p.table + TABLE_STRIDE);
  }

  INLINE u32 page_of(u32 row) const { return __ldg(pages + row / p.page_rows); }
  INLINE bool has_page(u32 row) const { return page_of(row) < page_count; }
  INLINE char *head_in_page(u32 row, u32 kv_head) const {
    const u64 head = (u64)(has_page(row) ? page_of(row) : 0) * p.kv_heads + kv_head;
    return p.cache + head * (p.page_rows * (p.key_width + p.value_width) * p.element_bytes);
  }
};

enum head_kind { QUERY, KEY, VALUE };

// One head of a token, normalised and rotated. Each TEAM lanes make one together, and the whole warp at once.
template <head_kind KIND, u32 TEAM> class Head {
  const Heads &p;
  const u32 token, width = KIND == VALUE ? p.value_width : p.key_width;
  const bool has_norm = KIND == VALUE ? p.has_value_norm : p.has_norm_weights;
  const float *source;
  float factor = 1;

  INLINE float normalised(float value, u32 at) const { return value * factor * __ldg(p.norm_weights + KIND * p.key_width + at); }
  INLINE float before_rotation(u32 at) const { return has_norm && !p.norms_last ? normalised(__ldg(source + at), at) : __ldg(source + at); }

  INLINE float rotated(u32 at) const {
    const u32 inside = at - p.rotary_start, half = p.rotary_width / 2;
    if (KIND == VALUE || inside >= p.rotary_width) return before_rotation(at);
    const u32 partner = p.interleaved ? inside ^ 1 : inside < half ? inside + half : inside - half;
    const float other = before_rotation(partner + p.rotary_start);
    const u32 angle = token * p.rotary_width + inside;
    return before_rotation(at) * __ldg(p.cos + angle) + (inside < partner ? -other : other) * __ldg(p.sin + angle);
  }

public:
  INLINE Head(const Heads &p, u32 token, u32 number) : p(p), token(token) {
    const u32 queries = p.query_heads * p.key_width, keys = p.kv_heads * p.key_width;
    const u32 row_floats = queries + (p.queries_only ? 0 : keys + p.kv_heads * p.value_width);
    source = p.qkv + (u64)token * row_floats + (KIND == QUERY ? 0 : KIND == KEY ? queries : queries + keys) + number * width;
    if (!has_norm) return;
    float squares = 0;
    for (u32 at = threadIdx.x % TEAM; at < width; at += TEAM) {
      const float value = p.norms_last ? rotated(at) : __ldg(source + at);
      squares += value * value;
    }
    factor = rsqrtf(reduce_lanes<Sum, TEAM>(squares) / width + p.epsilon);
  }

  INLINE float operator[](u32 at) const { return has_norm && p.norms_last ? normalised(rotated(at), at) : rotated(at); }
};
