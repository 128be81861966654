// Stores the new keys and values. A block takes one KV head of one token: a warp for the key, and one for the value.
#include "heads.cuh"

// An overflow is stored as a NaN: a soft cap, or a score of -inf, would hide an infinite key.
INLINE void store_element(char *to, float value, u32 type) {
  const u32 narrow = type == BF16 ? Bf16::pack(value, 0) : Fp16::pack(value, 0);
  const bool is_held = isfinite(type == F32 ? value : widen(narrow, type).x);
  if (type == F32) *(u32 *)to = is_held ? __float_as_uint(value) : 0x7FC00000;
  else *(unsigned short *)to = is_held ? narrow : 0x7FFF;
}

KERNEL write_cache() {
  const Heads p;
  const u32 token = blockIdx.x, kv_head = blockIdx.y;
  if (token == 0)
    ROLLED for (u32 at = kv_head * blockDim.x + threadIdx.x; at < p.query_heads * PART_SLOTS; at += p.kv_heads * blockDim.x) p.partials[at] = 0;

  const Sequence sequence(p, token);
  const u32 row = sequence.index / p.token_parts;
  if (!sequence.is_in_cache || sequence.index % p.token_parts != p.token_part || !sequence.has_page(row)) return;
  char *head = sequence.head_in_page(row, kv_head);
  if (warp() == 0) {
    const Head<KEY, WARP> key(p, token, kv_head);
    for (u32 at = lane(); at < p.key_width; at += WARP) store_element(head + p.key_at(row, at), key[at], p.cache_type);
  } else {
    const Head<VALUE, WARP> value(p, token, kv_head);
    for (u32 at = lane(); at < p.value_width; at += WARP) store_element(head + p.value_at(row, at), value[at], p.cache_type);
  }
}
