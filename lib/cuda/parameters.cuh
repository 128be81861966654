// How a kernel gets its parameters.
//
// The package's PTX has a placeholder, such as `mov.b32 %r1, <depth>;`, for each constant, and declares no parameters. An
// export fills those in and writes the signature (targets/cuda/ptx.py). So the driver's compiler sees every size,
// and drops each branch on a constant with its registers. That is why loops here are unrolled to their longest, with
// a condition inside. The names mean what ../kernels.h says.
#pragma once

#include "abi.h"

using u32 = unsigned;
using u64 = unsigned long long;

#define FROM_PTX(type, constraint, instruction) \
  [] {                                          \
    type value;                                 \
    asm(instruction : constraint(value));       \
    return value;                               \
  }()

#define CONSTANT(name) const u32 name = FROM_PTX(u32, "=r", "mov.b32 %0, <" #name ">;")
#define FLOAT_CONSTANT(name) const float name = FROM_PTX(float, "=f", "mov.f32 %0, <" #name ">;")
#define ARGUMENT(name) const u32 name = FROM_PTX(u32, "=r", "ld.param.u32 %0, [param_" #name "];")
#define BUFFER(type, name) \
  type *const name = (type *)__cvta_global_to_generic(FROM_PTX(u64, "=l", "ld.param.u64 %0, [param_" #name "];"))
#define OPTIONAL_BUFFER(type, name) \
  BUFFER(type, name);               \
  CONSTANT(has_##name)

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
