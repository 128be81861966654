// Attention over an in-place cache. A tile's rows are query heads, of one token or several, that share a
// KV head, so that head is read once for all of them. The softmax runs online, a span of keys at a time.
#include <float.h>

#include "heads.h"
#include "shares.h"
#include "tile.h"

#define SPAN 256
#define PART_ROWS 128  // fewer keys are not worth a workgroup

// multiply_tile for a panel that may have fewer than PANEL columns; the other sums are left undefined.
// Whole rows are read where they end before `limit`, and are otherwise padded in a copy.
static void multiply_clipped(int64_t rows, const float *staged, enum element type, const char *panel,
                             int64_t stride, int64_t depth, const char *limit, float *sums,
                             int accumulate) {
  int64_t row_bytes = PANEL * size_of(type);
  if (panel + (depth - 1) * stride + row_bytes <= limit) {
    multiply_tile(rows, staged, type, panel, stride, depth, sums, STAGED_STRIDE, accumulate, NOTHING);
    return;
  }
  for (int64_t at = 0; at < depth; at++, panel += stride) {
    float padded[PANEL] ALIGNED;
    for (int64_t byte = 0; byte < row_bytes; byte++) {
      ((char *)padded)[byte] = byte < limit - panel ? panel[byte] : 0;
    }
    multiply_tile(rows, staged + at, type, (char *)padded, 0, 1, sums, STAGED_STRIDE, accumulate || at, NOTHING);
  }
}

// The scales that go with a column of `count` INT8 keys from `row` on, all in one block.
INLINE vec key_scales(const struct heads *op, const char *keys, int64_t row, int64_t column, int64_t count) {
  uvec bytes[2];
  EACH(byte, 2) {
    const char *from = keys + key_place(op, row, op->key_width + column / PANEL * 2 + byte);
    bytes[byte] = (uvec)__builtin_convertvector(load_first(INT8, from, count), ivec);
  }
  return (vec)(bytes[0] << 24 >> 8 | bytes[1] << 24);
}

// scores = queries x the block of keys from row `block` on.
static void score_block(const struct heads *op, const char *keys, int64_t block, const char *limit, int64_t rows,
                        const float *queries, float *scores) {
  int64_t size = size_of(op->cache_type), tokens = min(PANEL, op->capacity - block);
  if (op->cache_type != INT8) {
    multiply_clipped(rows, queries, op->cache_type, keys + key_place(op, block, 0) * size, tokens * size, op->key_width,
                     limit, scores, 0);
    return;
  }
  float *unscaled = scores + SPAN;  // a staged row is longer than a span
  for (int64_t first = 0; first < op->key_width; first += PANEL) {
    multiply_clipped(rows, queries + first, INT8, keys + key_place(op, block, first), tokens,
                     min(PANEL, op->key_width - first), limit, unscaled, 0);
    for (int64_t at = 0; at < tokens; at += LANES) {
      vec scales = key_scales(op, keys, block + at, first, min(LANES, tokens - at));
      for (int64_t own = at; own < rows * STAGED_STRIDE; own += STAGED_STRIDE) {
        store(scores + own, load(unscaled + own) * scales + (first ? load(scores + own) : splat(0)));
      }
    }
  }
}

// outputs += weights x `count` values from row `start` on.
static void add_values(const struct heads *op, const char *values, int64_t start, int64_t count, const char *limit,
                       int64_t rows, float *weights, float *outputs) {
  int64_t size = size_of(op->cache_type);
  float *scaled = op->cache_type == INT8 ? weights + SPAN : weights;
  for (int64_t column = 0; column < op->value_width; column += PANEL) {
    if (op->cache_type == INT8) {
      float scales[SPAN] ALIGNED;
      int64_t low = op->value_width + column / PANEL * 2;
      for (int64_t at = 0; at < round_up(count, LANES); at++) {
        const uint8_t *bytes = (const uint8_t *)values;
        scales[at] = at < count ? float_of((uint32_t)bytes[value_place(op, start + at, low)] << 16 |
                                           (uint32_t)bytes[value_place(op, start + at, low + 1)] << 24) : 0;
      }
      for (int64_t own = 0; own < rows * STAGED_STRIDE; own += STAGED_STRIDE) {
        for (int64_t at = 0; at < count; at += LANES) store(scaled + own + at, load(weights + own + at) * load(scales + at));
      }
    }
    multiply_clipped(rows, scaled, op->cache_type, values + value_place(op, start, column) * size,
                     min(PANEL, op->value_columns - column) * size, count, limit, outputs + column, 1);
  }
}

struct softmax {
  int64_t first, end;  // the cache rows that this query sees
  float peak, total;
  float slope, past_end;  // for ALiBi: what a score loses per row, and the rows from the last one seen to the query
};

// Turns one query's scores for the cache rows from `start` into weights, and rescales its output so far.
INLINE void weigh(struct softmax *softmax, float *scores, int64_t start, int64_t count, float soft_cap,
                  float *output, int64_t output_width) {
  int64_t first = min(max(softmax->first - start, 0), count), end = min(max(softmax->end - start, first), count);
  int64_t padded = round_up(count, LANES);
  for (int64_t at = 0; soft_cap != 0 && at < padded; at += LANES) {
    store(scores + at, soft_cap * tanh_of(load(scores + at) / soft_cap));
  }
  for (int64_t at = first; softmax->slope != 0 && at < end; at++) {
    scores[at] += softmax->slope * ((float)(int32_t)(start + at + 1 - softmax->end) - softmax->past_end);
  }
  for (int64_t at = 0; at < first; at++) scores[at] = -__builtin_inff();
  for (int64_t at = end; at < padded; at++) scores[at] = -__builtin_inff();
  vec peaks = splat(softmax->peak), totals = {0};
  for (int64_t at = 0; at < padded; at += LANES) peaks = maximum(peaks, load(scores + at));
  float peak = max_lanes(peaks);
  for (int64_t at = 0; at < padded; at += LANES) {
    vec weights = exp_of_negative(load(scores + at) - peak);
    store(scores + at, weights);
    totals += weights;
  }
  if (peak != softmax->peak) {
    vec decay = exp_of_negative(splat(softmax->peak - peak));
    for (int64_t at = 0; at < output_width; at += LANES) store(output + at, load(output + at) * decay);
    softmax->total *= decay[0];
    softmax->peak = peak;
  }
  softmax->total += sum_lanes(totals);
}

// outputs += weights x values, where the values are the first columns of `count` keys from row `start` on.
// Keys lie a column at a time, so these sums run along the lanes.
static void add_latent_values(const struct heads *op, const char *keys, int64_t start, int64_t count, int64_t rows,
                              const float *weights, float *outputs) {
  int64_t size = size_of(op->cache_type), padded = round_up(count, LANES);
  for (int64_t column = 0; column < op->value_width; column++) {
    float values[SPAN] ALIGNED;
    for (int64_t at = 0; at < count; at += LANES) {
      vec stored = load_first(op->cache_type, keys + key_place(op, start + at, column) * size, min(LANES, count - at));
      if (op->cache_type == INT8) stored *= key_scales(op, keys, start + at, column, min(LANES, count - at));
      store(values + at, stored);
    }
    for (int64_t row = 0; row < rows; row++) {
      vec sums = {0};
      for (int64_t at = 0; at < padded; at += LANES) sums += load(weights + row * STAGED_STRIDE + at) * load(values + at);
      outputs[row * STAGED_STRIDE + column] += sum_lanes(sums);
    }
  }
}

struct attention {
  struct heads heads;
  const float *slopes, *sinks;
  float *out, *lse, *partials;
  int64_t window;
  float scale, soft_cap;
};

// Queries [first, first + rows) of those that share a KV head, which are numbered token by token. All are of one slot.
struct queries {
  int64_t kv_head, first_head, heads, first, rows;
};

INLINE int64_t token_of(const struct queries *tile, int64_t row) { return (tile->first + row) / tile->heads; }
INLINE int64_t head_of(const struct queries *tile, int64_t row) { return tile->first_head + (tile->first + row) % tile->heads; }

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
  float *first = attention->partials + heads + head * (width + 2), *own = first + part * stride;
  for (int64_t at = 0; at < width; at++) own[at] = sums[at], sums[at] = 0;
  own[width] = peak, own[width + 1] = total;
  if (__atomic_add_fetch((int32_t *)attention->partials + head, 1, __ATOMIC_ACQ_REL) != parts) return;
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

// Over one of `parts` runs of the rows that the queries see.
static void attend_tile(const struct attention *attention, const struct queries *tile, int64_t part, int64_t parts) {
  const struct heads *op = &attention->heads;
  float queries[TILE_ROWS][STAGED_STRIDE] ALIGNED, scores[TILE_ROWS][STAGED_STRIDE] ALIGNED;
  float outputs[TILE_ROWS][STAGED_STRIDE] ALIGNED;
  struct softmax softmaxes[TILE_ROWS];
  int64_t first = INT64_MAX, end = 0, rows = tile->rows;
  for (int64_t row = 0; row < rows; row++) {
    int64_t token = token_of(tile, row), head = head_of(tile, row);
    struct share seen = rows_seen(attention, token);
    prepare_head(op, token, head, attention->scale, queries[row]);
    for (int64_t at = 0; at < round_up(op->value_width, PANEL); at += LANES) store(outputs[row] + at, splat(0));
    softmaxes[row] = (struct softmax){.first = seen.first, .end = seen.end, .peak = -FLT_MAX};
    if (!is_in_cache(op, token)) continue;
    if (attention->sinks && part == 0) softmaxes[row].peak = attention->sinks[head], softmaxes[row].total = 1;
    if (attention->slopes) {
      softmaxes[row].slope = attention->slopes[head] * op->token_parts;
      softmaxes[row].past_end = (float)((op->indices[token] - op->token_part) % op->token_parts) / op->token_parts;
    }
    first = min(first, seen.first);
    end = max(end, seen.end);
  }
  if (parts > 1) {
    struct share own = part_of(end - first, part, parts);
    end = first + own.end, first += own.first;
    // Runs meet at the start of a block, so that none is read twice.
    if (part + 1 < parts) end -= end % op->capacity % PANEL;
  }

  int64_t slot = end ? op->slots[token_of(tile, 0)] : 0;
  const char *keys = keys_of(op, slot, tile->kv_head), *values = values_of(op, slot, tile->kv_head);
  const char *limit = keys_of(op, slot, tile->kv_head + 1);
  for (int64_t next = first - first % op->capacity % PANEL, count; next < end && first < end; next += count) {
    int64_t start = next % op->capacity;
    count = min(min(SPAN, end - next), op->capacity - start);
    for (int64_t block = start; block < start + count; block += PANEL) {
      score_block(op, keys, block, limit, rows, queries[0], scores[0] + block - start);
    }
    for (int64_t row = 0; row < rows; row++) {
      weigh(&softmaxes[row], scores[row], next, count, attention->soft_cap, outputs[row], op->value_width);
    }
    if (op->latent) {
      add_latent_values(op, keys, start, count, rows, scores[0], outputs[0]);
    } else {
      add_values(op, values, start, count, limit, rows, scores[0], outputs[0]);
    }
  }

  for (int64_t row = 0; row < rows; row++) {
    float peak = softmaxes[row].peak, total = softmaxes[row].total;
    if (parts > 1) {
      write_part(attention, head_of(tile, row), part, parts, outputs[row], peak, total);
    } else {
      write_output(attention, token_of(tile, row), head_of(tile, row), outputs[row], peak, total);
    }
  }
}

INLINE void prefetch_floats(const float *from, int64_t count) {
  for (int64_t at = 0; at < count; at += 16) __builtin_prefetch(from + at);
}

static void prefetch_tile(const struct attention *attention, const struct queries *tile) {
  const struct heads *op = &attention->heads;
  for (int64_t row = 0; row < tile->rows; row++) {
    int64_t token = token_of(tile, row), head = head_of(tile, row);
    prefetch_floats(row_of(op, token) + head * op->key_width, op->key_width);
    prefetch_floats(attention->out + (token * op->query_heads + head) * op->value_width, op->value_width);
  }
  int64_t first = token_of(tile, 0), angles = (token_of(tile, tile->rows - 1) + 1 - first) * op->rotary_width;
  prefetch_floats(op->cos + first * op->rotary_width, angles);
  prefetch_floats(op->sin + first * op->rotary_width, angles);
}

// One token has too few queries to keep the workers equally busy, so its keys are divided too.
static void attend_one_token(const struct attention *attention, const int64_t *head_map, int64_t most_parts,
                             int64_t workgroup, int64_t workgroups) {
  struct share seen = rows_seen(attention, 0);
  int64_t parts = max(min((seen.end - seen.first) / PART_ROWS, most_parts), 1), item = 0;
  for (int64_t head = 0, heads = attention->heads.query_heads; head < heads;) {
    struct queries tile = {.kv_head = head_map[head], .first_head = head};
    while (head < heads && head_map[head] == tile.kv_head && tile.rows < TILE_ROWS) head++, tile.heads = ++tile.rows;
    for (int64_t part = 0; part < parts; part++) {
      if (item++ % workgroups == workgroup) attend_tile(attention, &tile, part, parts);
    }
  }
}

void kvpass_attend(HEAD_BUFFERS, BUFFER(head_map), BUFFER(slopes), BUFFER(sinks), BUFFER(out), BUFFER(lse), WORK,
                   HEAD_CONSTANTS, int64_t window, int64_t has_slopes, int64_t has_sinks, int64_t has_lse,
                   float epsilon, float scale, float soft_cap) {
  const struct attention op = {HEADS, has_slopes ? DATA(float, slopes) : 0, has_sinks ? DATA(float, sinks) : 0,
                               DATA(float, out), has_lse ? DATA(float, lse) : 0, DATA(float, partials), window, scale, soft_cap};
  const int64_t *head_map = DATA(int64_t, head_map), *slots = op.heads.slots;
  if (tokens == 1) {
    attend_one_token(&op, head_map, parts, workgroup, workgroups);
    return;
  }
  struct queries waiting = {0};
  int is_short = tokens < 4 * TILE_ROWS;  // its few tiles are dealt out in turn
  struct share own = is_short ? (struct share){0, query_heads * tokens} : share_of(query_heads * tokens, workgroup, workgroups);
  for (int64_t head = 0, item = 0; head < query_heads && head * tokens < own.end;) {
    struct queries tile = {.kv_head = head_map[head], .first_head = head};
    while (head < query_heads && head_map[head] == tile.kv_head) head++, tile.heads++;
    for (; tile.first < tokens * tile.heads && head * tokens > own.first; tile.first += tile.rows) {
      int64_t token = token_of(&tile, 0) + 1;
      while (token < tokens && token * tile.heads < tile.first + TILE_ROWS && slots[token] == slots[token - 1]) token++;
      tile.rows = min(TILE_ROWS, token * tile.heads - tile.first);
      int64_t query = tile.first_head * tokens + tile.first;
      if (is_short ? item++ % workgroups != workgroup : query < own.first || query >= own.end) continue;
      prefetch_tile(&op, &tile);
      if (waiting.rows) attend_tile(&op, &waiting, 0, 1);
      waiting = tile;
    }
  }
  if (waiting.rows) attend_tile(&op, &waiting, 0, 1);
}
