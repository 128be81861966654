// Divides a kernel's work among its workgroups.
#ifndef KVPASS_RANGES_H
#define KVPASS_RANGES_H

#include "simd.h"

struct range {
  int64_t first, end;
};

INLINE struct range split_range(int64_t items, int64_t part, int64_t parts) {
  return (struct range){items * part / parts, items * (part + 1) / parts};
}

// The total weight of the workgroups before this one. Each round's weigh 2^`shift` times less than the last's.
INLINE int64_t weight_before(int64_t workgroup, int64_t workers, int rounds, int shift) {
  int64_t first = (int64_t)1 << shift * rounds, own = first >> shift * (workgroup / workers);
  return workers * ((first - own) << shift) + workgroup % workers * ((own << shift) - own);
}

// Guided scheduling. IREE's workers claim workgroups in order, and one that waits 10 microseconds for the others goes to sleep,
// which costs far more. So each round's ranges are half the size of the last: the early ones make long
// streams, and the late ones let all workers finish together. A few tokens' kernels are so short that starting
// a workgroup counts, so they take fewer rounds, each a quarter of the last.
INLINE struct range workgroup_range(int64_t items, struct work work) {
  int is_short = work.tokens <= FEW_TOKENS, rounds = is_short ? ROUNDS_FOR_FEW_TOKENS : ROUNDS, shift = is_short ? 2 : 1;
  int64_t workgroup = work.workgroup, workgroups = work.workgroups;
  int64_t workers = ceil_div(workgroups, rounds), total = weight_before(workgroups, workers, rounds, shift);
  return (struct range){items * weight_before(workgroup, workers, rounds, shift) / total,
                        items * weight_before(workgroup + 1, workers, rounds, shift) / total};
}

#endif
