#include "tile.h"

#define HALF (PANEL / 2)
#define MAX_PAIRS (HALF / LANES)

// A pair is the two vectors at columns c and c + 16. This takes `pairs` of them from `first_column` on.
// Few rows leave too few independent sums to hide the latency of an FMA, so they take `chains` of them.
INLINE void multiply_columns(const int rows, const int pairs, const int chains, int first_column,
                             const float *staged, const enum element type, const char *panel,
                             int64_t panel_stride, int64_t depth, float *sums, int64_t sums_stride,
                             int accumulate, struct prefetch ahead, struct prefetch later) {
  vec totals[2][TILE_ROWS][MAX_PAIRS][2];
#define EACH_TOTAL                                    \
  UNROLL for (int row = 0; row < rows; row++)         \
    UNROLL for (int pair = 0; pair < pairs; pair++)   \
      UNROLL for (int half = 0; half < 2; half++)
#define SUM (sums + row * sums_stride + first_column + pair * LANES + half * HALF)
#define STEP(chain)                                                                   \
  {                                                                                   \
    __builtin_prefetch(ahead.at);                                                     \
    if (type == F32) __builtin_prefetch(ahead.at + 64);                               \
    UNROLL for (int pair = 0; pair < pairs; pair++) {                                 \
      vec low, high;                                                                  \
      load_pair(type, panel, first_column + pair * LANES, &low, &high);               \
      UNROLL for (int row = 0; row < rows; row++) {                                   \
        totals[chain][row][pair][0] += staged[row * STAGED_STRIDE] * low;             \
        totals[chain][row][pair][1] += staged[row * STAGED_STRIDE] * high;            \
      }                                                                               \
    }                                                                                 \
    staged++, panel += panel_stride, ahead.at += ahead.step;                          \
  }
  EACH_TOTAL totals[0][row][pair][half] = totals[1][row][pair][half] = (vec){0};
  for (; (HAS_SPARE_REGISTERS || chains == 2) && depth >= 2; depth -= 2, later.at += 2 * later.step) {
    if (HAS_SPARE_REGISTERS) __builtin_prefetch(later.at);
    STEP(0)
    STEP(chains - 1)
  }
  _Pragma("GCC unroll 2") for (; depth > 0; depth--) STEP(0)
  if (chains == 2) EACH_TOTAL totals[0][row][pair][half] += totals[1][row][pair][half];
  if (accumulate) EACH_TOTAL totals[0][row][pair][half] += load(SUM);
  EACH_TOTAL store(SUM, totals[0][row][pair][half]);
}

INLINE int passes_over_panel(int64_t rows) { return rows * MAX_PAIRS <= TILE_ROWS ? 1 : MAX_PAIRS; }

// The passes over the panel share what is `ahead`. Without that, each looks a fixed way ahead of itself.
INLINE void multiply_rows(const int rows, const float *staged, const enum element type, const char *panel,
                          int64_t panel_stride, int64_t depth, float *sums, int64_t sums_stride,
                          int accumulate, struct prefetch ahead, struct prefetch later) {
  const int passes = passes_over_panel(rows), pairs = MAX_PAIRS / passes;
  const int chains = rows * pairs <= TILE_ROWS / 3 ? 2 : 1;
  for (int pass = 0; pass < passes; pass++) {
    struct prefetch own = {panel + FAR_BYTES, panel_stride};
    if (ahead.at) own = (struct prefetch){ahead.at + pass * depth * ahead.step / passes, ahead.step / passes};
    multiply_columns(rows, pairs, chains, pass * pairs * LANES, staged, type, panel, panel_stride, depth, sums,
                     sums_stride, accumulate, own, later);
  }
}

// Row count and type become constants, so that each combination keeps its sums in registers.
#define FOR_TYPE(rows, constant)                                                                             \
  if (type == constant) {                                                                                    \
    multiply_rows(rows, staged, constant, panel, panel_stride, depth, sums, sums_stride, accumulate, ahead, later); \
  }
#define FOR_ROWS(count)                                                                      \
  case count:                                                                                \
    FOR_TYPE(count, F32) FOR_TYPE(count, F16) FOR_TYPE(count, BF16) FOR_TYPE(count, INT8) break;

static void multiply(int64_t rows, const float *staged, enum element type, const char *panel, int64_t panel_stride,
                     int64_t depth, float *sums, int64_t sums_stride, int accumulate, struct prefetch ahead,
                     struct prefetch later) {
  switch (rows) {
    FOR_ROWS(1) FOR_ROWS(2) FOR_ROWS(3) FOR_ROWS(4)
#if TILE_ROWS >= 6
    FOR_ROWS(5) FOR_ROWS(6)
#endif
#if TILE_ROWS >= 12
    FOR_ROWS(7) FOR_ROWS(8) FOR_ROWS(9) FOR_ROWS(10) FOR_ROWS(11) FOR_ROWS(12)
#endif
  }
}

// Nearly all of a prefill, where a panel's row is one pair. Constant strides and a longer loop leave few instructions but
// the products, which counts on a core whose other thread is busy.
#define UNROLLED 4
INLINE void multiply_full_tile(const float *staged, const enum element type, const char *panel, int64_t depth, float *sums,
                               int64_t sums_stride, int accumulate, struct prefetch later) {
  const int stride = PANEL * size_of(type);
  // An input that is read twice is broadcast inside its products: an instruction fewer, but a load more. So a third of
  // the rows are, through a pointer that the compiler cannot see is the same.
  const float *again = staged;
  __asm__("" : "+r"(again));
  vec totals[TILE_ROWS][2];
  EACH(row, TILE_ROWS) EACH(half, 2) totals[row][half] = splat(0);
  for (const float *end = staged + depth; staged < end; later.at += UNROLLED * later.step) {
    EACH(line, UNROLLED * LATER_STEP / 64) __builtin_prefetch(later.at + 64 * line);
    EACH(step, UNROLLED) {
      vec low, high;
      __builtin_prefetch(panel + FAR_BYTES);
      load_pair(type, panel, 0, &low, &high);
      EACH(row, TILE_ROWS) {
        totals[row][0] += staged[row * STAGED_STRIDE] * low;
        totals[row][1] += (row % 3 ? staged : again)[row * STAGED_STRIDE] * high;
      }
      staged++, again++, panel += stride;
    }
  }
  if (accumulate) EACH(row, TILE_ROWS) EACH(half, 2) totals[row][half] += load(sums + row * sums_stride + half * HALF);
  EACH(row, TILE_ROWS) EACH(half, 2) store(sums + row * sums_stride + half * HALF, totals[row][half]);
}

void multiply_tile(int64_t rows, const float *staged, enum element type, const char *panel,
                   int64_t panel_stride, int64_t depth, float *sums, int64_t sums_stride, int accumulate,
                   struct prefetch later) {
  for (int64_t at = 0; !HAS_SPARE_REGISTERS && at < depth * later.step; at += 64) __builtin_prefetch(later.at + at);
  later.at = later.at ? later.at : panel;
  int is_full = MAX_PAIRS == 1 && rows == TILE_ROWS && panel_stride == PANEL * size_of(type) && depth % UNROLLED == 0;
  if (is_full && type == F16) {
    multiply_full_tile(staged, F16, panel, depth, sums, sums_stride, accumulate, later);
  } else {
    multiply(rows, staged, type, panel, panel_stride, depth, sums, sums_stride, accumulate, NOTHING, later);
  }
}

void multiply_tile_before(const char *next, int64_t rows, const float *staged, enum element type, const char *panel,
                          int64_t panel_stride, int64_t depth, float *sums, int accumulate) {
  if (rows == TILE_ROWS) {  // of a long call, which finds the panels in the CPU's caches
    multiply_tile(rows, staged, type, panel, panel_stride, depth, sums, STAGED_STRIDE, accumulate, NOTHING);
    return;
  }
  multiply(rows, staged, type, panel, panel_stride, depth, sums, STAGED_STRIDE, accumulate,
           (struct prefetch){next, panel_stride}, (struct prefetch){panel, 0});
}
