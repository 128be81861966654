// The online softmax of a tile's queries, a span of scores at a time.
#ifndef KVPASS_SOFTMAX_H
#define KVPASS_SOFTMAX_H

#include "functions.h"
#include "tile.h"

struct softmax {
  int64_t first, end;  // the cache rows that this query sees
  float row_max, total;
  float slope, past_end;  // for ALiBi: the penalty for each row, and the rows from the last one seen to the query
};

// Caps, biases and masks one query's scores for the cache rows from `start`, up to a whole vector.
INLINE void adjust_scores(const struct softmax *softmax, float *scores, int64_t start, int64_t count, float soft_cap) {
  int64_t first = min(max(softmax->first - start, 0), count), end = min(max(softmax->end - start, first), count);
  for (int64_t at = 0; soft_cap != 0 && at < count; at += LANES) {
    store(scores + at, soft_cap * tanh_of(load(scores + at) / soft_cap));
  }
  for (int64_t at = first; softmax->slope != 0 && at < end; at++) {
    scores[at] += softmax->slope * ((float)(int32_t)(start + at + 1 - softmax->end) - softmax->past_end);
  }
  ivec lanes;
  EACH(lane, LANES) lanes[lane] = lane;
  const vec unseen = splat(-__builtin_inff());
  for (int at = 0; at < first; at += LANES) {
    store(scores + at, select_lanes((uvec)(lanes + at < (int)first), unseen, load(scores + at)));
  }
  for (int at = end - end % LANES; at < count; at += LANES) {
    store(scores + at, select_lanes((uvec)(lanes + at >= (int)end), unseen, load(scores + at)));
  }
}

// The largest score. It skips a NaN, which then propagates through its weight and the total.
INLINE float max_of(const float *scores, int64_t count, float so_far) {
  vec maxima[INTERLEAVED];
  EACH(each, INTERLEAVED) maxima[each] = splat(so_far);
  int64_t at = 0;
  for (; at + INTERLEAVED * LANES <= count; at += INTERLEAVED * LANES) {
    EACH(each, INTERLEAVED) maxima[each] = maximum(load(scores + at + each * LANES), maxima[each]);
  }
  for (; at < count; at += LANES) maxima[0] = maximum(load(scores + at), maxima[0]);
  EACH(each, INTERLEAVED - 1) maxima[0] = maximum(maxima[0], maxima[each + 1]);
  return max_lanes(maxima[0]);
}

INLINE vec exponentiate_vectors(const int vectors, float *scores, float row_max, vec *squares) {
  vec weights[INTERLEAVED];
  EACH(each, vectors) weights[each] = load(scores + each * LANES) - row_max;
  exps_of_negative(vectors, weights);
  EACH(each, vectors) store(scores + each * LANES, weights[each]);
  if (squares) EACH(each, vectors) *squares += weights[each] * weights[each];
  EACH(each, vectors - 1) weights[0] += weights[each + 1];
  return weights[0];
}

// Returns the weights' sum, and adds to any `squares` of theirs.
INLINE float exponentiate(float *scores, int64_t count, float row_max, vec *squares) {
  vec totals = {0};
  int64_t at = 0;
  for (; at + INTERLEAVED * LANES <= count; at += INTERLEAVED * LANES) totals += exponentiate_vectors(INTERLEAVED, scores + at, row_max, squares);
  for (; at < count; at += LANES) totals += exponentiate_vectors(1, scores + at, row_max, squares);
  return sum_lanes(totals);
}

// Turns a tile's rows of scores into weights, and rescales their outputs so far. Each step is done for all rows before
// the next, to hide its latency.
INLINE void update_softmax(struct softmax *softmaxes, int64_t rows, float *scores, int64_t start, int64_t count, float soft_cap,
                  float *outputs, int64_t output_width) {
  float decays[(TILE_ROWS + LANES - 1) / LANES * LANES] ALIGNED = {0};
  for (int64_t row = 0; row < rows; row++) {
    adjust_scores(&softmaxes[row], scores + row * TILE_STRIDE, start, count, soft_cap);
    float row_max = max_of(scores + row * TILE_STRIDE, count, softmaxes[row].row_max);
    decays[row] = softmaxes[row].row_max - row_max;
    softmaxes[row].row_max = row_max;
  }
  for (int64_t row = 0; row < rows; row += LANES) store(decays + row, exp_of_negative(load(decays + row)));
  for (int64_t row = 0; row < rows; row++, scores += TILE_STRIDE, outputs += TILE_STRIDE) {
    softmaxes[row].total = softmaxes[row].total * decays[row] + exponentiate(scores, count, softmaxes[row].row_max, 0);
    for (int64_t at = 0; at < output_width; at += LANES) store(outputs + at, load(outputs + at) * decays[row]);
  }
}

#endif
