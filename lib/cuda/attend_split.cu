// The attention of decoding, in f32. A token's keys are divided among up to gridDim.z blocks, and each warp takes PANEL
// of them at a time, with an online softmax. The block that ends last merges the others' parts, always in one order.
#include "attention.cuh"

constexpr u32 IN_FLIGHT = 8;  // a lane's loads

// Eight elements of the cache.
struct Stored {
  uint4 first, second;  // only f32 has the second

  INLINE void load(const char *from, u32 type, bool is_wanted) {
    first = load_once(from, is_wanted), second = load_once(from + 16, is_wanted && type == F32);
  }

  // sums[head][i] += factors[head] * element i
  INLINE void add_to(float (&sums)[BLOCK_HEADS][8], const float *factors, const Attention &p) const {
    float elements[8];
    UNROLLED for (u32 i = 0; i < 4; ++i) {
      const float2 both = widen(word_of(first, i), p.cache_type);
      const uint4 words = i < 2 ? first : second;
      elements[2 * i] = p.cache_type == F32 ? __uint_as_float(word_of(words, i % 2 * 2)) : both.x;
      elements[2 * i + 1] = p.cache_type == F32 ? __uint_as_float(word_of(words, i % 2 * 2 + 1)) : both.y;
    }
    UNROLLED for (u32 four = 0; four < BLOCK_HEADS; four += 4) {
      if (four >= p.block_heads) continue;
      const uint4 own = *(const uint4 *)(factors + four);
      UNROLLED for (u32 head = four; head < four + 4; ++head)
        if (head < p.block_heads)
          UNROLLED for (u32 i = 0; i < 8; ++i) sums[head][i] += __uint_as_float(word_of(own, head % 4)) * elements[i];
    }
  }
};

// Sums over the quads, of which quad i gets number i.
INLINE float transposed_sum(float (&values)[8]) {
  UNROLLED for (u32 half = 4; half; half /= 2) {
    const bool is_upper = quad() & half;
    UNROLLED for (u32 i = 0; i < half; ++i) {
      const float low = values[i], high = values[i + half];
      values[i] = (is_upper ? high : low) + __shfl_xor_sync(ALL_LANES, is_upper ? low : high, 4 * half);
    }
  }
  return values[0];
}

// For each head, the weighted sums and the softmax of several runs of keys: a block's warps, or a token's blocks.
template <bool IS_GLOBAL> struct Parts {
  float *sums;
  float2 *softmaxes;
  u32 heads, width;

  INLINE Parts(float *memory, u32 most, u32 heads, u32 width)
      : sums(memory), softmaxes((float2 *)(memory + most * heads * width)), heads(heads), width(width) {}

  INLINE float *sums_of(u32 part, u32 head) const { return sums + (part * heads + head) * width; }
  INLINE float2 &softmax_of(u32 part, u32 head) const { return softmaxes[part * heads + head]; }

  // Other blocks wrote these, so they must not come from this multiprocessor's L1 cache.
  template <class T> static INLINE T read(const T *from) { return IS_GLOBAL ? __ldcg(from) : *from; }

  // By a warp. Each lane gets eight columns.
  INLINE Softmax merge(u32 first, u32 count, u32 head, float (&merged)[8]) const {
    Softmax all;
    ROLLED for (u32 part = lane(); part < count; part += WARP) all.row_max = max(all.row_max, read(&softmax_of(first + part, head)).x);
    all.row_max = reduce_lanes<Max>(all.row_max);
    const u32 column = min(lane() * 8, width - 8);
    _Pragma("unroll 8") for (u32 part = first; part < first + count; ++part) {
      const float2 own = read(&softmax_of(part, head));
      const float decay = __expf(own.x - all.row_max);
      all.exp_sum += own.y * decay;
      UNROLLED for (u32 at = 0; at < 8; at += 4) {
        const float4 four = read((const float4 *)(sums_of(part, head) + column + at));
        merged[at] += four.x * decay, merged[at + 1] += four.y * decay, merged[at + 2] += four.z * decay, merged[at + 3] += four.w * decay;
      }
    }
    return all;
  }
};

INLINE void store_eight(float *row, u32 width, const float (&values)[8], float factor = 1) {
  if (lane() * 8 < width)
    UNROLLED for (u32 at = 0; at < 8; at += 4)
      *(float4 *)(row + lane() * 8 + at) = {values[at] * factor, values[at + 1] * factor, values[at + 2] * factor, values[at + 3] * factor};
}

KERNEL attend_split() {
  const Attention p;
  CONSTANT(row_lanes);  // that read one value: a power of two
  const u32 token = blockIdx.x;
  const Sequence sequence(p, token);
  const Queries queries(p);
  const Span span = p.span_of(sequence, sequence.index);
  const u32 start = span.first / PANEL * PANEL;
  const u32 parts = max(min(ceil_div(span.end - start, PANEL * p.warps), gridDim.z), 1u);
  if (!queries.count || blockIdx.z >= parts) return;

  u32 &arrivals = *(u32 *)shared_memory;
  float *query_columns = (float *)(shared_memory + 1);                     // [column][head]
  float *all_weights = query_columns + p.key_width * BLOCK_HEADS;          // [warp][key][head]
  float *weights = all_weights + warp() * PANEL * BLOCK_HEADS;
  const Parts<false> of_warps(all_weights + p.warps * PANEL * BLOCK_HEADS, p.warps, p.block_heads, p.value_width);

  // A block with fewer heads than it has room for repeats the last.
  auto head_at = [&](u32 head) { return queries.first + min(head, queries.count - 1); };
  ROLLED for (u32 head = warp(); head < ceil_div(p.block_heads, 4) * 4; head += p.warps) {
    const Head<QUERY, WARP> query(p, token, head_at(head));
    for (u32 at = lane(); at < p.key_width; at += WARP) query_columns[at * BLOCK_HEADS + head] = query[at];
  }
  __syncthreads();

  Softmax softmaxes[BLOCK_HEADS];  // with the sum over this lane's keys
  float sums[BLOCK_HEADS][8] = {};
  ROLLED for (u32 first = start + (blockIdx.z * p.warps + warp()) * PANEL; first < span.end; first += parts * p.warps * PANEL) {
    const char *page = sequence.head_in_page(first, queries.kv_head);
    Stored stored[IN_FLIGHT];

    // A lane takes eight keys, in every eighth column.
    float products[BLOCK_HEADS][8] = {};
    ROLLED for (u32 before = 0; before < p.key_width; before += 8 * IN_FLIGHT) {
      UNROLLED for (u32 i = 0; i < IN_FLIGHT; ++i) {
        const u32 column = before + 8 * i + quad();
        stored[i].load(page + p.key_at(first + 8 * in_quad(), column), p.cache_type, before + 8 * i < p.key_width);
      }
      UNROLLED for (u32 i = 0; i < IN_FLIGHT; ++i)
        if (p.key_width % (8 * IN_FLIGHT) == 0 || before + 8 * i < p.key_width)
          stored[i].add_to(products, query_columns + (before + 8 * i + quad()) * BLOCK_HEADS, p);
    }

    const u32 key = 8 * in_quad() + quad();
    const bool is_seen = span.has(first + key);
    float own_weights[BLOCK_HEADS] = {};
    UNROLLED for (u32 head = 0; head < BLOCK_HEADS; ++head) {
      if (head >= p.block_heads) continue;
      Softmax &softmax = softmaxes[head];
      const float score = p.score(transposed_sum(products[head]), head_at(head), sequence.index, first + key);
      const float row_max = max(softmax.row_max, reduce_lanes<Max>(is_seen ? score : LOWEST)), decay = __expf(softmax.row_max - row_max);
      own_weights[head] = is_seen ? __expf(score - row_max) : 0;
      softmax = {row_max, softmax.exp_sum * decay + own_weights[head]};
      UNROLLED for (float &sum : sums[head]) sum *= decay;
    }
    __syncwarp();
    UNROLLED for (u32 at = 0; at < BLOCK_HEADS; at += 4)
      *(float4 *)(weights + key * BLOCK_HEADS + at) = {own_weights[at], own_weights[at + 1], own_weights[at + 2], own_weights[at + 3]};
    __syncwarp();

    // A lane takes eight columns of some values. Those that are not seen may be anything, so they are not read.
    const u32 column = lane() % row_lanes * 8;
    ROLLED for (u32 before = 0; before < row_lanes; before += IN_FLIGHT) {
      auto key_of = [&](u32 i) { return (before + i) * (WARP / row_lanes) + lane() / row_lanes; };
      UNROLLED for (u32 i = 0; i < IN_FLIGHT; ++i) {
        const u32 row = first + key_of(i);
        stored[i].load(page + p.value_at(row, column), p.cache_type, i < row_lanes && column < p.value_width && span.has(row));
      }
      UNROLLED for (u32 i = 0; i < IN_FLIGHT; ++i)
        if (i < row_lanes) stored[i].add_to(sums, weights + key_of(i) * BLOCK_HEADS, p);
    }
  }

  UNROLLED for (u32 head = 0; head < BLOCK_HEADS; ++head) {
    if (head >= p.block_heads) continue;
    ROLLED for (u32 step = WARP / 2; step >= row_lanes; step /= 2)
      UNROLLED for (float &sum : sums[head]) sum += __shfl_xor_sync(ALL_LANES, sum, step);
    store_eight(of_warps.sums_of(warp(), head), p.value_width, sums[head]);
    const float exp_sum = reduce_lanes<Sum>(softmaxes[head].exp_sum);
    if (lane() == 0) of_warps.softmax_of(warp(), head) = {softmaxes[head].row_max, exp_sum};
  }
  __syncthreads();

  const Parts<true> of_blocks((float *)p.partials + p.query_heads * PART_SLOTS, PART_SLOTS, p.query_heads, p.value_width);
  const u32 first_part = token * gridDim.z;
  auto store_result = [&](u32 head, Softmax softmax, const float (&merged)[8]) {
    store_eight(p.out_of(token, head), p.value_width, merged, p.normaliser(softmax, token, head, lane() == 0));
  };
  ROLLED for (u32 head = warp(); head < queries.count; head += p.warps) {
    float merged[8] = {};
    const Softmax softmax = of_warps.merge(0, p.warps, head, merged);
    if (parts == 1) {
      store_result(queries.first + head, softmax, merged);
    } else {
      store_eight(of_blocks.sums_of(first_part + blockIdx.z, queries.first + head), p.value_width, merged);
      if (lane() == 0) of_blocks.softmax_of(first_part + blockIdx.z, queries.first + head) = {softmax.row_max, softmax.exp_sum};
    }
  }
  if (parts == 1) return;

  // The last arrival sets the counter back to zero, for another layer that reads this cache.
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    u32 *counter = p.partials + token * p.query_heads + queries.first;
    arrivals = atomicAdd(counter, 1) + 1;
    if (arrivals == parts) *counter = 0;
    __threadfence();
  }
  __syncthreads();
  if (arrivals < parts) return;
  ROLLED for (u32 head = queries.first + warp(); head < queries.first + queries.count; head += p.warps) {
    float merged[8] = {};
    const Softmax softmax = of_blocks.merge(first_part, parts, head, merged);
    store_result(head, softmax, merged);
  }
}
