// Divides a kernel's work among its workgroups.
#ifndef KVPASS_SHARES_H
#define KVPASS_SHARES_H

#include "simd.h"

struct share {
  int64_t first, end;
};

INLINE struct share part_of(int64_t items, int64_t part, int64_t parts) {
  return (struct share){items * part / parts, items * (part + 1) / parts};
}

INLINE int64_t weight_before(int64_t workgroup, int64_t workers) {
  int64_t round = workgroup / workers, weight = (int64_t)1 << (ROUNDS - round);
  return workers * ((2 << ROUNDS) - 2 * weight) + workgroup % workers * weight;
}

// IREE's workers claim workgroups in order, and one that waits 10 microseconds for the others goes to sleep,
// which costs far more. So each round's shares are half the size of the last: the early ones make long
// streams, and the late ones let all workers finish together.
INLINE struct share share_of(int64_t items, int64_t workgroup, int64_t workgroups) {
  int64_t workers = ceil_div(workgroups, ROUNDS), total = weight_before(workgroups, workers);
  return (struct share){items * weight_before(workgroup, workers) / total,
                        items * weight_before(workgroup + 1, workers) / total};
}

#endif
