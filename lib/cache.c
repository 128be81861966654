// Stores new keys and values in the cache.
#include "heads.h"
#include "ranges.h"

#define TOKENS_AHEAD 4

// The least magnitudes that round to infinity.
#define F16_OVERFLOW 65520.0f
#define BF16_OVERFLOW 0x1.ffp127f

// Turns a key or value into its stored columns, as whole numbers. A scale is rounded up, so that no code overflows.
static const float *quantise_head(const float *head, int64_t width, float *to) {
  const float rounder = 0x1.8p23f;
  for (int64_t first = 0; first < width; first += PANEL) {
    int64_t end = min(first + PANEL, width), absmax = 0;
    for (int64_t at = first; at < end; at++) absmax = max(absmax, bits_of(head[at]) & 0x7fffffff);  // a NaN wins
    uint32_t scale = min((bits_of(float_of(absmax) / INT8_MAX) + 0xffff) >> 16, 0x7fc0);
    int is_usable = scale >= 0x0100 && scale < 0x7f80;
    float inverse = is_usable ? 1 / float_of(scale << 16) : 0;
    for (int64_t at = first; at < end; at++) to[at] = is_usable ? head[at] * inverse + rounder - rounder : 0;
    to[width + first / PANEL * 2] = (int8_t)scale;
    to[width + first / PANEL * 2 + 1] = (int8_t)(scale >> 8);
  }
  return to;
}

INLINE uint16_t round_to_bf16(float value) {
  uint32_t bits = bits_of(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A NaN propagates to every result that sees it. An infinite key would not: a soft cap, or a score of -inf, hides it.
INLINE float nan_on_overflow(float limit, float value) { return __builtin_fabsf(value) < limit ? value : __builtin_nanf(""); }

// to[first + at * stride] = from[at], or a NaN if that overflows
INLINE void store_elements(enum element type, char *to, int64_t first, int64_t stride, const float *from, int64_t count) {
  uint16_t *halves = (uint16_t *)to + (type == F16 || type == BF16 ? first : 0);
  for (int64_t at = 0; type == F32 && at < count; at++) ((float *)to)[first + at * stride] = nan_on_overflow(__builtin_inff(), from[at]);
  for (int64_t at = 0; type == INT8 && at < count; at++) ((int8_t *)to)[first + at * stride] = (int8_t)from[at];
  for (int64_t at = 0; type == BF16 && at < count; at++) halves[at * stride] = round_to_bf16(nan_on_overflow(BF16_OVERFLOW, from[at]));
  for (int64_t at = 0; type == F16 && at < count; at += LANES) {
    uint16_t rounded[LANES];
    vec values = load_first(F32, (const char *)(from + at), count - at);
    store_f16(rounded, select_lanes((uvec)(absolute(values) < F16_OVERFLOW), values, splat(__builtin_nanf(""))));
    if (at + LANES <= count) {
      EACH(lane, LANES) halves[(at + lane) * stride] = rounded[lane];
    } else {
      for (int64_t lane = 0; at + lane < count; lane++) halves[(at + lane) * stride] = rounded[lane];
    }
  }
}

// A token's row among those of its sequence, and the page for it, which is -1 if this cache has none.
struct cache_row {
  int64_t page, row;
};

INLINE struct cache_row cache_row_of(const struct heads *op, int64_t token) {
  if (!is_in_cache(op, token)) return (struct cache_row){-1, 0};
  int64_t row = op->indices[token];
  if (op->token_parts > 1) {  // the test spares two slow divisions
    if (row % op->token_parts != op->token_part) return (struct cache_row){-1, 0};
    row /= op->token_parts;
  }
  return (struct cache_row){page_of(op, op->slots[token], row), row};
}

INLINE const float *new_value(const struct heads *op, int64_t token, int64_t kv_head) {
  return row_of(op, token) + (op->query_heads + op->kv_heads) * op->key_width + kv_head * op->value_width;
}

// A key has an element in every cache line of its block. Without a prefetch, the stores would miss one at a time.
INLINE void prefetch_token(const struct heads *op, int64_t token, int64_t kv_head, int is_first) {
  struct cache_row to = cache_row_of(op, token);
  int64_t row = to.row, size = size_of(op->cache_type);
  if (to.page < 0) return;
  prefetch_bytes(row_of(op, token) + (op->query_heads + kv_head) * op->key_width, op->key_width * sizeof(float));
  if (!op->latent) prefetch_bytes(new_value(op, token, kv_head), op->value_width * sizeof(float));
  for (int64_t at = 0; at < op->value_columns; at += PANEL) {
    __builtin_prefetch(values_of(op, to.page, kv_head) + value_place(op, row, at) * size);
  }
  if (is_first || row % PANEL == 0 || op->slots[token] != op->slots[token - 1]) {
    prefetch_bytes(keys_of(op, to.page, kv_head) + key_place(op, row - row % PANEL, 0) * size, PANEL * op->key_columns * size);
  }
}

INLINE void write_token(const struct heads *op, int64_t token, int64_t kv_head) {
  struct cache_row to = cache_row_of(op, token);
  int64_t row = to.row;
  if (to.page < 0) return;
  enum element type = op->cache_type;
  float prepared[MAX_HEAD_WIDTH], quantised[2 * MAX_HEAD_WIDTH];
  prepare_head(op, token, op->query_heads + kv_head, 1, prepared);
  const float *key = type == INT8 ? quantise_head(prepared, op->key_width, quantised) : prepared;
  char *keys = keys_of(op, to.page, kv_head), *values = values_of(op, to.page, kv_head);
  store_elements(type, keys, key_place(op, row, 0), PANEL, key, op->key_columns);
  if (op->latent) return;
  const float *value = new_value(op, token, kv_head);
  if (op->has_value_norm) {
    normalise_head(value, op->norm_weights + 2 * op->key_width, op->value_width, op->epsilon, 1, prepared);
    value = prepared;
  }
  value = type == INT8 ? quantise_head(value, op->value_width, quantised) : value;
  for (int64_t at = 0; at < op->value_columns; at += PANEL) {
    store_elements(type, values, value_place(op, row, at), 1, value + at, min(PANEL, op->value_columns - at));
  }
}

// Head by head, so that a block of keys is filled by one core, while it is in L1.
void kvpass_write_cache(const struct heads *heads) {
  const struct heads op = *heads;  // a copy, which no store can change
  const int64_t tokens = op.work.tokens;
  if (op.work.workgroup == 0 && op.partials) {
    for (int64_t query = 0; query < PART_SLOTS * op.query_heads; query++) ((int32_t *)op.partials)[query] = 0;
  }
  struct range own = workgroup_range(op.kv_heads * tokens, op.work);
  for (int64_t item = own.first; item < own.end;) {
    int64_t kv_head = item / tokens, first = item % tokens, end = min(first + own.end - item, tokens);
    for (int64_t token = first, prefetched = first; token < end; token++, item++) {
      for (; prefetched < min(token + TOKENS_AHEAD, end); prefetched++) prefetch_token(&op, prefetched, kv_head, prefetched == first);
      write_token(&op, token, kv_head);
    }
  }
}
