// 64-bit Arm. Its 16-bit products are no faster than f32.
#define HAS_DOT_I16 0
#define HAS_DOT_I8_SCALED 0
#define HAS_UNSIGNED_WEIGHTS 0

#ifdef __ARM_FEATURE_MATMUL_INT8
#define HAS_MMLA 1
#else
#define HAS_MMLA 0
#endif

#ifdef __ARM_FEATURE_DOTPROD
#define HAS_DOT_I8 1
INLINE ivec dot_i8(ivec total, uvec weights, ivec inputs) { return (ivec)vdotq_s32((int32x4_t)total, (int8x16_t)weights, (int8x16_t)inputs); }
INLINE ivec total_of_i8(ivec total) { return total; }

// With two words of inputs, which need no broadcast.
INLINE ivec dot_i8_twice(ivec total, uvec first, uvec second, const char *inputs) {
  int8x8_t both = vld1_s8((const int8_t *)inputs);
  return (ivec)vdotq_lane_s32(vdotq_lane_s32((int32x4_t)total, (int8x16_t)first, both, 0), (int8x16_t)second, both, 1);
}
#else
#define HAS_DOT_I8 0
#endif

INLINE uvec zip_low(bytes a, bytes b) { return (uvec)vzip1q_u8((uint8x16_t)a, (uint8x16_t)b); }
INLINE uvec zip_high(bytes a, bytes b) { return (uvec)vzip2q_u8((uint8x16_t)a, (uint8x16_t)b); }
INLINE bytes high_bytes(bytes nibbles) { return (bytes)vqtbl1q_u8((uint8x16_t){HIGH_BYTES}, (uint8x16_t)nibbles); }
INLINE bytes fp4_integers(bytes nibbles, const int bias) { return (bytes)vqtbl1q_u8((uint8x16_t){FP4_INTEGERS(bias)}, (uint8x16_t)nibbles); }
