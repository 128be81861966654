// Looks tokens up in a table packed for kvpass_linear, so that a tied output head is stored once.
#include "ranges.h"
#include "unpack.h"

static void look_up(const struct embedding *op, const struct matrix *table, int64_t id, float *out) {
  int vector = id % PANEL / LANES;
  for (int64_t chunk = 0; chunk < table->chunks; chunk++) {
    struct unpacked weights;
    unpack_chunk(table, DOT_F32, id / PANEL, chunk, chunk_at(table, id / PANEL, chunk + 1), &weights);
    for (int64_t row = 0; row < rows_in_chunk(&op->format, chunk); row++) {
      int64_t column = column_at(table, chunk * op->format.chunk_rows + row);
      if (column < op->depth) out[column] = float_of(weights.words[vector / 2][row][vector % 2][id % LANES]);
    }
  }
}

void kvpass_embedding(const struct embedding *op) {
  struct range own = workgroup_range(op->work.tokens, op->work);
  const struct matrix table = matrix_of(&op->format, op->weight, 1, ceil_div(op->rows, PANEL), 0);
  for (int64_t token = own.first; token < own.end; token++) {
    int64_t id = op->ids[token];
    float *out = op->out + token * op->depth;
    if (id >= op->first_id && id < op->first_id + op->rows) {
      look_up(op, &table, id - op->first_id, out);
    } else {
      for (int64_t at = 0; at < op->depth; at++) out[at] = 0;
    }
  }
}
