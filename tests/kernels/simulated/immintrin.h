// The AVX-512 intrinsics that the kernels use, lane by lane, so that any CPU can run that instruction set's tiles and streams.
// No emulator that Debian packages runs AVX-512, and its SIMDe lacks the conversions.
#ifndef SIMULATED_IMMINTRIN_H
#define SIMULATED_IMMINTRIN_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#define SIXTEEN(type) type __attribute__((vector_size(16 * sizeof(type))))
#define LANE_BY_LANE(type, value)                         \
  SIXTEEN(type) result;                                   \
  for (int at = 0; at < 16; at++) result[at] = (value);   \
  return result
#define INTRINSIC static __attribute__((noinline, unused))

enum { _MM_FROUND_TO_NEAREST_INT, _CMP_NLT_UQ };

INTRINSIC SIXTEEN(int8_t) _mm_loadu_si128(const int8_t *from) { LANE_BY_LANE(int8_t, from[at]); }
INTRINSIC SIXTEEN(uint16_t) _mm256_loadu_si256(const uint16_t *from) { LANE_BY_LANE(uint16_t, from[at]); }
INTRINSIC void _mm256_storeu_si256(void *to, SIXTEEN(_Float16) a) { memcpy(to, &a, sizeof a); }

INTRINSIC SIXTEEN(float) _mm512_cvtph_ps(SIXTEEN(uint16_t) a) { LANE_BY_LANE(float, ((SIXTEEN(_Float16))a)[at]); }
INTRINSIC SIXTEEN(float) _mm512_cvtepi32_ps(SIXTEEN(int32_t) a) { LANE_BY_LANE(float, a[at]); }
INTRINSIC SIXTEEN(int32_t) _mm512_cvtepi8_epi32(SIXTEEN(int8_t) a) { LANE_BY_LANE(int32_t, a[at]); }
INTRINSIC SIXTEEN(uint32_t) _mm512_cvtepu16_epi32(SIXTEEN(uint16_t) a) { LANE_BY_LANE(uint32_t, a[at]); }
INTRINSIC SIXTEEN(uint32_t) _mm512_cvtepu8_epi32(SIXTEEN(int8_t) a) { LANE_BY_LANE(uint32_t, (uint8_t)a[at]); }
INTRINSIC SIXTEEN(uint32_t) _mm512_slli_epi32(SIXTEEN(uint32_t) a, int bits) { return a << bits; }

INTRINSIC SIXTEEN(_Float16) _mm512_cvtps_ph(SIXTEEN(float) a, int rounding) {
  if (rounding != _MM_FROUND_TO_NEAREST_INT) __builtin_trap();
  LANE_BY_LANE(_Float16, a[at]);
}

INTRINSIC SIXTEEN(float) _mm512_sqrt_ps(SIXTEEN(float) a) { LANE_BY_LANE(float, sqrtf(a[at])); }
INTRINSIC SIXTEEN(float) _mm512_max_ps(SIXTEEN(float) a, SIXTEEN(float) b) { LANE_BY_LANE(float, a[at] > b[at] ? a[at] : b[at]); }
INTRINSIC SIXTEEN(float) _mm512_min_ps(SIXTEEN(float) a, SIXTEEN(float) b) { LANE_BY_LANE(float, a[at] < b[at] ? a[at] : b[at]); }

INTRINSIC uint16_t _mm512_cmp_ps_mask(SIXTEEN(float) a, SIXTEEN(float) b, int predicate) {
  if (predicate != _CMP_NLT_UQ) __builtin_trap();
  uint16_t mask = 0;
  for (int at = 0; at < 16; at++) mask |= !(a[at] < b[at]) << at;
  return mask;
}

INTRINSIC SIXTEEN(float) _mm512_maskz_scalef_ps(uint16_t mask, SIXTEEN(float) a, SIXTEEN(float) b) {
  LANE_BY_LANE(float, mask >> at & 1 ? a[at] * exp2(floor(b[at])) : 0);
}

typedef int8_t __m512i __attribute__((vector_size(64)));
#define AS(type, a) ((type __attribute__((vector_size(64))))(a))
#define EACH_OF(type, value)                                                 \
  type __attribute__((vector_size(64))) result;                              \
  for (int at = 0; at < 64 / (int)sizeof(type); at++) result[at] = (value);  \
  return (__m512i)result
#define HALVES(at) ((uint32_t)(AS(int16_t, a)[at] * AS(int16_t, b)[at]))
#define BYTES(at) (AS(uint8_t, a)[at] * b[at])

INTRINSIC __m512i _mm512_madd_epi16(__m512i a, __m512i b) { EACH_OF(uint32_t, HALVES(2 * at) + HALVES(2 * at + 1)); }
INTRINSIC __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) { EACH_OF(int16_t, fmin(fmax(BYTES(2 * at) + BYTES(2 * at + 1), INT16_MIN), INT16_MAX)); }

INTRINSIC __m512i _mm512_dpwssd_epi32(__m512i total, __m512i a, __m512i b) {
  EACH_OF(uint32_t, AS(uint32_t, total)[at] + HALVES(2 * at) + HALVES(2 * at + 1));
}

INTRINSIC __m512i _mm512_dpbusd_epi32(__m512i total, __m512i a, __m512i b) {
  EACH_OF(uint32_t, AS(uint32_t, total)[at] + BYTES(4 * at) + BYTES(4 * at + 1) + BYTES(4 * at + 2) + BYTES(4 * at + 3));
}

INTRINSIC __m512i _mm512_unpacklo_epi8(__m512i a, __m512i b) { EACH_OF(int8_t, (at % 2 ? b : a)[at / 16 * 16 + at % 16 / 2]); }
INTRINSIC __m512i _mm512_unpackhi_epi8(__m512i a, __m512i b) { EACH_OF(int8_t, (at % 2 ? b : a)[at / 16 * 16 + 8 + at % 16 / 2]); }
INTRINSIC __m512i _mm512_shuffle_epi8(__m512i a, __m512i b) { EACH_OF(int8_t, b[at] < 0 ? 0 : a[at / 16 * 16 + b[at] % 16]); }

#undef AS

#endif
