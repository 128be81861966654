// What the two attention kernels share. A block reads one KV head, once for up to `block_heads` of its queries.
#pragma once

#include "heads.cuh"

constexpr float LOWEST = -3.4028234663852886e38f;

// The rows that a token attends to.
struct Span {
  u32 first, end;
  INLINE bool has(u32 row) const { return first <= row && row < end; }
};

// Of a softmax so far: the highest score, and the sum of exp(score - row_max).
struct Softmax {
  float row_max = LOWEST, exp_sum = 0;
};

struct Attention : Heads {
  BUFFER(const u64, head_map);
  OPTIONAL_BUFFER(const float, slopes);
  OPTIONAL_BUFFER(const float, sinks);
  BUFFER(float, out);
  OPTIONAL_BUFFER(float, lse);
  ARGUMENT(tokens);
  CONSTANT(window);
  CONSTANT(chunked);
  CONSTANT(block_heads);
  CONSTANT(head_blocks);  // for each KV head
  FLOAT_CONSTANT(scale);
  FLOAT_CONSTANT(soft_cap);

  INLINE u32 rows_before(u32 index) const { return (index + token_parts - 1 - token_part) / token_parts; }

  INLINE Span span_of(const Sequence &sequence, u32 index) const {
    if (!sequence.is_in_cache || index >= sequence.context) return {0, 0};
    const u32 seen = !window ? index + 1 : chunked ? index % max(window, 1u) + 1 : min(window, index + 1);
    return {rows_before(index + 1 - seen), rows_before(index + 1)};
  }

  INLINE float score(float product, u32 head, u32 index, u32 row) const {
    float value = product * scale;
    if (soft_cap != 0) value = tanhf(value / soft_cap) * soft_cap;
    return has_slopes ? value - __ldg(slopes + head) * (index - (row * token_parts + token_part)) : value;
  }

  // Adds any sink, and gives the factor from weighted sums to the result. One lane also stores the log-sum-exp.
  INLINE float normaliser(Softmax softmax, u32 token, u32 head, bool stores) const {
    float row_max = softmax.row_max, exp_sum = softmax.exp_sum, decay = 1;
    if (has_sinks) {
      const float sink = __ldg(sinks + head);
      row_max = max(row_max, sink), decay = __expf(softmax.row_max - row_max), exp_sum = exp_sum * decay + __expf(sink - row_max);
    }
    if (exp_sum == 0) exp_sum = 1;  // the token sees nothing
    if (has_lse && stores) lse[token * query_heads + head] = row_max + logf(exp_sum);
    return decay / exp_sum;
  }

  INLINE float *out_of(u32 token, u32 head) const { return out + ((u64)token * query_heads + head) * value_width; }
};

// The block's query heads, by blockIdx.y. A device's KV heads may have unequal numbers of them.
struct Queries {
  u32 kv_head, first = 0, count;

  INLINE explicit Queries(const Attention &p) : kv_head(blockIdx.y / p.head_blocks) {
    u32 end = 0;
    ROLLED for (u32 start = 0; start < p.query_heads; start += WARP) {
      const u32 mapped = start + lane() < p.query_heads ? __ldg(p.head_map + start + lane()) : ~0u;
      first += __popc(__ballot_sync(ALL_LANES, mapped < kv_head)), end += __popc(__ballot_sync(ALL_LANES, mapped <= kv_head));
    }
    first = min(first + blockIdx.y % p.head_blocks * p.block_heads, end), count = min(end - first, p.block_heads);
  }
};
