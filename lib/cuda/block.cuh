// The threads of a block, and their reductions.
#pragma once

#include "parameters.cuh"

constexpr u32 WARP = 32, ALL_LANES = ~0u;

extern __shared__ uint4 shared_memory[];

INLINE u32 lane() { return threadIdx.x % WARP; }
INLINE u32 warp() { return threadIdx.x / WARP; }
// A tensor core's fragments are spread over a warp as eight quads of four lanes.
INLINE u32 quad() { return lane() / 4; }
INLINE u32 in_quad() { return threadIdx.x % 4; }

INLINE u32 ceil_div(u32 count, u32 divisor) { return (count + divisor - 1) / divisor; }

struct Sum {
  template <class T> INLINE T operator()(T a, T b) const { return a + b; }
};
struct Max {
  template <class T> INLINE T operator()(T a, T b) const { return max(a, b); }
};

// Over each TEAM neighbouring lanes, for all of them. The whole warp must call it.
template <class Combine, u32 TEAM = WARP, class T> INLINE T reduce_lanes(T value) {
  UNROLLED for (u32 step = TEAM / 2; step; step /= 2) value = Combine()(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

// For every thread. `scratch` has a word for each warp, and is free again afterwards.
template <class Combine, class T> INLINE T reduce_block(T value, void *scratch, u32 warps) {
  T *of_warps = (T *)scratch;
  value = reduce_lanes<Combine>(value);
  if (lane() == 0) of_warps[warp()] = value;
  __syncthreads();
  value = reduce_lanes<Combine>(lane() < warps ? of_warps[lane()] : T(0));
  __syncthreads();
  return value;
}
