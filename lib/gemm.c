// The projection of a run of rows. Each chunk of a panel is unpacked once, and multiplied by every tile of the run.
#include "gemm_tile.h"
#include "linear.h"

// Long runs take this many panels at a time, which then share each chunk of the rows while it is in the L2 cache.
#define BATCH_PANELS 2
#define SHORT_RUN 48

// The first `longer` tiles have one row more than the others.
struct tiling {
  int64_t count, rows, longer;
  tile_function *functions[2];
};

INLINE struct tiling tiling_of(enum dot_kind dot, int64_t rows) {
  int64_t count = ceil_div(rows, tile_rows(dot)), least = rows / count;
  return (struct tiling){count, least, rows % count, {choose_tile(dot, least), choose_tile(dot, ceil_div(rows, count))}};
}

void project_rows(const struct linear *op, const struct matrix *matrix, struct range run, struct range panels) {
  const enum dot_kind dot = op->format.dot;
  const int64_t rows = run.end - run.first, batch_panels = rows <= SHORT_RUN ? 1 : BATCH_PANELS;
  const struct tiling tiling = tiling_of(dot, rows);
  const struct place *places = places_of(op) + run.first;
  struct unpacked weights;
  vec sums[BATCH_PANELS][RUN_ROWS][VECTORS];
  // Unpacking prefetches the first half of the next chunk, and the tiles for the second.
  const int64_t half = matrix->chunk_bytes / 2;
  struct gemm_tile tile = {.weights = &weights, .ahead_step = ceil_div(half, tiling.count * STRIPS * op->format.chunk_rows / LINE_ROWS)};
  prefetch_bytes(chunk_at(matrix, panels.first, 0), matrix->chunk_bytes);
  for (int64_t first = panels.first; first < panels.end; first += batch_panels) {
    int64_t end = min(first + batch_panels, panels.end);
    for (int64_t chunk = 0; chunk < matrix->chunks; chunk++) {
      int is_last = chunk + 1 == matrix->chunks;
      for (int64_t panel = first; panel < end; panel++) {
        int64_t next_chunk = panel + 1 < end ? chunk : is_last ? 0 : chunk + 1;
        const char *next = chunk_at(matrix, panel + 1 < end || is_last ? panel + 1 : first, next_chunk);
        unpack_chunk(matrix, dot, panel, chunk, next, &weights);
        tile.ahead = next + half, tile.records = record_at(op, chunk, run.first), tile.sums = sums[panel - first];
        for (int64_t number = 0, row = 0; number < tiling.count; number++) {
          int64_t is_longer = number < tiling.longer, count = tiling.rows + is_longer;
          tile.next_records = row + count < rows ? tile.records + count * RECORD_BYTES[dot] : record_at(op, next_chunk, run.first);
          for (int64_t own = 0; chunk == 0 && own < count; own++) EACH(at, VECTORS) tile.sums[own][at] = splat(0);
          if (is_last) prefetch_outputs(op, places + row, count, panel);
          tiling.functions[is_longer](&tile);
          if (is_last) apply_epilogue(op, places + row, count, panel, (const float *)tile.sums);
          row += count, tile.sums += count, tile.records = tile.next_records;
        }
      }
    }
  }
}
