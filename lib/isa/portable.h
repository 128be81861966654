// Any CPU: the compiler's own 128-bit vectors, and conversions in integer arithmetic.
#define LANES 4
#define TILE_ROWS 4
#define STREAMS 1
#define PREFETCH_DISTANCE 256

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE uvec load_halves(const uint16_t *from) { return (uvec){from[0], from[1], from[2], from[3]}; }

INLINE vec load_f16(const uint16_t *from) {
  uvec half = load_halves(from), magnitude = half & 0x7fff;
  uvec normal = (magnitude << 13) + ((127 - 15) << 23);
  // Not by scaling a float subnormal: IREE's workers flush those to zero.
  uvec subnormal = (uvec)((vec)(magnitude | 0x3f000000) - 0.5f);
  uvec is_subnormal = (uvec)(magnitude < 0x0400), not_finite = (uvec)(magnitude >= 0x7c00);
  return (vec)((subnormal & is_subnormal) | (normal & ~is_subnormal) | (not_finite & 0x7f800000) |
               (half & 0x8000) << 16);
}

INLINE vec load_bf16(const uint16_t *from) { return (vec)(load_halves(from) << 16); }

INLINE uvec load_uint8(const char *from) { return (uvec){(uint8_t)from[0], (uint8_t)from[1], (uint8_t)from[2], (uint8_t)from[3]}; }

INLINE vec load_int8(const char *from) { return (vec){(int8_t)from[0], (int8_t)from[1], (int8_t)from[2], (int8_t)from[3]}; }

INLINE uint16_t round_to_f16(float value) {
  uint32_t sign = bits_of(value) >> 16 & 0x8000, magnitude = bits_of(value) & 0x7fffffff;
  if (magnitude > 0x7f800000) return sign | 0x7e00;
  if (magnitude >= (127u + 16) << 23) return sign | 0x7c00;
  // Beside 0.5, a float's last place is worth the smallest f16, so the addition does the rounding.
  if (magnitude < (127u - 14) << 23) return sign | (bits_of(float_of(magnitude) + 0.5f) & 0x7ff);
  return sign | (magnitude - ((127u - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

INLINE void store_f16(uint16_t *to, vec value) { EACH(lane, LANES) to[lane] = round_to_f16(value[lane]); }

INLINE vec maximum(vec a, vec b) {
  uvec greater = (uvec)(a > b);
  return (vec)(((uvec)a & greater) | ((uvec)b & ~greater));
}

INLINE vec minimum(vec a, vec b) { return -maximum(-a, -b); }
INLINE vec square_root(vec a) { return (vec){__builtin_sqrtf(a[0]), __builtin_sqrtf(a[1]), __builtin_sqrtf(a[2]), __builtin_sqrtf(a[3])}; }
