// Divides attention among its workgroups. Queries that share a KV head are taken together, so that it is read once for
// all of them.
#include "queries.h"
#include "tile.h"

#define PART_ROWS 128  // fewer keys are not worth a workgroup
#define SHORT_CALL 48
#define MIN_I16_QUERIES 24  // fewer do not pay for rounding the keys and values
#define TOKENS_FOR_A_TILE 128  // a work item grows by a tile for each so many, so that there are still enough items

INLINE void prefetch_queries(const struct attention *attention, const struct queries *queries) {
  const struct heads *op = &attention->heads;
  struct cursor at = first_of(queries);
  for (int row = 0; row < queries->rows; row++, advance(&at, queries)) {
    prefetch_bytes(row_of(op, at.token) + at.head * op->key_width, op->key_width * sizeof(float));
    prefetch_bytes(output_of(attention, at), op->value_width * sizeof(float));
    if (at.head != queries->first_head) continue;
    prefetch_bytes(op->cos + at.token * op->rotary_width, op->rotary_width * sizeof(float));
    prefetch_bytes(op->sin + at.token * op->rotary_width, op->rotary_width * sizeof(float));
  }
}

INLINE int64_t parts_for(const struct attention *attention, int64_t token) {
  struct range seen = rows_seen(attention, token);
  return max(min((seen.end - seen.first) / PART_ROWS, most_parts(&attention->heads)), 1);
}

// One token has too few queries to keep the workers equally busy, so its keys are divided too (split-KV). A workgroup's
// parts are adjacent in memory.
static void attend_one_token(const struct attention *attention) {
  const int64_t *head_map = attention->head_map;
  int64_t parts = parts_for(attention, 0), heads = attention->heads.query_heads;
  struct range own = workgroup_range(heads * parts, attention->heads.work);
  for (int64_t head = 0; head * parts < own.end;) {
    struct queries queries = {.kv_head = head_map[head], .first_head = head};
    while (head < heads && head_map[head] == queries.kv_head && queries.rows < TILE_ROWS) head++, queries.heads = ++queries.rows;
    for (int64_t part = 0; part < parts && head * parts > own.first; part++) {
      int64_t place = queries.first_head * parts + part * queries.rows;
      if (place >= own.first && place < own.end) attend_f32(attention, &queries, part, parts);
    }
  }
}

// A tile reads every row from its first query's to its last one's, so its tokens must follow each other.
INLINE int continues(const struct heads *op, int64_t token) {
  return op->slots[token] == op->slots[token - 1] && (uint64_t)op->indices[token] == (uint64_t)op->indices[token - 1] + 1;
}

INLINE int fits_i16(const struct attention *attention) {
  const struct heads *op = &attention->heads;
  return attention->dot == DOT_I16 && (op->cache_type == F16 || op->cache_type == BF16) && !op->latent &&
         (op->key_width | op->value_width) % PANEL == 0 && tile_width(op) <= I16_WIDTH;
}

// How many queries from `queries->first` on, up to `most`, are of one run of tokens.
INLINE int64_t run_length(const struct heads *op, const struct queries *queries, int64_t most) {
  int64_t token = first_of(queries).token + 1, end = queries->first + most;
  while (token < op->work.tokens && token * queries->heads < end && continues(op, token)) token++;
  return min(end, token * queries->heads) - queries->first;
}

struct item {
  struct queries queries;
  int64_t part, parts, is_i16;
};

INLINE void run_item(const struct attention *attention, const struct item *item) {
  if (item->is_i16) attend_i16(attention, &item->queries);
  else if (item->queries.rows) attend_f32(attention, &item->queries, item->part, item->parts);
}

void kvpass_attend(const struct attention *attention) {
  const struct attention op = *attention;
  const struct work work = op.heads.work;
  const int64_t *head_map = op.head_map, tokens = work.tokens, query_heads = op.heads.query_heads;
  if (tokens == 1) {
    attend_one_token(&op);
    return;
  }
  int64_t tiles = max(min(min(tokens / TOKENS_FOR_A_TILE, MAX_TILES), TILE_DEPTH / tile_width(&op.heads)), 1);
  int is_short = tokens < SHORT_CALL;  // its few items are assigned round-robin
  int64_t most_in_i16 = fits_i16(&op) && !is_short ? min(MIN_I16_QUERIES * (1 + tokens / TOKENS_FOR_A_TILE), I16_QUERIES) : 0;
  struct range own = {0, query_heads * tokens};
  if (!is_short) own = workgroup_range(own.end, work);
  struct item waiting = {0};
  for (int64_t head = 0, dealt = 0; head < query_heads && head * tokens < own.end;) {
    struct queries queries = {.kv_head = head_map[head], .first_head = head};
    while (head < query_heads && head_map[head] == queries.kv_head) head++, queries.heads++;
    for (; queries.first < tokens * queries.heads && head * tokens > own.first; queries.first += queries.rows) {
      queries.rows = run_length(&op.heads, &queries, max(most_in_i16, tiles * TILE_ROWS));
      int is_i16 = most_in_i16 && queries.rows >= MIN_I16_QUERIES;
      if (!is_i16) queries.rows = min(queries.rows, tiles * TILE_ROWS);
      int64_t place = queries.first_head * tokens + queries.first, parts = is_short ? parts_for(&op, first_of(&queries).token) : 1;
      for (int64_t part = 0; part < parts; part++) {
        if (is_short ? dealt++ % work.workgroups != work.workgroup : place < own.first || place >= own.end) continue;
        if (!is_i16) prefetch_queries(&op, &queries);
        run_item(&op, &waiting);
        waiting = (struct item){queries, part, parts, is_i16};
      }
    }
  }
  run_item(&op, &waiting);
}
