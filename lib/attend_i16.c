// Attention in 16-bit integers, for long runs of queries. Each span of the cache is quantised once for all of them.
//
// Each key has its own scale, and so has each column of a span's values. Outputs are accumulated in place.
#include "queries.h"
#include "round_inputs.h"
#include "spans.h"

#define SPAN_KEYS 128
#define STRIP (2 * LANES)  // a tile's columns; also the keys whose weights are paired, each with the one LANES later
#define TILES (I16_QUERIES / TILE_ROWS)

_Static_assert(SPAN_KEYS == I16_WIDTH, "keys and values share their room, and queries and weights their stride");
typedef char rounded_row[2 * I16_WIDTH];

struct state {
  // The span's keys, and then its values.
  uvec words[SPAN_KEYS / STRIP][I16_WIDTH / 2][2];
  vec scales[SPAN_KEYS / STRIP][2];
  rounded_row queries[I16_QUERIES] ALIGNED, weights[I16_QUERIES];
  float scores[TILE_ROWS][SPAN_KEYS] ALIGNED, nowhere[I16_WIDTH];
  float query_scales[I16_QUERIES], weight_scales[I16_QUERIES], decays[I16_QUERIES + LANES], *outputs[I16_QUERIES];
  struct softmax softmaxes[I16_QUERIES];
  struct range seen[TILES];  // by any of a tile's rows
};

INLINE void multiply(const rounded_row *rows, const uvec (*words)[2], int64_t steps, ivec (*totals)[2]) {
  EACH(row, TILE_ROWS) EACH(half, 2) totals[row][half] = (ivec){0};
  const char *input = rows[0], *end = input + 4 * steps;
  do {
    EACH(step, 4) {
      uvec own[2] = {(*words)[0], (*words)[1]};
      EACH(row, TILE_ROWS) {
        ivec inputs = splat_word(input + row * sizeof(rounded_row));
        EACH(half, 2) totals[row][half] = dot_i16(totals[row][half], own[half], inputs);
      }
      input += 4, words++;
    }
  } while (input != end);
}

INLINE vec load_cached(const enum element type, const char *row, int vector) {
  return load_first(type, row + vector * LANES * size_of(type), LANES);
}

INLINE void round_keys(const enum element type, const struct heads *op, const struct span *span, struct state *state) {
  const int64_t stride = PANEL * size_of(type), width = op->key_width;
  for (int64_t first = 0; first < span->count; first += PANEL) {
    const char *keys = block_at(op, span, span->start + first), *values = values_at(op, span, span->start + first);
    const char *next = block_at(op, span, span->start + first + PANEL);
    vec squares[VECTORS], factors[VECTORS];
    EACH(at, VECTORS) squares[at] = splat(0);
    for (int64_t row = 0; row < width; row += 2) {
      EACH(at, VECTORS) {
        vec even = load_cached(type, keys + row * stride, at), odd = load_cached(type, keys + (row + 1) * stride, at);
        squares[at] += even * even + odd * odd;
      }
    }
    EACH(at, VECTORS) factors[at] = 1 / (state->scales[first / STRIP + at / 2][at % 2] = i16_scales_for(squares[at]));
    for (int64_t column = 0; column < op->value_width; column += PANEL) prefetch_bytes(values + column * op->page_rows * size_of(type), PANEL * stride);
    for (int64_t step = 0; step < width / 2; step++, keys += 2 * stride, next += 2 * stride) {
      prefetch_bytes(next, 2 * stride);
      EACH(at, VECTORS) {
        state->words[first / STRIP + at / 2][step][at % 2] = round_pairs(load_cached(type, keys, at), load_cached(type, keys + stride, at), factors[at]);
      }
    }
  }
}

// Rows that no query sees may hold anything, so zeros stand in for them.
INLINE void round_values(const enum element type, const struct heads *op, const struct span *span, struct range seen, struct state *state) {
  static const uint16_t zeros[PANEL];
  const int64_t count = round_up(span->count, STRIP);
  for (int64_t column = 0; column < op->value_width; column += PANEL) {
    const char *rows[SPAN_KEYS];
    for (int64_t first = 0; first < count; first += PANEL) {
      const char *block = values_at(op, span, span->start + first) + column * op->page_rows * size_of(type);
      for (int64_t at = 0, row = span->start + first; at < PANEL; at++, row++) {
        rows[first + at] = row >= seen.first && row < seen.end ? block + at * sizeof zeros : (const char *)zeros;
      }
    }
    vec squares[VECTORS], factors[VECTORS];
    EACH(at, VECTORS) squares[at] = splat(0);
    for (int64_t row = 0; row < count; row += 2) {
      EACH(at, VECTORS) {
        vec even = load_cached(type, rows[row], at), odd = load_cached(type, rows[row + 1], at);
        squares[at] += even * even + odd * odd;
      }
    }
    EACH(at, VECTORS) factors[at] = 1 / (state->scales[column / STRIP + at / 2][at % 2] = i16_scales_for(squares[at]));
    for (uint64_t step = 0; step < (uint64_t)count / 2; step++) {
      const char *const *pair = rows + step / LANES * STRIP + step % LANES;
      EACH(at, VECTORS) {
        state->words[column / STRIP + at / 2][step][at % 2] = round_pairs(load_cached(type, pair[0], at), load_cached(type, pair[LANES], at), factors[at]);
      }
    }
  }
}

// How many of the span's keys a tile needs, in whole strips.
INLINE int64_t keys_for(const struct state *state, int64_t tile, const struct span *span) {
  struct range seen = state->seen[tile];
  return seen.first >= span->start + span->count ? 0 : round_up(min(max(seen.end - span->start, 0), span->count), STRIP);
}

static __attribute__((noinline)) void score_tile(struct state *state, int64_t first, int64_t width, int64_t keys) {
  for (int64_t strip = 0; strip < keys / STRIP; strip++) {
    ivec totals[TILE_ROWS][2];
    multiply(state->queries + first, state->words[strip], width / 2, totals);
    EACH(row, TILE_ROWS) EACH(half, 2) {
      vec scores = __builtin_convertvector(totals[row][half], vec) * state->scales[strip][half] * state->query_scales[first + row];
      store(state->scores[row] + strip * STRIP + half * LANES, scores);
    }
    __asm__ volatile("" ::: "memory");  // keeps the scales out of registers, which the totals need
  }
}

// Each step is done for all rows before the next, to hide its latency.
static void softmax_tile(struct state *state, int64_t first, int64_t start, int64_t keys, float soft_cap) {
  struct softmax *softmaxes = state->softmaxes + first;
  float changes[TILE_ROWS + LANES] = {0}, squares[TILE_ROWS + LANES] = {0}, factors[TILE_ROWS + LANES];
  for (int row = 0; row < TILE_ROWS; row++) {
    adjust_scores(&softmaxes[row], state->scores[row], start, keys, soft_cap);
    float row_max = max_of(state->scores[row], keys, softmaxes[row].row_max);
    changes[row] = softmaxes[row].row_max - row_max, softmaxes[row].row_max = row_max;
  }
  // What this writes beyond the tile belongs to later tiles, which have yet to write theirs.
  for (int row = 0; row < TILE_ROWS; row += LANES) store(state->decays + first + row, exp_of_negative(load(changes + row)));
  for (int row = 0; row < TILE_ROWS; row++) {
    vec own = splat(0);
    softmaxes[row].total = softmaxes[row].total * state->decays[first + row] + exponentiate(state->scores[row], keys, softmaxes[row].row_max, &own);
    squares[row] = sum_lanes(own);
  }
  for (int row = 0; row < TILE_ROWS; row += LANES) store(squares + row, i16_scales_for(load(squares + row))), store(factors + row, 1 / load(squares + row));
  for (int row = 0; row < TILE_ROWS; row++) {
    state->weight_scales[first + row] = squares[row];
    for (int64_t at = 0; at < keys; at += STRIP) {
      const float *weights = state->scores[row] + at;
      store((float *)(state->weights[first + row] + 2 * at), (vec)round_pairs(load(weights), load(weights + LANES), splat(factors[row])));
    }
  }
}

static __attribute__((noinline)) void add_tile(struct state *state, int64_t first, int64_t width, int64_t keys) {
  for (int64_t strip = 0; strip < width / STRIP; strip++) {
    ivec totals[TILE_ROWS][2];
    multiply(state->weights + first, state->words[strip], keys / 2, totals);
    EACH(row, TILE_ROWS) EACH(half, 2) {
      float *out = state->outputs[first + row] + strip * STRIP + half * LANES;
      vec sums = __builtin_convertvector(totals[row][half], vec) * state->scales[strip][half] * state->weight_scales[first + row];
      store(out, load(out) * state->decays[first + row] + sums);
    }
  }
}

// The last tile is filled up with rows that see nothing. Returns the cache rows that any query sees.
static struct range load_queries(const struct attention *attention, const struct queries *queries, struct state *state) {
  const struct heads *op = &attention->heads;
  struct range all = NO_ROWS;
  struct cursor at = first_of(queries);
  for (int row = 0; row < round_up(queries->rows, TILE_ROWS); row++, advance(&at, queries)) {
    int is_query = row < queries->rows;
    struct range seen = is_query ? rows_seen(attention, at.token) : (struct range){0, 0}, *tile = &state->seen[row / TILE_ROWS];
    float *query = state->scores[0];
    if (is_query) prepare_head(op, at.token, at.head, attention->scale, query);
    state->query_scales[row] = round_to_i16(query, op->key_width, 1, state->queries[row]);
    state->softmaxes[row] = is_query ? first_softmax(attention, at, seen, 1) : (struct softmax){.row_max = -FLT_MAX};
    state->outputs[row] = is_query ? output_of(attention, at) : state->nowhere;
    for (int64_t column = 0; column < op->value_width; column += LANES) store(state->outputs[row] + column, splat(0));
    if (row % TILE_ROWS == 0) *tile = NO_ROWS;
    if (seen.first < seen.end) *tile = union_of(*tile, seen), all = union_of(all, seen);
  }
  return all;
}

void attend_i16(const struct attention *attention, const struct queries *queries) {
  const struct heads *op = &attention->heads;
  if (!HAS_DOT_I16) __builtin_trap();
  struct state state;
  struct range seen = load_queries(attention, queries, &state);
  struct cursor at = first_of(queries);
  struct span span = {.slot = op->slots[at.token], .kv_head = queries->kv_head};
  int64_t tiles = ceil_div(queries->rows, TILE_ROWS), keys;
  for (span.start = seen.first - seen.first % PANEL; span.start < seen.end; span.start += SPAN_KEYS) {
    span.count = min(SPAN_KEYS, seen.end - span.start);
    op->cache_type == F16 ? round_keys(F16, op, &span, &state) : round_keys(BF16, op, &span, &state);
    for (int64_t tile = 0; tile < tiles; tile++) {
      if (!(keys = keys_for(&state, tile, &span))) continue;
      score_tile(&state, tile * TILE_ROWS, op->key_width, keys);
      softmax_tile(&state, tile * TILE_ROWS, span.start, keys, attention->soft_cap);
    }
    op->cache_type == F16 ? round_values(F16, op, &span, seen, &state) : round_values(BF16, op, &span, seen, &state);
    for (int64_t tile = 0; tile < tiles; tile++) {
      if ((keys = keys_for(&state, tile, &span))) add_tile(&state, tile * TILE_ROWS, op->value_width, keys);
    }
  }
  for (int row = 0; row < queries->rows; row++, advance(&at, queries)) {
    write_output(attention, at, state.outputs[row], state.softmaxes[row].row_max, state.softmaxes[row].total);
  }
}
