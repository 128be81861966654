// AVX2 with FMA and F16C: 16 registers of 8 floats.
#include <immintrin.h>

#define LANES 8
#define TILE_ROWS 6
#define STREAMS 4
#define PREFETCH_DISTANCE 1024

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE vec load_f16(const uint16_t *from) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from)); }

INLINE vec load_bf16(const uint16_t *from) {
  return (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)), 16);
}

INLINE uvec load_uint8(const char *from) { return (uvec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from)); }

INLINE vec load_int8(const char *from) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from))); }

INLINE void store_f16(uint16_t *to, vec value) { _mm_storeu_si128((void *)to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }

INLINE vec maximum(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec minimum(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE vec square_root(vec a) { return _mm256_sqrt_ps(a); }
