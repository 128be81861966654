// Weights, as the tensor cores take them.
//
// A slab is SLAB rows of a panel. A lane takes its columns 4 quad to 4 quad + 3, in rows 8 in_quad to 8 in_quad + 7, in
// pieces of 16 bytes. The weights are an mma's A operand, and eight rows of inputs its B. The depth of both is
// permuted alike, which changes no sum.
//
// Quantised weights have the layout of ../kernels.h, where a piece is four columns' words. A 16-bit slab is [piece][lane][word],
// and a piece is the A operand of one mma: piece 2 a + b has, in word 2 c + d, the lane's column 2 b + d in its
// rows 4 a + 2 c and the next. Its `group` is SLAB, with no scales.
#pragma once

#include "block.cuh"
#include "halves.cuh"
#include "memory.cuh"

template <class Half_, u32 BITS_> struct Format {
  using Half = Half_;
  static constexpr u32 BITS = BITS_, PIECES = BITS / 4;  // a lane's loads for a slab
  static constexpr bool IS_QUANTISED = BITS < 16;
};

#define FOR_EACH_FORMAT(function)                                  \
  KERNEL function##_bf16() { function<Format<Bf16, 16>>(); }       \
  KERNEL function##_f16() { function<Format<Fp16, 16>>(); }         \
  KERNEL function##_8bit() { function<Format<Fp16, 8>>(); }         \
  KERNEL function##_4bit() { function<Format<Fp16, 4>>(); }

// For the lane's four columns, four pairs of rows.
template <class Half> struct Fragment {
  u32 pairs[4][4];

  // Adds to sums[2 column + i] the product with row 2 in_quad + i of the inputs. Each quad gives one row's term.
  INLINE void multiply(float (&sums)[8], uint4 term) const {
    UNROLLED for (u32 step = 0; step < 4; step += 2)
      UNROLLED for (u32 column = 0; column < 4; column += 2) {
        const u32 *first = pairs[column] + step, *second = pairs[column + 1] + step;
        Half::multiply(sums + 2 * column, {first[0], second[0], first[1], second[1]}, word_of(term, step), word_of(term, step + 1));
      }
  }
};

template <class F> struct Weights {
  BUFFER(const char, weight);
  CONSTANT(weight_type);
  CONSTANT(scale_type);
  CONSTANT(has_zeros);
  CONSTANT(groups);
  CONSTANT(group_slabs);

  static constexpr u32 LINE_BYTES = 4 * PANEL, SLAB_BYTES = SLAB * PANEL * F::BITS / 8;
  const u32 scale_bytes = scale_type == F32 ? 4 : scale_type == E8M0 ? 1 : 2;
  const u32 header_bytes = F::IS_QUANTISED ? PANEL * (scale_bytes + has_zeros) : 0;
  const u32 group_bytes = header_bytes + group_slabs * SLAB_BYTES;
  const u32 column_quad;  // whose four columns this lane reads

  INLINE explicit Weights(u32 column_quad = quad()) : column_quad(column_quad) {}

  // They are numbered through all matrices.
  INLINE const char *panel_at(u32 number) const { return weight + (u64)number * (groups * group_bytes); }

  // The lane's piece of any slab is `slab_offset` after that of the first.
  INLINE const char *first_piece(const char *panel, u32 piece) const {
    if (!F::IS_QUANTISED) return panel + (column_quad * 4 + in_quad()) * 16 + (u64)piece * WARP * 16;
    return panel + (header_bytes + in_quad() * F::PIECES * LINE_BYTES + column_quad * 16) + (u64)piece * LINE_BYTES;
  }
  // Of slab `first + later`. Apart, they let the compiler make a constant of the second.
  INLINE u64 slab_offset(u32 first, u32 later = 0) const {
    return (u64)(first * SLAB_BYTES + (first + later) / group_slabs * header_bytes) + later * SLAB_BYTES;
  }

  // Of the lane's four columns, as they are stored. Widening them apart lets a caller load them early.
  INLINE uint4 load_scales(const char *panel, u32 slab) const {
    if (!F::IS_QUANTISED) return {};
    const char *own = panel + (slab / group_slabs * group_bytes + column_quad * 4 * scale_bytes);
    if (scale_type == F32) return __ldg((const uint4 *)own);
    if (scale_type == E8M0) return {__ldg((const u32 *)own), 0, 0, 0};
    uint2 pairs = __ldg((const uint2 *)own);
    return {pairs.x, pairs.y, 0, 0};
  }

  INLINE float scale_of(uint4 stored, u32 column) const {
    if (!F::IS_QUANTISED) return 1;
    if (scale_type == F32) return __uint_as_float(word_of(stored, column));
    if (scale_type == E8M0) return __uint_as_float((stored.x >> 8 * column & 0xFF) << 23);
    float2 both = widen(word_of(stored, column / 2), scale_type);
    return column % 2 ? both.y : both.x;
  }

  INLINE u32 load_zeros(const char *panel, u32 slab) const {
    if (!F::IS_QUANTISED || !has_zeros) return 0;
    return __ldg((const u32 *)(panel + (slab / group_slabs * group_bytes + PANEL * scale_bytes + column_quad * 4)));
  }

  // Codes less their zeros, which f16 holds exactly.
  INLINE Fragment<typename F::Half> unpack(const uint4 (&pieces)[F::PIECES], u32 zeros) const {
    Fragment<typename F::Half> fragment;
    constexpr u32 IN_WORD = 16 / F::BITS;
    if (F::IS_QUANTISED && (weight_type == FP8 || weight_type == FP4)) {
      UNROLLED for (u32 column = 0; column < 4; ++column)
        UNROLLED for (u32 at = 0; at < 4; ++at)
          fragment.pairs[column][at] = small_floats(word_of(pieces[at / IN_WORD], column) >> at % IN_WORD * F::BITS);
    } else {
      UNROLLED for (u32 column = 0; column < 4; ++column)
        UNROLLED for (u32 at = 0; at < 4; ++at) {
          u32 &pair = fragment.pairs[column][at];
          if constexpr (F::IS_QUANTISED) pair = integers(word_of(pieces[at / IN_WORD], column), at % IN_WORD * F::BITS, zeros, column);
          else pair = word_of(pieces[at / 2 * 2 + column / 2], at % 2 * 2 + column % 2);
        }
    }
    return fragment;
  }

private:
  // Converts by bit tricks: a byte with its sign flipped, in the mantissa of the f16 1024, makes 1152 plus the byte.
  // In the mantissa of 64, it counts sixteenths.
  static INLINE u32 integers(u32 word, u32 shift, u32 zeros, u32 column) {
    constexpr u32 BASE = F::BITS == 8 ? 0x64006400 : 0x54005400, MASK = F::BITS == 8 ? 0x00FF00FF : 0x00F000F0;
    u32 placed = F::BITS == 8 ? word >> shift : shift ? word >> (shift - 4) : word << 4, codes;
    asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(codes) : "r"(placed), "r"(MASK), "r"(BASE | 0x00800080));  // a & b ^ c
    return Fp16::minus(codes, __byte_perm(zeros ^ 0x80808080, BASE, 0x5050 + 0x0101 * column));
  }

  // E4M3 or E2M1, moved into an f16's fields, lacks only the difference of the exponents' biases.
  static INLINE u32 small_floats(u32 codes) {
    if (F::BITS == 8) return Fp16::times((codes & 0x007F007F) << 7 | (codes & 0x00800080) << 8, 0x5C005C00);
    return Fp16::times((codes & 0x00070007) << 9 | (codes & 0x00080008) << 12, 0x74007400);
  }
};
