// Divides a projection among its workgroups, in blocks: a run of one expert's rows, by some of its panels.
#include "linear.h"

#define UNPACKING_ROWS 6  // reading and unpacking a panel takes about as long as so many rows' products

struct runs {
  const struct linear *op;
  const struct place *places;  // null for one token, whose rows are not packed
  struct range run;
  int64_t expert, expert_end;
};

// An expert's rows are cut into runs of about equal length, in whole tiles.
INLINE int next_run(struct runs *runs) {
  const struct linear *op = runs->op;
  int64_t first = runs->run.end;
  while (first == runs->expert_end) {
    if (first == rows_of(op)) return 0;
    runs->expert = runs->places ? runs->places[first].expert : expert_of(op, first);
    do runs->expert_end++;
    while (runs->places && runs->expert_end < rows_of(op) && runs->places[runs->expert_end].expert == runs->expert);
    if (runs->expert == op->matrices) first = runs->expert_end;
  }
  int64_t left = runs->expert_end - first;
  runs->run = (struct range){first, first + min(left, round_up(ceil_div(left, ceil_div(left, RUN_ROWS)), tile_rows(op->format.dot)))};
  return 1;
}

INLINE int64_t cost_of(const struct runs *runs) { return runs->run.end - runs->run.first + UNPACKING_ROWS; }

void kvpass_linear(const struct linear *op) {
  const struct runs start = {.op = op, .places = op->work.tokens == 1 ? 0 : places_of(op)};
  int64_t panels = panels_of(op), total = 0, before = 0;
  for (struct runs runs = start; next_run(&runs);) total += panels * cost_of(&runs);
  struct range own = workgroup_range(total, op->work);
  for (struct runs runs = start; before < own.end && next_run(&runs); before += panels * cost_of(&runs)) {
    struct range taken = {ceil_div(max(own.first - before, 0), cost_of(&runs)), min(ceil_div(own.end - before, cost_of(&runs)), panels)};
    if (taken.first >= taken.end) continue;
    const struct matrix matrix = matrix_of(&op->format, op->weight, op->matrices, panels, runs.expert);
    if (runs.run.end - runs.run.first > 1) {
      project_rows(op, &matrix, runs.run, taken);
    } else {
      project_one_row(op, &matrix, runs.places ? runs.places[runs.run.first] : (struct place){runs.run.first, runs.expert}, taken);
    }
  }
}
