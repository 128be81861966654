// The rows that a block projects together: some of those that are routed to one matrix.
#pragma once

#include "linear.cuh"

// A row of sums in shared memory. The spare floats put the next row in other banks.
constexpr u32 SUMS_STRIDE = PANEL + 4;

// It starts the block's shared memory.
struct Rows {
  u32 numbers[PREFILL_ROWS];
  float factors[PREFILL_ROWS];
  u32 warp_counts[WARP];

  static INLINE Rows &of_block() { return *(Rows *)shared_memory; }
  INLINE uint4 *memory_after() { return (uint4 *)(this + 1); }

  // Lists up to `most` of the matrix's rows, after the first `skipped`, and gives their count. The whole block calls it.
  INLINE u32 gather(const Linear &p, u32 matrix, u32 skipped, u32 most) {
    __syncthreads();  // the last list, and the memory after it, may still be in use
    const u32 all = p.has_experts ? list_choosers(p, matrix, skipped, most) : p.tokens;
    const u32 count = min(all - min(skipped, all), most);
    ROLLED for (u32 at = threadIdx.x; at < most; at += p.warps * WARP) {
      u32 row = at >= count ? NO_ROW : p.has_experts ? numbers[at] : (skipped + at) * p.choices + matrix;
      numbers[at] = row;
      factors[at] = row == NO_ROW ? 0 : p.packed_factor(p.input_of(row));
    }
    __syncthreads();
    return count;
  }

  // A place without a row reads the first one, and its products are dropped.
  INLINE const char *packed_input_at(const Linear &p, u32 at, u32 count) const {
    return p.packed_input(p.input_of(numbers[at < count ? at : 0]));
  }

private:
  // Each block ranks them by itself, and all in the same order, so that no kernel has to sort the rows first.
  INLINE u32 list_choosers(const Linear &p, u32 matrix, u32 skipped, u32 most) {
    const u32 rows = p.tokens * p.choices, threads = p.warps * WARP;
    u32 own = 0, rank = 0, all = 0;
    for (u32 row = threadIdx.x; row < rows; row += threads) own += __ldg(p.experts + row) == matrix;
    own = reduce_lanes<Sum>(own);
    if (lane() == 0) warp_counts[warp()] = own;
    __syncthreads();
    ROLLED for (u32 each = 0; each < p.warps; ++each) rank += each < warp() ? warp_counts[each] : 0, all += warp_counts[each];
    if (own)
      ROLLED for (u32 first = warp() * WARP; first < rows; first += threads) {
        const u32 row = first + lane();
        const bool chooses = row < rows && __ldg(p.experts + row) == matrix;
        const u32 choosers = __ballot_sync(ALL_LANES, chooses);
        const u32 at = rank + __popc(choosers & ((1u << lane()) - 1)) - skipped;  // wraps round if it is skipped
        if (chooses && at < most) numbers[at] = row;
        rank += __popc(choosers);
      }
    __syncthreads();
    return all;
  }
};

// Eight rows of a panel, from the lanes that the tensor cores gave them to.
INLINE void store_sums(float *rows, const float (&sums)[8]) {
  UNROLLED for (u32 i = 0; i < 2; ++i)
    ((float4 *)(rows + (2 * in_quad() + i) * SUMS_STRIDE))[quad()] = {sums[i], sums[2 + i], sums[4 + i], sums[6 + i]};
}

// Adds a slab's products with eight packed rows.
template <class F>
INLINE void add_products(float (&sums)[8], const Fragment<typename F::Half> &fragment, const float (&scales)[4],
                         const uint4 (&terms)[F::Half::TERMS], u32 term_count) {
  if (!F::IS_QUANTISED && term_count == 1) {  // rounded inputs lose far more than a long chain does
    fragment.multiply(sums, terms[0]);
    return;
  }
  float products[8] = {};
  UNROLLED for (u32 term = F::Half::TERMS; term--;)
    if (term < term_count) fragment.multiply(products, terms[term]);
  UNROLLED for (u32 at = 0; at < 8; ++at) sums[at] += products[at] * scales[at / 2];
}
