// Attention in f32, straight from the cache. In a long call, each span of the cache serves several tiles of queries.
#include "queries.h"
#include "spans.h"

// Split-KV: whichever workgroup finishes a query's last part merges them all, always in the same order.
static void write_part(const struct attention *attention, struct cursor query, int64_t part, int64_t parts, float *sums,
                       float row_max, float total) {
  int64_t heads = attention->heads.query_heads, width = attention->heads.value_width, stride = heads * (width + 2);
  int64_t slot = query.token * most_parts(&attention->heads);
  float *first = attention->heads.partials + heads * PART_SLOTS + slot * stride + query.head * (width + 2), *own = first + part * stride;
  for (int64_t at = 0; at < width; at++) own[at] = sums[at], sums[at] = 0;
  own[width] = row_max, own[width + 1] = total;
  int32_t *finished = (int32_t *)attention->heads.partials + query.token * heads + query.head;
  if (__atomic_add_fetch(finished, 1, __ATOMIC_ACQ_REL) != parts) return;
  *finished = 0;  // for a later layer that reads the same cache
  for (own = first; own < first + parts * stride; own += stride) row_max = own[width] > row_max ? own[width] : row_max;
  for (own = first, total = 0; own < first + parts * stride; own += stride) {
    float decay = exp_of_negative(splat(own[width] - row_max))[0];
    int64_t at = 0;
    for (; at + LANES <= width; at += LANES) store(sums + at, load(sums + at) + load(own + at) * decay);
    for (; at < width; at++) sums[at] += own[at] * decay;
    total += own[width + 1] * decay;
  }
  write_output(attention, query, sums, row_max, total);
}

struct tiles {
  float queries[TILE_ROWS * TILE_STRIDE] ALIGNED, outputs[TILE_ROWS * TILE_STRIDE] ALIGNED;
  struct softmax softmaxes[MAX_TILES * TILE_ROWS];
  struct range seen[MAX_TILES];  // by any of a tile's rows
};

INLINE int64_t row_offset(const struct heads *op, int row) {
  return row % TILE_ROWS * TILE_STRIDE + row / TILE_ROWS * tile_width(op);
}

// Returns the cache rows that any of the queries sees.
INLINE struct range load_queries(const struct attention *attention, const struct queries *queries, int takes_sinks,
                                  struct tiles *tiles) {
  const struct heads *op = &attention->heads;
  struct range all = NO_ROWS, seen = NO_ROWS;
  EACH(tile, MAX_TILES) tiles->seen[tile] = NO_ROWS;
  struct cursor at = first_of(queries);
  for (int row = 0; row < queries->rows; row++, advance(&at, queries)) {
    if (row == 0 || at.head == queries->first_head) seen = rows_seen(attention, at.token);
    prepare_head(op, at.token, at.head, attention->scale, tiles->queries + row_offset(op, row));
    float *output = tiles->outputs + row_offset(op, row);
    for (int64_t column = 0; column < round_up(op->value_width, PANEL); column += LANES) store(output + column, splat(0));
    tiles->softmaxes[row] = first_softmax(attention, at, seen, takes_sinks);
    if (!is_in_cache(op, at.token)) continue;
    tiles->seen[row / TILE_ROWS] = union_of(tiles->seen[row / TILE_ROWS], seen);
    all = union_of(all, seen);
  }
  return all;
}

// Attends one tile of queries to the rows that it sees of a span.
INLINE void attend_span(const struct attention *attention, struct tiles *tiles, int tile, int64_t rows, struct span span) {
  const struct heads *op = &attention->heads;
  int64_t number = span.start;
  float scores[TILE_ROWS * TILE_STRIDE] ALIGNED;
  struct range seen = tiles->seen[tile];
  if (seen.first >= number + span.count || seen.end <= number) return;
  int64_t skipped = max(seen.first - number, 0) / PANEL * PANEL, place = row_offset(op, tile * TILE_ROWS);
  span.start += skipped, span.count = min(span.count, seen.end - number) - skipped;
  score_span(op, &span, rows, tiles->queries + place, scores);
  update_softmax(tiles->softmaxes + tile * TILE_ROWS, rows, scores, number + skipped, span.count, attention->soft_cap,
        tiles->outputs + place, op->value_width);
  // Rows before the window may hold anything, which a weight of 0 would not remove.
  int64_t hidden = max(seen.first - span.start, 0);
  span.start += hidden, span.count -= hidden;
  add_span(op, &span, rows, scores + hidden, tiles->outputs + place);
}

void attend_f32(const struct attention *attention, const struct queries *queries, int64_t part, int64_t parts) {
  const struct heads *op = &attention->heads;
  struct tiles tiles;
  struct range seen = load_queries(attention, queries, part == 0, &tiles);
  if (parts > 1) {
    struct range own = split_range(seen.end - seen.first, part, parts);
    seen = (struct range){seen.first + own.first, seen.first + own.end};
    // Parts are cut at the start of a block, so that no block is read twice.
    if (part + 1 < parts) seen.end -= seen.end % PANEL;
  }

  struct cursor at = first_of(queries);
  struct span span = {.slot = op->slots[at.token], .kv_head = queries->kv_head};
  for (span.start = seen.first - seen.first % PANEL; span.start < seen.end && seen.first < seen.end; span.start += SPAN) {
    span.count = min(SPAN, seen.end - span.start);
    for (int tile = 0; tile * TILE_ROWS < queries->rows; tile++) {
      attend_span(attention, &tiles, tile, min(TILE_ROWS, queries->rows - tile * TILE_ROWS), span);
    }
  }

  for (int row = 0; row < queries->rows; row++, advance(&at, queries)) {
    float row_max = tiles.softmaxes[row].row_max, total = tiles.softmaxes[row].total, *sums = tiles.outputs + row_offset(op, row);
    if (parts > 1) {
      write_part(attention, at, part, parts, sums, row_max, total);
    } else {
      write_output(attention, at, sums, row_max, total);
    }
  }
}
