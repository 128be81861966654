// Projections. Work is cut into items of a batch of panels by a tile of tokens; consecutive items share their
// panels, which then stay in the L2 cache.
#include "functions.h"
#include "quantised.h"
#include "shares.h"

#define MAX_BATCH_PANELS 24
#define MIN_BATCH_PANELS 6
#define BATCH_BYTES ((LANES == 16 ? 576 : 384) * 1024)  // a core with AVX-512 has at least 1 MB of L2
#define FEW_TILES 4

struct linear {
  const float *in, *norm_weights, *bias, *residual;
  const char *weight;
  float *out;
  int64_t depth, width;
  struct format format;
  enum norm norm;
  enum activation activation;
  int gated;
  float epsilon;
};

// The rows that one item reads and writes.
struct tile {
  int64_t rows, from[STREAM_ROWS], to[STREAM_ROWS];
  int is_streamed;  // the weights are not likely to be in a cache; otherwise there are at most TILE_ROWS
};

// Copies elements [start, start + count) of one input row, normalised.
INLINE void stage_row(const struct linear *op, const float *row, float centre, float factor, int64_t start,
                      int64_t count, float *to) {
  const float *from = row + start;
  int64_t at = 0;
  if (op->norm == NO_NORM) {
    UNROLL_4 for (; at + LANES <= count; at += LANES) store(to + at, load(from + at));
    for (; at < count; at++) to[at] = from[at];
    return;
  }
  const float *scale = op->norm_weights + start, *shift = op->norm == LAYER_NORM ? scale + op->depth : 0;
  if (shift) {
    for (; at + LANES <= count; at += LANES) {
      store(to + at, (load(from + at) - centre) * factor * load(scale + at) + load(shift + at));
    }
  } else {
    UNROLL_4 for (; at + LANES <= count; at += LANES) store(to + at, load(from + at) * factor * load(scale + at));
  }
  for (; at < count; at++) to[at] = (from[at] - centre) * factor * scale[at] + (shift ? shift[at] : 0);
}

// The same for rows [start, start + count) of the panels, which may be padded and in any order.
static void stage_in_order(const struct linear *op, const float *row, float centre, float factor, int64_t start,
                           int64_t count, float *to) {
  int64_t at = op->format.has_order ? 0 : min(count, max(op->depth - start, 0));
  if (at) stage_row(op, row, centre, factor, start, at, to);
  for (; at < count; at++) {
    int64_t column = column_at(&op->format, op->weight, start + at);
    to[at] = 0;
    if (column < op->depth) stage_row(op, row, centre, factor, column, 1, to + at);
  }
}

// Turns the sums of one token and a batch of panels into outputs. `op` is a copy, which no store can change.
INLINE void finish_row(const struct linear op, const int gated, const enum activation activation, int64_t token,
                       struct share batch, const float *sums) {
  const int columns = gated ? PANEL / 2 : PANEL;
  for (int64_t panel = batch.first; panel < batch.end; panel++, sums += STREAM_ROWS * PANEL) {
    const float *bias = op.bias ? op.bias + panel * PANEL : 0;
    for (int at = 0; at < columns; at += LANES) {
      vec value = activate(activation, bias ? load(sums + at) + load(bias + at) : load(sums + at));
      int up = at + PANEL / 2;
      if (gated) value *= bias ? load(sums + up) + load(bias + up) : load(sums + up);
      int64_t column = panel * columns + at, to = token * op.width + column;
      if (column + LANES <= op.width) {
        store(op.out + to, op.residual ? value + load(op.residual + to) : value);
      } else {
        for (int64_t lane = 0; column + lane < op.width; lane++) {
          op.out[to + lane] = value[lane] + (op.residual ? op.residual[to + lane] : 0);
        }
      }
    }
  }
}

// The two usual kinds of projection get loops of their own.
static void finish(const struct linear *op, int64_t token, struct share batch, const float *sums) {
  if (!op->gated && op->activation == IDENTITY) {
    finish_row(*op, 0, IDENTITY, token, batch, sums);
  } else if (op->gated && op->activation == SILU) {
    finish_row(*op, 1, SILU, token, batch, sums);
  } else {
    finish_row(*op, op->gated, op->activation, token, batch, sums);
  }
}

// One run of the depth: its input rows, and the sums of a batch of panels so far.
struct chunk {
  const char *weight;  // in the batch's first panel
  int64_t groups;
  int is_first, is_last;
  float staged[STREAM_ROWS * STAGED_STRIDE] ALIGNED, sums[MAX_BATCH_PANELS][STREAM_ROWS][PANEL] ALIGNED;
  struct summary summaries[STREAM_ROWS * ROW_GROUPS];
};

// A Zen 3 core reads a few long streams, which its own prefetcher follows, a third faster than one. So each panel
// is cut into STREAMS pieces, and each stream takes a run of them. The pieces' sums are kept apart, as if they were
// rows, and meet in one order however the panels were dealt out.
static void multiply_one_row(const struct format *format, struct chunk *chunk, int64_t panels) {
  // A long group left over would break the streams.
  int64_t length = is_quantised(format) && chunk->groups % STREAMS ? 0 : chunk->groups / STREAMS;
  int64_t done = STREAMS * length, bytes = group_bytes(format);
  for (int64_t step = 0; step < panels && length; step++) {
    struct piece pieces[STREAMS];
    EACH(stream, STREAMS) {
      int64_t panel = (stream * panels + step) / STREAMS, part = (stream * panels + step) % STREAMS;
      pieces[stream] = (struct piece){chunk->weight + panel * panel_bytes(format) + part * length * bytes, part * length,
                                      chunk->sums[panel][part]};
    }
    if (is_quantised(format)) {
      multiply_group_pieces(format, pieces, chunk->staged, chunk->summaries, length);
    } else {
      multiply_pieces(format->type, pieces, chunk->staged, length);
    }
  }
  for (int64_t panel = 0; panel < panels && done < chunk->groups; panel++) {
    const char *rest = chunk->weight + panel * panel_bytes(format) + done * bytes;
    const float *staged = chunk->staged + done * format->group;
    if (is_quantised(format)) {
      multiply_groups(format, 1, staged, chunk->summaries + done, rest, chunk->groups - done, chunk->sums[panel][0], NOTHING);
    } else {
      multiply_tile(1, staged, format->type, rest, bytes, chunk->groups - done, chunk->sums[panel][0], PANEL, 1, NOTHING);
    }
  }
}

// Here each stream takes a run of whole panels.
static void multiply_few_rows(const struct format *format, struct chunk *chunk, int64_t rows, int64_t panels) {
  int64_t run = panels / STREAMS;
  for (int64_t step = 0; step < run + panels % STREAMS; step++) {
    struct piece pieces[STREAMS];
    int64_t count = step < run ? STREAMS : 1, first = step < run ? step : step + (STREAMS - 1) * run;
    for (int64_t stream = 0; stream < count; stream++) {
      int64_t panel = first + stream * run;
      pieces[stream] = (struct piece){chunk->weight + panel * panel_bytes(format), 0, chunk->sums[panel][0]};
    }
    multiply_side_by_side(rows, count, format->type, pieces, chunk->staged, chunk->groups);
  }
}

INLINE void prefetch_outputs(const struct linear *op, const struct tile *tile, int64_t panel) {
  int64_t columns = op->gated ? PANEL / 2 : PANEL;
  for (int64_t row = 0; row < tile->rows; row++) {
    for (int64_t at = tile->to[row] * op->width + panel * columns, end = at + columns; at < end; at += 16) {
      __builtin_prefetch(op->out + at, 1, 2);
      if (op->residual) __builtin_prefetch(op->residual + at, 0, 2);
    }
  }
}

// A batch takes a chunk of each panel in turn, then their next chunks; the next batch follows its last panel.
INLINE const char *read_after(const struct format *format, const struct chunk *chunk, int64_t panel, int64_t panels) {
  if (panel + 1 < panels) return chunk->weight + (panel + 1) * panel_bytes(format);
  return chunk->weight + (chunk->is_last ? panel * panel_bytes(format) : 0) + chunk->groups * group_bytes(format);
}

// Meanwhile, `later` moves on through the next tile's input.
static void multiply_rows(const struct linear *op, struct chunk *chunk, struct share batch, const struct tile *tile,
                          struct prefetch *later) {
  const struct format *format = &op->format;
  for (int64_t panel = 0; panel < batch.end - batch.first; panel++) {
    const char *weight = chunk->weight + panel * panel_bytes(format);
    float *sums = chunk->sums[panel][0];
    if (chunk->is_last && !tile->is_streamed) prefetch_outputs(op, tile, batch.first + panel);
    if (is_quantised(format)) {
      multiply_groups(format, tile->rows, chunk->staged, chunk->summaries, weight, chunk->groups, sums, *later);
    } else if (tile->is_streamed) {
      multiply_stream(tile->rows, chunk->staged, format->type, weight, chunk->groups, sums,
                      read_after(format, chunk, panel, batch.end - batch.first));
    } else {
      multiply_tile(tile->rows, chunk->staged, format->type, weight, group_bytes(format), chunk->groups, sums, PANEL, !chunk->is_first, *later);
    }
    later->at += later->step * chunk->groups * format->group;
  }
}

// Memory then works while the input is staged, and the streams' own prefetching starts where this ends.
INLINE void prefetch_streams(const struct linear *op, struct share batch) {
  int64_t bytes = panel_bytes(&op->format);
  const char *first = op->weight + order_bytes(&op->format) + batch.first * bytes;
  EACH(stream, STREAMS) {
    const char *start = first + (batch.end - batch.first) * bytes * stream / STREAMS;
    for (int at = 0; at < NEAR_BYTES; at += 64) __builtin_prefetch(start + at);
  }
}

static void run_item(const struct linear *op, const struct tile *tile, struct share batch) {
  const struct format *format = &op->format;
  int64_t rows = tile->rows, panels = batch.end - batch.first;
  if (rows == 1) prefetch_streams(op, batch);
  struct chunk chunk;
  float centres[STREAM_ROWS], factors[STREAM_ROWS];
  for (int64_t row = 0; row < rows; row++) {
    const float *from = op->in + tile->from[row] * op->depth;
    centres[row] = op->norm == LAYER_NORM ? mean_of(from, op->depth) : 0;
    factors[row] = op->norm == NO_NORM ? 1 : inverse_deviation(from, op->depth, centres[row], op->epsilon);
  }
  int only_adds = rows == 1 || tile->is_streamed || is_quantised(format);
  for (int64_t panel = 0; only_adds && panel < panels; panel++) {
    for (int64_t row = 0; row < (rows == 1 ? STREAMS : rows); row++) {
      EACH(vector, PANEL / LANES) store(chunk.sums[panel][row] + vector * LANES, splat(0));
    }
  }
  struct prefetch later = {(const char *)(op->in + (tile->from[rows - 1] + 1) * op->depth),
                           min(ceil_div(TILE_ROWS * sizeof(float), panels), LATER_STEP)};
  // A single row may use the whole staging area, and then reads each panel whole.
  int64_t longest = (rows == 1 ? STREAM_ROWS * STAGED_DEPTH : STAGED_DEPTH) / format->group;
  int64_t step = round_up(ceil_div(format->groups, ceil_div(format->groups, longest)), is_quantised(format) ? 1 : LANES);
  for (int64_t start = 0; start < format->groups; start += step) {
    chunk.groups = min(step, format->groups - start);
    chunk.is_first = start == 0, chunk.is_last = start + step >= format->groups;
    chunk.weight = op->weight + order_bytes(format) + batch.first * panel_bytes(format) + start * group_bytes(format);
    for (int64_t row = 0; row < rows; row++) {
      float *staged = chunk.staged + row * STAGED_STRIDE;
      stage_in_order(op, op->in + tile->from[row] * op->depth, centres[row], factors[row], start * format->group,
                     chunk.groups * format->group, staged);
      if (is_quantised(format)) summarise_groups(format, staged, chunk.groups, chunk.summaries + row * ROW_GROUPS);
    }
    if (rows == 1) {
      multiply_one_row(format, &chunk, panels);
    } else if (rows <= FEW_ROWS && tile->is_streamed && !is_quantised(format)) {
      multiply_few_rows(format, &chunk, rows, panels);
    } else {
      multiply_rows(op, &chunk, batch, tile, &later);
    }
  }
  for (int64_t panel = 0; rows == 1 && panel < panels; panel++) {
    float(*sums)[PANEL] = chunk.sums[panel];
    for (int part = 1; part < STREAMS; part++) {
      for (int at = 0; at < PANEL; at += LANES) store(sums[0] + at, load(sums[0] + at) + load(sums[part] + at));
    }
  }
  for (int64_t row = 0; row < rows; row++) finish(op, tile->to[row], batch, chunk.sums[0][row]);
}

static void run_tokens(const struct linear *op, struct share tokens, struct share batch, int is_streamed) {
  struct tile tile;
  tile.is_streamed = is_streamed;
  tile.rows = tokens.end - tokens.first;
  for (int64_t row = 0; row < tile.rows; row++) tile.from[row] = tile.to[row] = tokens.first + row;
  run_item(op, &tile, batch);
}

INLINE int64_t panels_in_batch(const struct linear *op) {
  return min(max(BATCH_BYTES / panel_bytes(&op->format), MIN_BATCH_PANELS), MAX_BATCH_PANELS);
}

void kvpass_linear(BUFFER(input), BUFFER(norm_weights), BUFFER(weight), BUFFER(bias), BUFFER(residual),
                   BUFFER(out), WORK, int64_t depth, int64_t width, WEIGHT_CONSTANTS, int64_t norm,
                   int64_t has_bias, int64_t activation, int64_t gated, int64_t has_residual,
                   float epsilon) {
  const struct linear op = {
      .in = DATA(float, input),
      .norm_weights = DATA(float, norm_weights),
      .bias = has_bias ? DATA(float, bias) : 0,
      .residual = has_residual ? DATA(float, residual) : 0,
      .weight = DATA(char, weight),
      .out = DATA(float, out),
      .depth = depth,
      .width = width,
      .format = FORMAT,
      .norm = norm,
      .activation = activation,
      .gated = gated,
      .epsilon = epsilon,
  };
  int64_t panels = ceil_div(width, gated ? PANEL / 2 : PANEL), tiles = ceil_div(tokens, TILE_ROWS);
  int64_t batch_panels = tokens == 1 ? MAX_BATCH_PANELS : panels_in_batch(&op);
  if (tiles <= FEW_TILES) {
    // The panels alone must keep every worker equally busy.
    struct share own = share_of(panels, tokens, workgroup, workgroups);
    for (int64_t panel = own.first; panel < own.end; panel += batch_panels) {
      struct share batch = {panel, min(panel + batch_panels, own.end)};
      for (int64_t stream = 0, streams = ceil_div(tokens, STREAM_ROWS); stream < streams; stream++) {
        run_tokens(&op, part_of(tokens, stream, streams), batch, 1);
      }
    }
    return;
  }
  int64_t batches = ceil_div(panels, batch_panels);
  struct share own = share_of(batches * tiles, tokens, workgroup, workgroups);
  for (int64_t item = own.first; item < own.end; item++) {
    int64_t first = item % tiles * TILE_ROWS;
    run_tokens(&op, (struct share){first, min(first + TILE_ROWS, tokens)}, part_of(panels, item / tiles, batches), 0);
  }
}

struct routing {
  const int64_t *experts;
  int64_t rows, choices, matrices;
};

INLINE int64_t expert_of(const struct routing *routing, int64_t row) {
  return routing->experts ? routing->experts[row] : row % routing->choices;
}

// The first expert after `last` that some row has chosen; `matrices` if there is none.
static int64_t next_chosen(const struct routing *routing, int64_t last) {
  int64_t next = routing->matrices;
  for (int64_t row = 0; row < routing->rows && next > last + 1; row++) {
    if (expert_of(routing, row) > last) next = min(next, expert_of(routing, row));
  }
  return next;
}

// Work is divided over the panels of the chosen experts, and all of an expert's rows share one reading of it.
void kvpass_expert_linear(BUFFER(input), BUFFER(experts), BUFFER(weight), BUFFER(bias), BUFFER(out), WORK,
                          int64_t depth, int64_t width, WEIGHT_CONSTANTS, int64_t has_bias, int64_t activation,
                          int64_t gated, int64_t matrices, int64_t choices, int64_t input_rows, int64_t has_experts) {
  struct linear op = {.in = DATA(float, input), .out = DATA(float, out), .depth = depth, .width = width,
                      .format = FORMAT, .activation = activation, .gated = gated};
  const struct routing routing = {has_experts ? DATA(int64_t, experts) : 0, tokens * choices, choices, matrices};
  int64_t panels = ceil_div(width, gated ? PANEL / 2 : PANEL), batch_panels = panels_in_batch(&op), chosen = 0;
  for (int64_t expert = -1; (expert = next_chosen(&routing, expert)) < matrices;) chosen++;
  struct share own = share_of(chosen * panels, tokens, workgroup, workgroups);
  for (int64_t before = 0, expert = -1; before < own.end; before += panels) {
    expert = next_chosen(&routing, expert);
    op.weight = DATA(char, weight) + expert * (order_bytes(&op.format) + panels * panel_bytes(&op.format));
    op.bias = has_bias ? DATA(float, bias) + expert * panels * PANEL : 0;
    int64_t end = min(own.end - before, panels);
    for (int64_t panel = max(own.first - before, 0); panel < end; panel += batch_panels) {
      struct tile tile;
      tile.rows = 0, tile.is_streamed = 1;
      for (int64_t row = 0; row < routing.rows; row++) {
        if (expert_of(&routing, row) == expert) {
          tile.from[tile.rows] = input_rows == 1 ? row / choices : row;
          tile.to[tile.rows++] = row;
        }
        if (tile.rows == STREAM_ROWS || (tile.rows && row + 1 == routing.rows)) {
          run_item(&op, &tile, (struct share){panel, min(panel + batch_panels, end)});
          tile.rows = 0;
        }
      }
    }
  }
}
