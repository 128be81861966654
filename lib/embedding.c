// Looks tokens up in a table packed for kvpass_linear, so that a tied output head is stored once.
#include "matrix.h"
#include "shares.h"

// A column's weight in one row of a group.
INLINE float weight_at(const struct format *format, const char *group, int64_t row, int64_t column) {
  int64_t lane = column % LANES, first = column - lane, codes = 32 / bits_in(format->type);
  if (!is_quantised(format)) {
    vec low, high;
    load_pair(format->type, group, first % (PANEL / 2), &low, &high);
    return column < PANEL / 2 ? low[lane] : high[lane];
  }
  vec values = widen_codes(format->type, (uvec)load(group + codes_at(format) + 4 * (row / codes * PANEL + first)), row % codes);
  if (format->has_zeros) values -= load_int8(group + zeros_at(format) + first) * zero_unit(format->type);
  return (values * load_first(format->scale_type, group + first * size_of(format->scale_type), LANES))[lane];
}

void kvpass_embedding(BUFFER(ids), BUFFER(weight), BUFFER(out), WORK, int64_t depth, int64_t first_id,
                      int64_t rows, WEIGHT_CONSTANTS) {
  const struct format format = FORMAT;
  const char *table = DATA(char, weight);
  struct share own = share_of(tokens, tokens, workgroup, workgroups);
  for (int64_t token = own.first; token < own.end; token++) {
    int64_t id = DATA(int64_t, ids)[token];
    float *out = DATA(float, out) + token * depth;
    if (id < first_id || id >= first_id + rows) {
      for (int64_t at = 0; at < depth; at++) out[at] = 0;
      continue;
    }
    const char *next = table + order_bytes(&format) + (id - first_id) / PANEL * panel_bytes(&format);
    for (int64_t first = 0; first < groups * group; first += group, next += group_bytes(&format)) {
      for (int64_t row = 0; row < group; row++) {
        int64_t column = column_at(&format, table, first + row);
        if (column < depth) out[column] = weight_at(&format, next, row, (id - first_id) % PANEL);
      }
    }
  }
}
