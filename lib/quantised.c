#include "quantised.h"

#include "shares.h"

#define GROUP_ROWS (TILE_ROWS < 6 ? TILE_ROWS : 6)
#define VECTORS (PANEL / LANES)
#define WORD_ROW (4 * PANEL)

typedef float eight __attribute__((vector_size(4 * MIN_GROUP), aligned(4), may_alias));
typedef int32_t eight_words __attribute__((vector_size(4 * MIN_GROUP), aligned(4), may_alias));
typedef int16_t eight_halves __attribute__((vector_size(2 * MIN_GROUP), aligned(2), may_alias));
typedef int32_t input_pair __attribute__((may_alias));

#define LARGER(a, b) (((a) & ((a) > (b))) | ((b) & ~((a) > (b))))
#define SWAPPED(a, by) __builtin_shufflevector(a, a, by, 1 ^ by, 2 ^ by, 3 ^ by, 4 ^ by, 5 ^ by, 6 ^ by, 7 ^ by)

// Compared as integers, so that a NaN wins.
INLINE float largest_magnitude(const float *values, int64_t count) {
  eight_words peaks = {0};
  for (int64_t at = 0; at < count; at += MIN_GROUP) {
    eight_words magnitudes = *(const eight_words *)(values + at) & 0x7fffffff;
    peaks = LARGER(peaks, magnitudes);
  }
  peaks = LARGER(peaks, SWAPPED(peaks, 4));
  peaks = LARGER(peaks, SWAPPED(peaks, 2));
  return float_of(LARGER(peaks, SWAPPED(peaks, 1))[0]);
}

void summarise_groups(const struct format *format, float *staged, int64_t groups, struct summary *summaries) {
  const float rounder = 0x1.8p23f;
  int64_t count = format->group;
  for (int64_t group = 0; group < groups; group++, staged += count) {
    eight sums = {0};
    float unit = 1;
    if (format->rounds_inputs) {
      unit = largest_magnitude(staged, count) * (1.0f / INT16_MAX) + 1e-35f;
      float inverse = 1 / unit;
      for (int64_t at = 0; at < count; at += MIN_GROUP) {
        eight shifted = *(eight *)(staged + at) * inverse + rounder;
        sums += shifted - rounder;
        *(eight_halves *)(staged + at / 2) = __builtin_convertvector((eight_words)shifted, eight_halves);
      }
    } else {
      for (int64_t at = 0; at < count; at += MIN_GROUP) sums += *(eight *)(staged + at);
    }
    sums += SWAPPED(sums, 4);
    sums += SWAPPED(sums, 2);
    summaries[group] = (struct summary){unit, (sums[0] + sums[1]) * zero_unit(format->type)};
  }
}

// Several rows that share the first of `pieces`, or one row's several pieces.
struct product {
  const struct format *format;
  const struct piece *pieces;
  const float *staged;
  const struct summary *summaries;
  int64_t groups;
};

// One group's `vectors` from `column` on. A total is an ivec if the inputs are `rounded`.
INLINE void multiply_group(const int pieces, const int rows, const int vectors, const enum element type,
                           const int rounded, const struct format *format, const char *const *weights,
                           const float *const *inputs, int column, vec totals[][VECTORS]) {
  const int codes = 32 / bits_in(type), steps = rounded ? codes / 2 : codes, ahead = pieces > 1 ? NEAR_BYTES : FAR_BYTES;
  int64_t offset = codes_at(format) + 4 * column;
  EACH(line, pieces * rows) EACH(vector, vectors) totals[line][vector] = (vec){0};
  for (int64_t at = 0, end = format->group / codes * steps; at < end; at += steps, offset += WORD_ROW) {
    EACH(piece, pieces) {
      const char *words = weights[piece] + offset;
      EACH(line, (vectors * LANES + 15) / 16) __builtin_prefetch(words + ahead + 64 * line);
      EACH(step, steps) {
        __asm__("" : "+r"(words));  // loading them again is cheaper than the spills that keeping them causes
        EACH(row, rows) EACH(vector, vectors) {
          const float *input = inputs[piece] + row * STAGED_STRIDE + at + step;
          uvec loaded = (uvec)load(words + 4 * LANES * vector);
          vec *total = &totals[piece + row][vector];
          *total = rounded ? (vec)add_pair_products((ivec)*total, loaded, bits_in(type), step, *(const input_pair *)input)
                           : *total + *input * widen_codes(type, loaded, step);
        }
      }
    }
  }
}

INLINE void multiply_all(const int pieces, const int rows, const enum element type, const int rounded,
                         const struct product *product) {
  const struct format format = *product->format;
  const int vectors = pieces * rows * VECTORS <= 2 * TILE_ROWS ? VECTORS : 2;
  const char *weights[STREAMS];
  const float *inputs[STREAMS];
  EACH(piece, pieces) {
    weights[piece] = product->pieces[piece].weight;
    inputs[piece] = product->staged + product->pieces[piece].first * format.group;
  }
  for (int64_t group = 0; group < product->groups; group++) {
    EACH(piece, pieces) EACH(line, 2) __builtin_prefetch(weights[piece] + (pieces > 1 ? NEAR_BYTES : FAR_BYTES) + 64 * line);
    for (int column = 0; column < PANEL; column += vectors * LANES) {
      vec totals[GROUP_ROWS][VECTORS];
      multiply_group(pieces, rows, vectors, type, rounded, &format, weights, inputs, column, totals);
      EACH(piece, pieces) EACH(vector, vectors) {
        const struct piece *own = &product->pieces[piece];
        int at = column + vector * LANES;
        vec scales = load_first(format.scale_type, weights[piece] + at * size_of(format.scale_type), LANES);
        vec zeros = format.has_zeros ? load_int8(weights[piece] + zeros_at(&format) + at) : splat(0);
        EACH(row, rows) {
          struct summary summary = product->summaries[row * ROW_GROUPS + own->first + group];
          vec total = totals[piece + row][vector];
          total = (rounded ? __builtin_convertvector((ivec)total, vec) : total) - zeros * summary.sum;
          float *sum = own->sums + row * PANEL + at;
          store(sum, load(sum) + total * (rounded ? scales * summary.unit : scales));
        }
      }
    }
    EACH(piece, pieces) weights[piece] += group_bytes(&format), inputs[piece] += format.group;
  }
}

// Everything that the loops depend on becomes a constant, so that the totals stay in registers.
INLINE void multiply_by_type(const int pieces, const int rows, const struct product *product) {
  enum element type = product->format->type;
  if (MULTIPLIES_PAIRS && product->format->rounds_inputs) {
    type == INT4 ? multiply_all(pieces, rows, INT4, 1, product) : multiply_all(pieces, rows, INT8, 1, product);
  } else if (type == FP8) {
    multiply_all(pieces, rows, FP8, 0, product);
  } else {
    type == INT4 ? multiply_all(pieces, rows, INT4, 0, product) : multiply_all(pieces, rows, INT8, 0, product);
  }
}

void multiply_groups(const struct format *format, int64_t rows, const float *staged, const struct summary *summaries,
                     const char *panel, int64_t groups, float *sums) {
  for (int64_t tile = 0, tiles = ceil_div(rows, GROUP_ROWS); tile < tiles; tile++) {
    struct share own = part_of(rows, tile, tiles);
    struct piece whole = {panel, 0, sums + own.first * PANEL};
    struct product product = {format, &whole, staged + own.first * STAGED_STRIDE, summaries + own.first * ROW_GROUPS, groups};
#define FOR_ROWS(count) \
  if (count <= GROUP_ROWS && own.end - own.first == count) multiply_by_type(1, count, &product);
    FOR_ROWS(1) FOR_ROWS(2) FOR_ROWS(3) FOR_ROWS(4) FOR_ROWS(5) FOR_ROWS(6)
  }
}

void multiply_group_pieces(const struct format *format, const struct piece *pieces, const float *staged,
                           const struct summary *summaries, int64_t groups) {
  if (STREAMS == 1) {
    multiply_groups(format, 1, staged, summaries, pieces->weight, groups, pieces->sums);
  } else {
    multiply_by_type(STREAMS, 1, &(struct product){format, pieces, staged, summaries, groups});
  }
}
