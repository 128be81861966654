// The two 16-bit types, in pairs, and their products on the tensor cores.
//
// An f32 input is split into a sum of 16-bit terms: itself rounded, what that left over rounded, and so on. Three terms
// of bf16 hold all of its 24 bits, and two of f16 all but the last. Each product of two 16-bit numbers is exact.
#pragma once

#include "parameters.cuh"

#define MMA(type)                                                                                          \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                              \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                           \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

// `multiply` adds a[16][16] x b[16][8]. A lane has the sums of rows quad and quad + 8, in columns 2 in_quad and the next.
// A tensor core rounds them towards zero, so callers keep a chain of these short, and add its result up themselves.
struct Bf16 {
  static constexpr u32 TERMS = 3;
  static constexpr bool IS_NARROW = false;
  static INLINE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static INLINE float2 widen(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)}; }
  static INLINE void multiply(float *sums, uint4 a, u32 b0, u32 b1) { MMA("bf16"); }
};

struct Fp16 {
  static constexpr u32 TERMS = 2;
  static constexpr bool IS_NARROW = true;  // in range, so that inputs need an InputScale
  static INLINE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static INLINE float2 widen(u32 pair) {
    float2 both;
    asm("cvt.f32.f16 %0, %1;" : "=f"(both.x) : "h"((unsigned short)pair));
    asm("cvt.f32.f16 %0, %1;" : "=f"(both.y) : "h"((unsigned short)(pair >> 16)));
    return both;
  }
  static INLINE void multiply(float *sums, uint4 a, u32 b0, u32 b1) { MMA("f16"); }
  static INLINE u32 minus(u32 a, u32 b) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static INLINE u32 times(u32 a, u32 b) {
    asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
};

INLINE float2 widen(u32 pair, u32 element) { return element == BF16 ? Bf16::widen(pair) : Fp16::widen(pair); }

// Returns the next 16-bit term of eight values, and leaves the remainders in them.
template <class Half> INLINE uint4 split_off_term(float (&values)[8]) {
  u32 pairs[4];
  UNROLLED for (u32 at = 0; at < 4; ++at) {
    pairs[at] = Half::pack(values[2 * at], values[2 * at + 1]);
    float2 taken = Half::widen(pairs[at]);
    values[2 * at] -= taken.x, values[2 * at + 1] -= taken.y;
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// Magnitudes compare as their bits do.
INLINE u32 magnitude_bits(float value) { return __float_as_uint(value) & 0x7FFFFFFF; }

// The power of two that scales values with that largest magnitude to under 2^15, near the top of f16's range.
struct InputScale {
  float size, inverse;
  INLINE explicit InputScale(u32 absmax_bits) {
    u32 exponent = max(absmax_bits >> 23, 15u) - 14;
    size = __uint_as_float(exponent << 23), inverse = __uint_as_float((254 - exponent) << 23);
  }
};
