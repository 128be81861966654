// The integer instructions of the instruction set being built: dot products, and the shuffles that restore BF12.
//
// dot_i16 adds to each lane's total the products of its two 16-bit weights and inputs. dot_i8 does so for four bytes,
// and total_of_i8 must then finish the total, within INT8_GROUP inputs. zip_low and zip_high interleave the first and
// the last 8 bytes of each 16. high_bytes decodes BF12's nibbles, and fp4_integers gives twice an FP4's value, plus a bias.
#ifndef KVPASS_DOTS_H
#define KVPASS_DOTS_H

#include "bf12.h"
#include "simd.h"

typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
typedef int16_t i16vec __attribute__((vector_size(4 * LANES)));
typedef uint16_t u16vec __attribute__((vector_size(4 * LANES)));
typedef int32_t aliased_word __attribute__((aligned(1), may_alias));

#define HIGH_BYTES_FROM(sign) \
  sign, sign + BF12_HIGH_BASE + 1, sign + BF12_HIGH_BASE + 2, sign + BF12_HIGH_BASE + 3, sign + BF12_HIGH_BASE + 4, \
      sign + BF12_HIGH_BASE + 5, sign + BF12_HIGH_BASE + 6, sign + BF12_HIGH_BASE + 7
#define HIGH_BYTES HIGH_BYTES_FROM(0), HIGH_BYTES_FROM(0x80)

#define FP4_INTEGERS(bias) \
  bias, bias + 1, bias + 2, bias + 3, bias + 4, bias + 6, bias + 8, bias + 12, bias, bias - 1, bias - 2, bias - 3, bias - 4, bias - 6, bias - 8, bias - 12

INLINE ivec splat_word(const char *from) { return *(const aliased_word *)from - (ivec){0}; }

#if defined(KVPASS_AVX512) || defined(KVPASS_AVX2)
#include "isa/x86_dots.h"
#elif defined(KVPASS_NEON)
#include "isa/neon_dots.h"
#else
#include "isa/portable_dots.h"
#endif

#if !HAS_DOT_I16
INLINE ivec dot_i16(ivec total, uvec weights, ivec inputs) { __builtin_trap(), (void)total, (void)weights, (void)inputs; }
#endif
#if !HAS_DOT_I8
INLINE ivec dot_i8(ivec total, uvec weights, ivec inputs) { __builtin_trap(), (void)total, (void)weights, (void)inputs; }
INLINE ivec total_of_i8(ivec total) { return total; }
#endif

#define ROUNDING_MAGIC 0x1.8p23f   // added to a float, it leaves the nearest integer in the low bits
#define MIN_NORM 0x1p-56f  // below it, squares may have underflowed

// The scales that give groups with these sums of squares a norm of WEIGHT_NORM.
INLINE vec i16_scales_for(vec squares) { return maximum(splat(MIN_NORM), square_root(squares)) * (1.0f / WEIGHT_NORM); }

// Words for dot_i16.
INLINE uvec round_pairs(vec first, vec second, vec factors) {
  uvec low = (uvec)(first * factors + ROUNDING_MAGIC), high = (uvec)(second * factors + ROUNDING_MAGIC) << 16;
#ifdef KVPASS_AVX2
  return (uvec)_mm256_blend_epi16((__m256i)low, (__m256i)high, 0xaa);
#else
  return (low & 0xffff) | high;
#endif
}

INLINE int has_dot(enum dot_kind dot) {
  return dot == DOT_F32 || (dot == DOT_I16 && HAS_DOT_I16) || (dot == DOT_I8 && HAS_DOT_I8) ||
         (dot == DOT_I8_SCALED && HAS_DOT_I8_SCALED) || (dot == DOT_BF16 && HAS_MMLA);
}

// DOT_I8_SCALED keeps twice as many weights and products in registers.
INLINE int tile_rows(enum dot_kind dot) { return dot == DOT_I8_SCALED && !HAS_SPARE_REGISTERS ? 4 : TILE_ROWS; }

#endif
