// Vectors of the instruction set being built, and loads and stores of every element type.
//
// A file in isa/ supplies `vec`, its LANES, the TILE_ROWS that fit its registers, the STREAMS in which
// one token reads the weights, their PREFETCH_DISTANCE in bytes, conversions, and `maximum` and
// `minimum`, which give their second argument if either is NaN.
#ifndef KVPASS_SIMD_H
#define KVPASS_SIMD_H

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define UNROLL_4 _Pragma("GCC unroll 4")
#define EACH(name, count) UNROLL for (int name = 0; name < (count); name++)
#define ALIGNED __attribute__((aligned(64)))

typedef union {
  float value;
  uint32_t bits;
} float_bits;

INLINE uint32_t bits_of(float value) { return (float_bits){.value = value}.bits; }
INLINE float float_of(uint32_t bits) { return (float_bits){.bits = bits}.value; }

#if defined(KVPASS_AVX512)
#include "isa/avx512.h"
#elif defined(KVPASS_AVX2)
#include "isa/avx2.h"
#elif defined(KVPASS_NEON)
#include "isa/neon.h"
#else
#include "isa/portable.h"
#endif

#define HAS_SPARE_REGISTERS (TILE_ROWS >= 12)

typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
INLINE int64_t size_of(enum element type) { return type == F32 ? 4 : type < INT8 ? 2 : 1; }

INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec load(const void *from) { return *(const unaligned_vec *)from; }
INLINE void store(float *to, vec value) { *(unaligned_vec *)to = value; }
INLINE vec select_lanes(uvec mask, vec yes, vec no) { return (vec)(((uvec)yes & mask) | ((uvec)no & ~mask)); }

// Into L2. Callers must be inlined into code that does more: GCC drops a call of a function that only prefetches.
INLINE void prefetch_bytes(const void *from, int64_t count) {
  for (int64_t at = 0; at < count; at += 64) __builtin_prefetch((const char *)from + at, 0, 2);
}

typedef float f32x4 __attribute__((vector_size(16)));
typedef union {
  vec whole;
  f32x4 parts[LANES / 4];
} quads;

INLINE float sum_lanes(vec value) {
  quads all = {value};
  EACH(at, LANES / 4 - 1) all.parts[0] += all.parts[at + 1];
  return (all.parts[0][0] + all.parts[0][2]) + (all.parts[0][1] + all.parts[0][3]);
}

INLINE float max_lanes(vec value) {
  UNROLL for (int half = LANES / 2; half > 0; half /= 2) {
    vec swapped;
    EACH(lane, LANES) swapped[lane] = value[lane ^ half];
    value = maximum(value, swapped);
  }
  return value[0];
}

// The vectors at `column` and `column` + 16 of one row of a panel.
INLINE void load_pair(enum element type, const char *row, int column, vec *low, vec *high) {
  const uint16_t *halves = (const uint16_t *)row + column;
  if (type == F32) {
    *low = load(row + 4 * column);
    *high = load(row + 4 * (column + PANEL / 2));
  } else if (type == INT8) {
    *low = load_int8(row + column);
    *high = load_int8(row + column + PANEL / 2);
  } else if (type == BF16_PAIRS) {
    uvec pairs = (uvec)load(row + 4 * column);
    *low = (vec)(pairs << 16);
    *high = (vec)(pairs & 0xffff0000);
  } else {
    *low = type == F16 ? load_f16(halves) : load_bf16(halves);
    *high = type == F16 ? load_f16(halves + PANEL / 2) : load_bf16(halves + PANEL / 2);
  }
}

// `count` elements, and zeros in the other lanes.
INLINE vec load_first(enum element type, const char *from, int64_t count) {
  char padded[4 * LANES] ALIGNED;
  if (count < LANES) {
    for (int64_t byte = 0; byte < 4 * LANES; byte++) padded[byte] = byte < count * size_of(type) ? from[byte] : 0;
    from = padded;
  }
  if (type == INT8) return load_int8(from);
  return type == F32 ? load(from) : type == F16 ? load_f16((const void *)from) : load_bf16((const void *)from);
}

#endif
