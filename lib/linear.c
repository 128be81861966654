// Projections. Work is cut into items of a few panels by a tile of tokens; consecutive items share their
// panels, which then stay in the L2 cache.
#include "functions.h"
#include "shares.h"
#include "tile.h"

#define MAX_GROUP_PANELS 24
#define MIN_GROUP_PANELS 6
#define GROUP_BYTES (384 * 1024)
#define FEW_TILES 4

struct linear {
  const float *in, *norm_weights, *bias, *residual;
  const char *weight;
  float *out;
  int64_t depth, width;
  enum element weight_type;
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
    for (; at + LANES <= count; at += LANES) store(to + at, load(from + at));
    for (; at < count; at++) to[at] = from[at];
    return;
  }
  const float *scale = op->norm_weights + start, *shift = op->norm == LAYER_NORM ? scale + op->depth : 0;
  for (; at + LANES <= count; at += LANES) {
    vec scaled = (load(from + at) - centre) * factor * load(scale + at);
    store(to + at, shift ? scaled + load(shift + at) : scaled);
  }
  for (; at < count; at++) to[at] = (from[at] - centre) * factor * scale[at] + (shift ? shift[at] : 0);
}

// Turns the sums of one token and one panel into outputs.
INLINE void finish_panel(const struct linear *op, int64_t token, int64_t panel, const float *sums) {
  int64_t columns = op->gated ? PANEL / 2 : PANEL;
  const float *bias = op->bias ? op->bias + panel * PANEL : 0;
  for (int64_t at = 0; at < columns; at += LANES) {
    vec value = activate(op->activation, bias ? load(sums + at) + load(bias + at) : load(sums + at));
    int64_t up = at + PANEL / 2;
    if (op->gated) value *= bias ? load(sums + up) + load(bias + up) : load(sums + up);
    int64_t column = panel * columns + at, to = token * op->width + column;
    if (column + LANES <= op->width) {
      store(op->out + to, op->residual ? value + load(op->residual + to) : value);
    } else {
      for (int64_t lane = 0; column + lane < op->width; lane++) {
        op->out[to + lane] = value[lane] + (op->residual ? op->residual[to + lane] : 0);
      }
    }
  }
}

static void run_item(const struct linear *op, const struct tile *tile, struct share group) {
  int64_t rows = tile->rows;
  int64_t first_panel = group.first, panels = group.end - group.first;
  float staged[STREAM_ROWS * STAGED_STRIDE] ALIGNED, sums[MAX_GROUP_PANELS][STREAM_ROWS][PANEL] ALIGNED;
  float centres[STREAM_ROWS], factors[STREAM_ROWS];
  for (int64_t row = 0; row < rows; row++) {
    const float *from = op->in + tile->from[row] * op->depth;
    centres[row] = op->norm == LAYER_NORM ? mean_of(from, op->depth) : 0;
    factors[row] = op->norm == NO_NORM ? 1 : inverse_deviation(from, op->depth, centres[row], op->epsilon);
  }
  // A single row may use the whole staging area, and then reads each panel whole.
  int64_t longest = rows == 1 ? STREAM_ROWS * STAGED_DEPTH : STAGED_DEPTH;
  int64_t step = round_up(ceil_div(op->depth, ceil_div(op->depth, longest)), LANES);
  int64_t stride = PANEL * size_of(op->weight_type);
  for (int64_t start = 0; start < op->depth; start += step) {
    int64_t count = min(step, op->depth - start);
    for (int64_t row = 0; row < rows; row++) {
      stage_row(op, op->in + tile->from[row] * op->depth, centres[row], factors[row], start, count,
                staged + row * STAGED_STRIDE);
    }
    for (int64_t panel = 0; panel < panels; panel++) {
      const char *weight = op->weight + ((first_panel + panel) * op->depth + start) * stride;
      if (tile->is_streamed) {
        multiply_stream(rows, staged, op->weight_type, weight, count, sums[panel][0], start > 0);
      } else {
        multiply_tile(rows, staged, op->weight_type, weight, stride, count, sums[panel][0], PANEL, start > 0);
      }
      for (int64_t row = 0; start + count == op->depth && row < rows; row++) {
        finish_panel(op, tile->to[row], first_panel + panel, sums[panel][row]);
      }
    }
  }
}

static void run_tokens(const struct linear *op, struct share tokens, struct share group, int is_streamed) {
  struct tile tile;
  tile.is_streamed = is_streamed;
  tile.rows = tokens.end - tokens.first;
  for (int64_t row = 0; row < tile.rows; row++) tile.from[row] = tile.to[row] = tokens.first + row;
  run_item(op, &tile, group);
}

INLINE int64_t panels_in_group(const struct linear *op) {
  int64_t fitting = GROUP_BYTES / (op->depth * PANEL * size_of(op->weight_type));
  return min(max(fitting, MIN_GROUP_PANELS), MAX_GROUP_PANELS);
}

void kvpass_linear(BUFFER(input), BUFFER(norm_weights), BUFFER(weight), BUFFER(bias), BUFFER(residual),
                   BUFFER(out), WORK, int64_t depth, int64_t width, int64_t weight_type, int64_t norm,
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
      .weight_type = weight_type,
      .norm = norm,
      .activation = activation,
      .gated = gated,
      .epsilon = epsilon,
  };
  int64_t panels = ceil_div(width, gated ? PANEL / 2 : PANEL), tiles = ceil_div(tokens, TILE_ROWS);
  int64_t group_panels = panels_in_group(&op);
  if (tiles <= FEW_TILES) {
    // The panels alone must keep every worker equally busy.
    struct share own = share_of(panels, workgroup, workgroups);
    for (int64_t panel = own.first; panel < own.end; panel += group_panels) {
      struct share group = {panel, min(panel + group_panels, own.end)};
      for (int64_t stream = 0, streams = ceil_div(tokens, STREAM_ROWS); stream < streams; stream++) {
        run_tokens(&op, part_of(tokens, stream, streams), group, 1);
      }
    }
    return;
  }
  int64_t groups = ceil_div(panels, group_panels);
  struct share own = share_of(groups * tiles, workgroup, workgroups);
  for (int64_t item = own.first; item < own.end; item++) {
    run_tokens(&op, part_of(tokens, item % tiles, tiles), part_of(panels, item / tiles, groups), 0);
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
                          int64_t depth, int64_t width, int64_t weight_type, int64_t has_bias, int64_t activation,
                          int64_t gated, int64_t matrices, int64_t choices, int64_t input_rows, int64_t has_experts) {
  struct linear op = {.in = DATA(float, input), .out = DATA(float, out), .depth = depth, .width = width,
                      .weight_type = weight_type, .activation = activation, .gated = gated};
  const struct routing routing = {has_experts ? DATA(int64_t, experts) : 0, tokens * choices, choices, matrices};
  int64_t panels = ceil_div(width, gated ? PANEL / 2 : PANEL), group_panels = panels_in_group(&op), chosen = 0;
  for (int64_t expert = -1; (expert = next_chosen(&routing, expert)) < matrices;) chosen++;
  struct share own = share_of(chosen * panels, workgroup, workgroups);
  for (int64_t before = 0, expert = -1; before < own.end; before += panels) {
    expert = next_chosen(&routing, expert);
    op.weight = DATA(char, weight) + expert * panels * depth * PANEL * size_of(weight_type);
    op.bias = has_bias ? DATA(float, bias) + expert * panels * PANEL : 0;
    int64_t end = min(own.end - before, panels);
    for (int64_t panel = max(own.first - before, 0); panel < end; panel += group_panels) {
      struct tile tile;
      tile.rows = 0, tile.is_streamed = 1;
      for (int64_t row = 0; row < routing.rows; row++) {
        if (expert_of(&routing, row) == expert) {
          tile.from[tile.rows] = input_rows == 1 ? row / choices : row;
          tile.to[tile.rows++] = row;
        }
        if (tile.rows == STREAM_ROWS || (tile.rows && row + 1 == routing.rows)) {
          run_item(&op, &tile, (struct share){panel, min(panel + group_panels, end)});
          tile.rows = 0;
        }
      }
    }
  }
}
