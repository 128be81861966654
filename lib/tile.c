#include "tile.h"

#define HALF (PANEL / 2)
#define MAX_PAIRS (HALF / LANES)

// The address to prefetch during a product, and how far it advances with each row of a panel.
struct prefetch {
  const char *at;
  int64_t step;
};

// A pair is the two vectors at columns c and c + 16. This takes `pairs` of them from `first_column` on.
// Few rows leave too few independent sums to hide the latency of an FMA, so they take `chains` of them.
INLINE void multiply_columns(const int rows, const int pairs, const int chains, int first_column,
                             const float *lhs, const enum element type, const char *panel,
                             int64_t panel_stride, int64_t depth, float *sums, int accumulate,
                             struct prefetch ahead) {
  vec totals[2][TILE_ROWS][MAX_PAIRS][2];
#define EACH_TOTAL                                    \
  UNROLL for (int row = 0; row < rows; row++)         \
    UNROLL for (int pair = 0; pair < pairs; pair++)   \
      UNROLL for (int half = 0; half < 2; half++)
#define SUM (sums + row * TILE_STRIDE + first_column + pair * LANES + half * HALF)
#define STEP(chain)                                                                   \
  {                                                                                   \
    __builtin_prefetch(ahead.at);                                                     \
    if (type == F32) __builtin_prefetch(ahead.at + 64);                               \
    UNROLL for (int pair = 0; pair < pairs; pair++) {                                 \
      vec low, high;                                                                  \
      load_pair(type, panel, first_column + pair * LANES, &low, &high);               \
      UNROLL for (int row = 0; row < rows; row++) {                                   \
        totals[chain][row][pair][0] += lhs[row * TILE_STRIDE] * low;             \
        totals[chain][row][pair][1] += lhs[row * TILE_STRIDE] * high;            \
      }                                                                               \
    }                                                                                 \
    lhs++, panel += panel_stride, ahead.at += ahead.step;                          \
  }
  EACH_TOTAL totals[0][row][pair][half] = totals[1][row][pair][half] = (vec){0};
  for (; (HAS_SPARE_REGISTERS || chains == 2) && depth >= 2; depth -= 2) {
    STEP(0)
    STEP(chains - 1)
  }
  _Pragma("GCC unroll 2") for (; depth > 0; depth--) STEP(0)
  if (chains == 2) EACH_TOTAL totals[0][row][pair][half] += totals[1][row][pair][half];
  if (accumulate) EACH_TOTAL totals[0][row][pair][half] += load(SUM);
  EACH_TOTAL store(SUM, totals[0][row][pair][half]);
}

// The passes over the panel each prefetch their part of the next.
INLINE void multiply_rows(const int rows, const char *next, const float *lhs, const enum element type, const char *panel,
                          int64_t panel_stride, int64_t depth, float *sums, int accumulate) {
  const int passes = rows * MAX_PAIRS <= TILE_ROWS ? 1 : MAX_PAIRS, pairs = MAX_PAIRS / passes;
  const int chains = rows * pairs <= TILE_ROWS / 3 ? 2 : 1;
  for (int pass = 0; pass < passes; pass++) {
    struct prefetch ahead = {next + pass * depth * panel_stride / passes, panel_stride / passes};
    multiply_columns(rows, pairs, chains, pass * pairs * LANES, lhs, type, panel, panel_stride, depth, sums, accumulate, ahead);
  }
}

// Row count and type become constants, so that each combination keeps its sums in registers.
#define FOR_TYPE(rows, constant) \
  if (type == constant) multiply_rows(rows, next, lhs, constant, panel, panel_stride, depth, sums, accumulate);
#define FOR_ROWS(count) \
  case count: FOR_TYPE(count, F32) FOR_TYPE(count, F16) FOR_TYPE(count, BF16) FOR_TYPE(count, INT8) break;

void multiply_tile(const char *next, int64_t rows, const float *lhs, enum element type, const char *panel,
                   int64_t panel_stride, int64_t depth, float *sums, int accumulate) {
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
