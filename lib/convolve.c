// The short causal convolution. A workgroup takes some channels, a block at a time, through all tokens.
#include "functions.h"
#include "ranges.h"
#include "states.h"

#define PAST_FLOATS (MAX_STATE_ROWS * 64)
#define LINE 16  // the channels in a cache line, which two workgroups should not share

// `count` channels from `first` on. The inputs before the token `start` are the rows before `past_end`.
struct block {
  const struct convolution *op;
  const float *past_end;
  int64_t first, count, start;
};

INLINE const float *input_at(const struct block *block, int64_t token) {
  return token >= block->start ? block->op->input + token * block->op->channels + block->first
                               : block->past_end - (block->start - token) * block->count;
}

INLINE void convolve_token(const struct block *block, int64_t token, const int taps, const enum activation activation) {
  const struct convolution *op = block->op;
  const float *weight = op->weight + block->first, *bias = op->bias ? op->bias + block->first : 0;
  float *out = op->states.out + token * op->channels + block->first;
  int64_t channels = op->channels, dilation = op->dilation, count = block->count;
  for (int64_t at = 0; at < count; at += LANES) {
    vec sum = bias ? load_some(bias + at, count - at) : splat(0);
    UNROLL_4 for (int tap = 0; tap < taps; tap++) {
      const float *input = input_at(block, token - (taps - 1 - tap) * dilation);
      sum += load_some(input + at, count - at) * load_some(weight + tap * channels + at, count - at);
    }
    store_some(out + at, activate(activation, sum), count - at);
  }
}

static void convolve_run(const struct convolution *op, const struct run *run, int64_t first, int64_t count) {
  float past[PAST_FLOATS] ALIGNED;
  int64_t rows = (op->taps - 1) * op->dilation, channels = op->channels;
  if (!run->to) {
    copy_rows(op->states.out + run->first * channels + first, channels, 0, 0, run->end - run->first, count);
    return;
  }
  copy_rows(past, count, run->from ? run->from + first : 0, channels, rows, count);
  const struct block block = {op, past + rows * count, first, count, run->first};
  for (int64_t token = run->first; token < run->end; token++) {
    if (token + 2 < run->end) prefetch_bytes(input_at(&block, token + 2), 4 * count);
    if (op->taps == 4 && op->activation == SILU) convolve_token(&block, token, 4, SILU);
    else convolve_token(&block, token, op->taps, op->activation);
  }
  for (int64_t row = 0; row < rows; row++) {
    copy_rows(run->to + row * channels + first, 0, input_at(&block, run->end - rows + row), 0, 1, count);
  }
  if (run->snapshot) copy_rows(run->snapshot + first, channels, run->to + first, channels, rows, count);
}

void kvpass_convolve(const struct convolution *convolution) {
  const struct convolution op = *convolution;
  int64_t rows = (op.taps - 1) * op.dilation, most = min(PAST_FLOATS / rows / LINE * LINE, 1024);
  struct range own = workgroup_range(ceil_div(op.channels, LINE), op.states.work);
  int64_t end = min(own.end * LINE, op.channels);
  for (int64_t token = 0; token < op.states.work.tokens && own.first < own.end;) {
    struct run run = run_from(&op.states, token, rows * op.channels);
    for (int64_t first = own.first * LINE; first < end; first += most) convolve_run(&op, &run, first, min(most, end - first));
    token = run.end;
  }
}
