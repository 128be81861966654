#include "tile.h"

#include "shares.h"

#define HALF (PANEL / 2)
#define MAX_PAIRS (HALF / LANES)
#define CHUNK_DEPTH 192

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
    FOR_TYPE(count, F32) FOR_TYPE(count, F16) FOR_TYPE(count, BF16) FOR_TYPE(count, BF16_PAIRS) \
    FOR_TYPE(count, INT8) break;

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
  if (is_full && type == BF16_PAIRS) {
    multiply_full_tile(staged, BF16_PAIRS, panel, depth, sums, sums_stride, accumulate, later);
  } else if (is_full && type == F16) {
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

INLINE void multiply_typed_pieces(const int rows, const int count, const enum element type, const struct piece *pieces,
                                  const float *staged, int64_t depth) {
  vec totals[STREAMS][TILE_ROWS][MAX_PAIRS][2];
  EACH(piece, count) EACH(row, rows) EACH(pair, MAX_PAIRS) EACH(half, 2) totals[piece][row][pair][half] = splat(0);
  for (int64_t at = 0; at < depth; at++) {
    EACH(piece, count) {
      const char *weights = pieces[piece].weight + at * PANEL * size_of(type);
      const float *inputs = staged + (rows == 1 ? pieces[piece].first : 0) + at;
      EACH(line, PANEL * size_of(type) / 64) __builtin_prefetch(weights + NEAR_BYTES + 64 * line);
      EACH(pair, MAX_PAIRS) {
        vec low, high;
        load_pair(type, weights, pair * LANES, &low, &high);
        EACH(row, rows) {
          totals[piece][row][pair][0] += inputs[row * STAGED_STRIDE] * low;
          totals[piece][row][pair][1] += inputs[row * STAGED_STRIDE] * high;
        }
      }
    }
  }
  EACH(piece, count) EACH(row, rows) EACH(pair, MAX_PAIRS) EACH(half, 2) {
    float *sum = pieces[piece].sums + row * PANEL + pair * LANES + half * HALF;
    store(sum, load(sum) + totals[piece][row][pair][half]);
  }
}

INLINE void multiply_any_pieces(const int rows, const int count, enum element type, const struct piece *pieces,
                                const float *staged, int64_t depth) {
  if (type == F32) multiply_typed_pieces(rows, count, F32, pieces, staged, depth);
  if (type == F16) multiply_typed_pieces(rows, count, F16, pieces, staged, depth);
  if (type == BF16_PAIRS) multiply_typed_pieces(rows, count, BF16_PAIRS, pieces, staged, depth);
}

void multiply_pieces(enum element type, const struct piece *pieces, const float *staged, int64_t depth) {
  if (STREAMS == 1) {
    multiply_tile(1, staged, type, pieces->weight, PANEL * size_of(type), depth, pieces->sums, PANEL, 1, NOTHING);
    return;
  }
  multiply_any_pieces(1, STREAMS, type, pieces, staged, depth);
}

void multiply_side_by_side(int64_t rows, int64_t count, enum element type, const struct piece *pieces,
                           const float *staged, int64_t depth) {
#define FOR_FEW(few)                                                             \
  if (few <= FEW_ROWS && rows == few) {                                          \
    count == 1 ? multiply_any_pieces(few, 1, type, pieces, staged, depth)        \
               : multiply_any_pieces(few, STREAMS, type, pieces, staged, depth); \
  }
  _Static_assert(FEW_ROWS <= 6, "a count of rows has no case");
  FOR_FEW(2) FOR_FEW(3) FOR_FEW(4) FOR_FEW(5) FOR_FEW(6)
}

// Rows that do not fit the registers take several passes over the weights, and memory would stand idle in all
// but the first. So they take turns at a short chunk, and each fetches its share of the next.
void multiply_stream(int64_t rows, const float *staged, enum element type, const char *panel, int64_t depth,
                     float *sums, const char *next) {
  int64_t stride = PANEL * size_of(type), tiles = ceil_div(rows, TILE_ROWS), step = stride / tiles;
  if (tiles == 1 && passes_over_panel(rows) == 1) {
    multiply_tile(rows, staged, type, panel, stride, depth, sums, PANEL, 1, NOTHING);
    return;
  }
  for (int64_t chunk = 0, chunks = ceil_div(depth, CHUNK_DEPTH); chunk < chunks; chunk++) {
    struct share span = part_of(depth, chunk, chunks);
    int64_t count = span.end - span.first;
    const char *following = span.end < depth ? panel + span.end * stride : next;
    for (int64_t tile = 0; tile < tiles; tile++) {
      struct share own = part_of(rows, tile, tiles);
      struct prefetch ahead = {following + tile * count * step, step};
      multiply(own.end - own.first, staged + own.first * STAGED_STRIDE + span.first, type, panel + span.first * stride,
               stride, count, sums + own.first * PANEL, PANEL, 1, ahead, (struct prefetch){panel, 0});
    }
  }
}
