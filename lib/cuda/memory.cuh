// Loads and copies of 16 bytes.
#pragma once

#include "parameters.cuh"

// For what is read once, and would only push the inputs out of the L1 cache. Zeros unless `is_wanted`.
INLINE uint4 load_once(const char *from, bool is_wanted) {
  uint4 words = {};
  if (is_wanted)
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(__cvta_generic_to_global(from)));
  return words;
}

// To shared memory, in the background. Unless `is_wanted`, it reads nothing and writes zeros.
INLINE void start_copy(uint4 *to, const char *from, bool is_wanted = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"((u32)__cvta_generic_to_shared(to)),
               "l"(__cvta_generic_to_global(from)), "r"(is_wanted ? 16 : 0)
               : "memory");
}

INLINE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// For this thread's copies, except those of its latest PENDING groups.
template <int PENDING> INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

INLINE u32 word_of(uint4 words, u32 at) { return at == 0 ? words.x : at == 1 ? words.y : at == 2 ? words.z : words.w; }
