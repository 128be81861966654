// Looks tokens up in a table packed for kvpass_linear, so that a tied output head is stored once.
#include "shares.h"

void kvpass_embedding(BUFFER(ids), BUFFER(weight), BUFFER(out), WORK, int64_t depth, int64_t first_id,
                      int64_t rows, int64_t weight_type) {
  int64_t stride = PANEL * size_of(weight_type);
  struct share own = share_of(tokens, workgroup, workgroups);
  for (int64_t token = own.first; token < own.end; token++) {
    int64_t id = DATA(int64_t, ids)[token];
    float *out = DATA(float, out) + token * depth;
    if (id < first_id || id >= first_id + rows) {
      for (int64_t at = 0; at < depth; at++) out[at] = 0;
      continue;
    }
    int64_t column = (id - first_id) % PANEL, lane = column % LANES;
    const char *panel = DATA(char, weight) + (id - first_id) / PANEL * depth * stride;
    for (int64_t at = 0; at < depth; at++) {
      vec low, high;
      load_pair(weight_type, panel + at * stride, column % (PANEL / 2) - lane, &low, &high);
      out[at] = column < PANEL / 2 ? low[lane] : high[lane];
    }
  }
}
