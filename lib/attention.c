// Attention over a paged cache. A tile's rows are query heads, of one token or several, that share a
// KV head, so that head is read once for all of them. In a long call, several tiles take turns at each span of it.
#include <float.h>

#include "shares.h"
#include "softmax.h"
#include "spans.h"

#define PART_ROWS 128  // fewer keys are not worth a workgroup
#define MAX_TILES 4
#define TOKENS_FOR_A_TILE 128  // a call takes a tile more at a time for each so many, which leaves enough to share out

// Queries [first, first + rows) of those that share a KV head, which are numbered token by token. All are of one run.
struct queries {
  int64_t kv_head, first_head, heads, first, rows;
};

// Steps through queries without dividing.
struct cursor {
  int64_t token, head;
};

INLINE struct cursor first_of(const struct queries *queries) {
  return (struct cursor){queries->first / queries->heads, queries->first_head + queries->first % queries->heads};
}

INLINE void advance(struct cursor *at, const struct queries *queries) {
  if (++at->head == queries->first_head + queries->heads) at->head = queries->first_head, at->token++;
}

// The cache rows that a token sees.
INLINE struct share rows_seen(const struct attention *attention, int64_t token) {
  const struct heads *op = &attention->heads;
  if (!is_in_cache(op, token)) return (struct share){0, 0};
  int64_t after = op->indices[token] + 1;
  return (struct share){attention->window ? held_before(op, after - attention->window) : 0, held_before(op, after)};
}

static void write_output(const struct attention *attention, int64_t token, int64_t head, const float *sums, float peak,
                         float total) {
  int64_t width = attention->heads.value_width, place = token * attention->heads.query_heads + head, at = 0;
  float factor = total == 0 ? 0 : 1 / total, *out = attention->out + place * width;
  for (; at + LANES <= width; at += LANES) store(out + at, load(sums + at) * factor);
  for (; at < width; at++) out[at] = sums[at] * factor;
  if (attention->lse) attention->lse[place] = total == 0 ? -FLT_MAX : peak + log_of(total);
}

// Whichever workgroup finishes a head's last part joins them all, always in the same order.
static void write_part(const struct attention *attention, int64_t head, int64_t part, int64_t parts, float *sums,
                       float peak, float total) {
  int64_t heads = attention->heads.query_heads, width = attention->heads.value_width, stride = heads * (width + 2);
  float *first = attention->heads.partials + heads + head * (width + 2), *own = first + part * stride;
  for (int64_t at = 0; at < width; at++) own[at] = sums[at], sums[at] = 0;
  own[width] = peak, own[width + 1] = total;
  if (__atomic_add_fetch((int32_t *)attention->heads.partials + head, 1, __ATOMIC_ACQ_REL) != parts) return;
  for (own = first; own < first + parts * stride; own += stride) peak = own[width] > peak ? own[width] : peak;
  for (own = first, total = 0; own < first + parts * stride; own += stride) {
    float decay = exp_of_negative(splat(own[width] - peak))[0];
    int64_t at = 0;
    for (; at + LANES <= width; at += LANES) store(sums + at, load(sums + at) + load(own + at) * decay);
    for (; at < width; at++) sums[at] += own[at] * decay;
    total += own[width + 1] * decay;
  }
  write_output(attention, 0, head, sums, peak, total);
}

// Tiles lie side by side in the staged rows, this far apart.
INLINE int64_t tile_width(const struct heads *op) { return round_up(max(op->key_width, op->value_width), PANEL); }

struct tiles {
  float queries[TILE_ROWS * STAGED_STRIDE] ALIGNED, outputs[TILE_ROWS * STAGED_STRIDE] ALIGNED;
  struct softmax softmaxes[MAX_TILES * TILE_ROWS];
  struct share seen[MAX_TILES];  // by any of a tile's rows
};

INLINE int64_t staged_place(const struct heads *op, int row) {
  return row % TILE_ROWS * STAGED_STRIDE + row / TILE_ROWS * tile_width(op);
}

INLINE struct share union_of(struct share a, struct share b) { return (struct share){min(a.first, b.first), max(a.end, b.end)}; }
#define NO_ROWS ((struct share){INT64_MAX, 0})

// Gives the cache rows that any of the queries sees.
INLINE struct share stage_queries(const struct attention *attention, const struct queries *queries, int takes_sinks,
                                  struct tiles *tiles) {
  const struct heads *op = &attention->heads;
  struct share all = NO_ROWS, seen = NO_ROWS;
  EACH(tile, MAX_TILES) tiles->seen[tile] = NO_ROWS;
  struct cursor at = first_of(queries);
  for (int row = 0; row < queries->rows; row++, advance(&at, queries)) {
    if (row == 0 || at.head == queries->first_head) seen = rows_seen(attention, at.token);
    prepare_head(op, at.token, at.head, attention->scale, tiles->queries + staged_place(op, row));
    float *output = tiles->outputs + staged_place(op, row);
    for (int64_t column = 0; column < round_up(op->value_width, PANEL); column += LANES) store(output + column, splat(0));
    struct softmax *softmax = &tiles->softmaxes[row];
    *softmax = (struct softmax){.first = seen.first, .end = seen.end, .peak = -FLT_MAX};
    if (!is_in_cache(op, at.token)) continue;
    if (attention->sinks && takes_sinks) softmax->peak = attention->sinks[at.head], softmax->total = 1;
    if (attention->slopes) {
      softmax->slope = attention->slopes[at.head] * op->token_parts;
      softmax->past_end = (float)((op->indices[at.token] - op->token_part) % op->token_parts) / op->token_parts;
    }
    tiles->seen[row / TILE_ROWS] = union_of(tiles->seen[row / TILE_ROWS], seen);
    all = union_of(all, seen);
  }
  return all;
}

// What a tile sees of a span.
INLINE void attend_span(const struct attention *attention, struct tiles *tiles, int tile, int64_t rows, struct span span) {
  const struct heads *op = &attention->heads;
  int64_t number = span.start;
  float scores[TILE_ROWS * STAGED_STRIDE] ALIGNED;
  struct share seen = tiles->seen[tile];
  if (seen.first >= number + span.count || seen.end <= number) return;
  int64_t skipped = max(seen.first - number, 0) / PANEL * PANEL, place = staged_place(op, tile * TILE_ROWS);
  span.start += skipped, span.count = min(span.count, seen.end - number) - skipped;
  score_span(op, &span, rows, tiles->queries + place, scores);
  weigh(tiles->softmaxes + tile * TILE_ROWS, rows, scores, number + skipped, span.count, attention->soft_cap,
        tiles->outputs + place, op->value_width);
  // Rows before the window may hold anything, which a weight of 0 would not remove.
  int64_t hidden = max(seen.first - span.start, 0);
  span.start += hidden, span.count -= hidden;
  add_span(op, &span, rows, scores + hidden, tiles->outputs + place);
}

// Over one of `parts` runs of the rows that the queries see.
static void attend(const struct attention *attention, const struct queries *queries, int64_t part, int64_t parts) {
  const struct heads *op = &attention->heads;
  struct tiles tiles;
  struct share seen = stage_queries(attention, queries, part == 0, &tiles);
  if (parts > 1) {
    struct share own = part_of(seen.end - seen.first, part, parts);
    seen = (struct share){seen.first + own.first, seen.first + own.end};
    // Runs meet at the start of a block, so that none is read twice.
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
    float peak = tiles.softmaxes[row].peak, total = tiles.softmaxes[row].total, *sums = tiles.outputs + staged_place(op, row);
    if (parts > 1) {
      write_part(attention, at.head, part, parts, sums, peak, total);
    } else {
      write_output(attention, at.token, at.head, sums, peak, total);
    }
  }
}

INLINE void prefetch_queries(const struct attention *attention, const struct queries *queries) {
  const struct heads *op = &attention->heads;
  struct cursor at = first_of(queries);
  for (int row = 0; row < queries->rows; row++, advance(&at, queries)) {
    prefetch_bytes(row_of(op, at.token) + at.head * op->key_width, op->key_width * sizeof(float));
    prefetch_bytes(attention->out + (at.token * op->query_heads + at.head) * op->value_width, op->value_width * sizeof(float));
    if (at.head != queries->first_head) continue;
    prefetch_bytes(op->cos + at.token * op->rotary_width, op->rotary_width * sizeof(float));
    prefetch_bytes(op->sin + at.token * op->rotary_width, op->rotary_width * sizeof(float));
  }
}

// One token has too few queries to keep the workers equally busy, so its keys are divided too. A workgroup's runs follow
// each other in memory.
static void attend_one_token(const struct attention *attention) {
  const int64_t *head_map = attention->head_map;
  struct share seen = rows_seen(attention, 0);
  int64_t parts = max(min((seen.end - seen.first) / PART_ROWS, attention->heads.parts), 1), heads = attention->heads.query_heads;
  struct share own = share_of(heads * parts, attention->heads.work);
  for (int64_t head = 0; head * parts < own.end;) {
    struct queries queries = {.kv_head = head_map[head], .first_head = head};
    while (head < heads && head_map[head] == queries.kv_head && queries.rows < TILE_ROWS) head++, queries.heads = ++queries.rows;
    for (int64_t part = 0; part < parts && head * parts > own.first; part++) {
      int64_t place = queries.first_head * parts + part * queries.rows;
      if (place >= own.first && place < own.end) attend(attention, &queries, part, parts);
    }
  }
}

// A tile reads every row from its first query's to its last one's, so its tokens must follow each other.
INLINE int continues(const struct heads *op, int64_t token) {
  return op->slots[token] == op->slots[token - 1] && (uint64_t)op->indices[token] == (uint64_t)op->indices[token - 1] + 1;
}

void kvpass_attend(const struct attention *attention) {
  const struct attention op = *attention;
  const struct work work = op.heads.work;
  const int64_t *head_map = op.head_map, tokens = work.tokens, query_heads = op.heads.query_heads;
  if (tokens == 1) {
    attend_one_token(&op);
    return;
  }
  int64_t tiles = max(min(min(tokens / TOKENS_FOR_A_TILE, MAX_TILES), STAGED_DEPTH / tile_width(&op.heads)), 1);
  struct queries waiting = {0};
  int is_short = tokens < 4 * TILE_ROWS;  // its few tiles are dealt out in turn
  struct share own = {0, query_heads * tokens};
  if (!is_short) own = share_of(own.end, work);
  for (int64_t head = 0, item = 0; head < query_heads && head * tokens < own.end;) {
    struct queries queries = {.kv_head = head_map[head], .first_head = head};
    while (head < query_heads && head_map[head] == queries.kv_head) head++, queries.heads++;
    for (; queries.first < tokens * queries.heads && head * tokens > own.first; queries.first += queries.rows) {
      int64_t token = first_of(&queries).token + 1, end = queries.first + tiles * TILE_ROWS;
      while (token < tokens && token * queries.heads < end && continues(&op.heads, token)) token++;
      queries.rows = min(end, token * queries.heads) - queries.first;
      int64_t place = queries.first_head * tokens + queries.first;
      if (is_short ? item++ % work.workgroups != work.workgroup : place < own.first || place >= own.end) continue;
      prefetch_queries(&op, &queries);
      if (waiting.rows) attend(&op, &waiting, 0, 1);
      waiting = queries;
    }
  }
  if (waiting.rows) attend(&op, &waiting, 0, 1);
}
