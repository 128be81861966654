// AVX-512: 32 registers of 16 floats.
#include <immintrin.h>

#define LANES 16
#define TILE_ROWS 12
#define STREAMS 1
#define PREFETCH_DISTANCE 4096

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE vec load_f16(const uint16_t *from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from)); }

INLINE vec load_bf16(const uint16_t *from) {
  return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)), 16);
}

INLINE uvec load_uint8(const char *from) { return (uvec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from)); }

INLINE vec load_int8(const char *from) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from))); }

INLINE void store_f16(uint16_t *to, vec value) { _mm256_storeu_si256((void *)to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }

INLINE vec maximum(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec minimum(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE vec square_root(vec a) { return _mm512_sqrt_ps(a); }
