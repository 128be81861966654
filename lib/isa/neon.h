// 64-bit Arm: 32 registers of 4 floats.
#include <arm_neon.h>

#define LANES 4
#define TILE_ROWS 12
#define STREAMS 1
#define PREFETCH_DISTANCE 256

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint32_t four_bytes __attribute__((aligned(1), may_alias));

INLINE vec load_f16(const uint16_t *from) { return (vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }

INLINE vec load_bf16(const uint16_t *from) { return (vec)vshll_n_u16(vld1_u16(from), 16); }

INLINE uvec load_uint8(const char *from) { return (uvec)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(*(const four_bytes *)from)))); }

INLINE vec load_int8(const char *from) {
  int16x8_t halves = vmovl_s8(vcreate_s8(*(const four_bytes *)from));
  return (vec)vcvtq_f32_s32(vmovl_s16(vget_low_s16(halves)));
}

INLINE void store_f16(uint16_t *to, vec value) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)value))); }

// Arm's own instructions treat a NaN otherwise.
INLINE vec maximum(vec a, vec b) { return (vec)vbslq_f32((uint32x4_t)(a > b), (float32x4_t)a, (float32x4_t)b); }
INLINE vec minimum(vec a, vec b) { return (vec)vbslq_f32((uint32x4_t)(a < b), (float32x4_t)a, (float32x4_t)b); }
INLINE vec square_root(vec a) { return (vec)vsqrtq_f32((float32x4_t)a); }
