// The delta rule and the state space scan. A head's columns are independent, so a workgroup takes tiles of them.
//
// A tile stays in the first-level cache through a run of tokens. That costs four multiply-adds for each element
// and token, about what the chunked form does, and gives the same bits however the tokens are cut into calls.
#include "ranges.h"
#include "states.h"

#define VECTORS 4
#define COLUMNS (VECTORS * LANES)

struct tile {
  int64_t head, column, count;
};

// One token: `to` = the state after it, from the state before it in `from`. Their rows are `stride` apart.
INLINE void advance(const struct scan *op, const struct tile *tile, int64_t token, const float *from, float *to,
                    int64_t stride, const int vectors, const int decays_by_row) {
  const int64_t rows = op->key_width, own = token * op->heads + tile->head;
  const int64_t keys = (token * op->key_heads + (op->group_start + tile->head) / op->group) * rows;
  const float *query = op->query + keys, *key = op->key + keys, *decay = op->decay + own * op->decay_width;
  const float *value = op->value + own * op->value_width + tile->column, whole_decay = decay[0];
  vec added[VECTORS], sums[VECTORS] = {0};
  EACH(at, vectors) added[at] = load_some(value + at * LANES, tile->count - at * LANES);
  if (op->is_delta) {
    vec even[VECTORS] = {0}, odd[VECTORS] = {0};  // two sets, to hide the latency of a multiply-add
    int64_t row = 0;
    for (; row + 1 < rows; row += 2) {
      float first = decays_by_row ? key[row] * decay[row] : key[row];
      float second = decays_by_row ? key[row + 1] * decay[row + 1] : key[row + 1];
      EACH(at, vectors) even[at] += first * load(from + row * stride + at * LANES);
      EACH(at, vectors) odd[at] += second * load(from + (row + 1) * stride + at * LANES);
    }
    if (row < rows) EACH(at, vectors) even[at] += key[row] * (decays_by_row ? decay[row] : 1) * load(from + row * stride + at * LANES);
    EACH(at, vectors) added[at] -= (even[at] + odd[at]) * (decays_by_row ? 1 : whole_decay);
  }
  EACH(at, vectors) added[at] *= op->beta[own];
  for (int64_t row = 0; row < rows; row++) {
    const float kept = decays_by_row ? decay[row] : whole_decay, written = key[row], read = query[row];
    EACH(at, vectors) {
      vec element = load(from + row * stride + at * LANES) * kept + written * added[at];
      store(to + row * stride + at * LANES, element);
      sums[at] += read * element;
    }
  }
  float *out = op->states.out + own * op->value_width + tile->column;
  EACH(at, vectors) store_some(out + at * LANES, sums[at], tile->count - at * LANES);
}

static void advance_tile(const struct scan *op, const struct tile *tile, int64_t token, const float *from, float *to, int64_t stride) {
  if (tile->count <= LANES) advance(op, tile, token, from, to, stride, 1, op->decay_width > 1);
  else if (op->decay_width > 1) advance(op, tile, token, from, to, stride, VECTORS, 1);
  else advance(op, tile, token, from, to, stride, VECTORS, 0);
}

// A token's operands are far from the last one's.
INLINE void prefetch_token(const struct scan *op, const struct tile *tile, int64_t token) {
  const int64_t own = token * op->heads + tile->head, rows = op->key_width;
  const int64_t keys = (token * op->key_heads + (op->group_start + tile->head) / op->group) * rows;
  prefetch_bytes(op->query + keys, 4 * rows);
  prefetch_bytes(op->key + keys, 4 * rows);
  prefetch_bytes(op->value + own * op->value_width + tile->column, 4 * tile->count);
  prefetch_bytes(op->states.out + own * op->value_width + tile->column, 4 * tile->count);
  prefetch_bytes(op->decay + own * op->decay_width, 4 * op->decay_width);
}

static void scan_run(const struct scan *op, const struct run *run, const struct tile *tile) {
  const int64_t rows = op->key_width, width = op->value_width, start = tile->head * rows * width + tile->column;
  if (!run->to) {
    copy_rows(op->states.out + (run->first * op->heads + tile->head) * width + tile->column, op->heads * width, 0, 0,
              run->end - run->first, tile->count);
    return;
  }
  if (run->from && run->end == run->first + 1 && tile->count == COLUMNS) {
    if (!tile->column) prefetch_bytes(run->from + start, 4 * rows * width);
    advance_tile(op, tile, run->first, run->from + start, run->to + start, width);
  } else {
    float state[MAX_STATE_ROWS * COLUMNS] ALIGNED;
    const int64_t stride = tile->count <= LANES ? LANES : COLUMNS;
    if (tile->count < stride) copy_rows(state, stride, 0, 0, rows, stride);
    copy_rows(state, stride, run->from ? run->from + start : 0, width, rows, tile->count);
    for (int64_t token = run->first; token < run->end; token++) {
      if (token + 2 < run->end && stride == COLUMNS) prefetch_token(op, tile, token + 2);
      advance_tile(op, tile, token, state, state, stride);
    }
    copy_rows(run->to + start, width, state, stride, rows, tile->count);
  }
  if (run->snapshot) copy_rows(run->snapshot + start, width, run->to + start, width, rows, tile->count);
}

void kvpass_scan(const struct scan *scan) {
  const struct scan op = *scan;
  const int64_t across = ceil_div(op.value_width, COLUMNS);
  const struct range own = workgroup_range(op.heads * across, op.states.work);
  for (int64_t token = 0; token < op.states.work.tokens && own.first < own.end;) {
    struct run run = run_from(&op.states, token, op.heads * op.key_width * op.value_width);
    for (int64_t item = own.first; item < own.end; item++) {
      int64_t column = item % across * COLUMNS;
      scan_run(&op, &run, &(struct tile){item / across, column, min(COLUMNS, op.value_width - column)});
    }
    token = run.end;
  }
}
