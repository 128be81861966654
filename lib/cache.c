// Stores new keys and values in the cache.
#include "heads.h"
#include "shares.h"

// Turns a key or value into its stored columns, as whole numbers. A scale is rounded up, so that no code overflows.
static const float *quantise_head(const float *head, int64_t width, float *to) {
  const float rounder = 0x1.8p23f;
  for (int64_t first = 0; first < width; first += PANEL) {
    int64_t end = min(first + PANEL, width), peak = 0;
    for (int64_t at = first; at < end; at++) peak = max(peak, bits_of(head[at]) & 0x7fffffff);  // a NaN wins
    uint32_t scale = min((bits_of(float_of(peak) / INT8_MAX) + 0xffff) >> 16, 0x7fc0);
    int is_usable = scale >= 0x0100 && scale < 0x7f80;
    float inverse = is_usable ? 1 / float_of(scale << 16) : 0;
    for (int64_t at = first; at < end; at++) to[at] = is_usable ? head[at] * inverse + rounder - rounder : 0;
    to[width + first / PANEL * 2] = (int8_t)scale;
    to[width + first / PANEL * 2 + 1] = (int8_t)(scale >> 8);
  }
  return to;
}

static void store_elements(enum element type, char *to, int64_t first, int64_t stride, const float *from, int64_t count) {
  EACH(known, INT8 + 1) {
    for (int64_t at = 0; known == (int)type && at < count; at++) store_element(known, to, first + at * stride, from[at]);
  }
}

void kvpass_write_cache(HEAD_BUFFERS, WORK, HEAD_CONSTANTS, float epsilon) {
  const struct heads op = HEADS;
  for (int64_t head = 0; parts > 1 && workgroup == 0 && head < query_heads; head++) DATA(int32_t, partials)[head] = 0;
  struct share own = share_of(kv_heads * tokens, workgroup, workgroups);
  for (int64_t item = own.first; item < own.end; item++) {
    int64_t kv_head = item % kv_heads, token = item / kv_heads;
    if (!is_in_cache(&op, token) || op.indices[token] % token_parts != token_part) continue;
    int64_t row = op.indices[token] / token_parts % capacity;
    float prepared[MAX_HEAD_WIDTH], quantised[2 * MAX_HEAD_WIDTH];
    prepare_head(&op, token, query_heads + kv_head, 1, prepared);
    const float *key = cache_type == INT8 ? quantise_head(prepared, key_width, quantised) : prepared;
    char *keys = keys_of(&op, op.slots[token], kv_head), *values = values_of(&op, op.slots[token], kv_head);
    store_elements(cache_type, keys, key_place(&op, row, 0), min(PANEL, capacity - row + row % PANEL), key, op.key_columns);
    if (latent) continue;
    const float *value = row_of(&op, token) + (query_heads + kv_heads) * key_width + kv_head * value_width;
    value = cache_type == INT8 ? quantise_head(value, value_width, quantised) : value;
    for (int64_t at = 0; at < op.value_columns; at += PANEL) {
      store_elements(cache_type, values, value_place(&op, row, at), 1, value + at, min(PANEL, op.value_columns - at));
    }
  }
}
