// Normalises the inputs of a projection of several tokens, and splits them into terms. A block takes one.
#include "linear.cuh"

template <class Half> INLINE void pack_inputs() {
  const Linear p;
  Input input(p, blockIdx.x, shared_memory);
  const u32 step = p.warps * WARP * 8, end = p.slabs * SLAB;
  float values[8];
  u32 absmax = 0;
  ROLLED for (u32 at = threadIdx.x * 8; at < end; at += step) {
    input.load(at, end, values);
    absmax = absmax_bits(values, absmax);
  }
  const InputScale input_scale(reduce_block<Max>(absmax, shared_memory, p.warps));
  const float factor = input.late_factor(reduce_block<Sum>(input.squares, shared_memory, p.warps));
  if (threadIdx.x == 0) p.packed_factor(blockIdx.x) = factor * input_scale.size;

  ROLLED for (u32 at = threadIdx.x * 8; at < end; at += step) {
    input.load(at, end, values);
    UNROLLED for (float &value : values) value *= input_scale.inverse;
    UNROLLED for (u32 term = 0; term < Half::TERMS; ++term)
      if (term < p.terms) *(uint4 *)(p.packed_input(blockIdx.x) + p.term_at(at / SLAB, term)) = split_off_term<Half>(values);
  }
}

KERNEL pack_inputs_bf16() { pack_inputs<Bf16>(); }
KERNEL pack_inputs_f16() { pack_inputs<Fp16>(); }
