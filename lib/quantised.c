#include "quantised.h"

#include "shares.h"

#define GROUP_ROWS (TILE_ROWS < 6 ? TILE_ROWS : 6)
#define VECTORS (PANEL / LANES)
#define WORD_ROW (4 * PANEL)

typedef float eight __attribute__((vector_size(4 * MIN_GROUP), aligned(4), may_alias));
typedef int32_t eight_words __attribute__((vector_size(4 * MIN_GROUP), aligned(4), may_alias));
typedef int16_t eight_halves __attribute__((vector_size(2 * MIN_GROUP), aligned(2), may_alias));
typedef int32_t input_pair __attribute__((may_alias));
typedef int16_t halves __attribute__((vector_size(4 * LANES)));
typedef uint16_t unsigned_halves __attribute__((vector_size(4 * LANES)));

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
    if (format->products != FLOATS) {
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
    summaries[group] = (struct summary){unit, (sums[0] + sums[1]) * unit * zero_unit(format->type)};
  }
}

// Several rows that share the first of `pieces`, or one row's several pieces.
struct product {
  const struct format *format;
  const struct piece *pieces;
  const float *staged;
  const struct summary *summaries;
  int64_t groups;
  struct prefetch later;
};

// A group's totals for `vectors` columns of each row or piece: `whole` if the inputs are rounded, or else `real`.
struct totals {
  ivec whole[GROUP_ROWS][VECTORS], sixteenfold[GROUP_ROWS][VECTORS];
  vec real[GROUP_ROWS][VECTORS];
};

// total += the products of `inputs`, two 16-bit integers, and the halves of each word.
INLINE void add_pair_products(const enum products products, ivec *total, halves codes, int32_t inputs) {
#ifdef __AVX2__
  ivec sums, both = inputs - (ivec){0};
  // Left to itself, the compiler reorders the additions and runs out of registers.
  if (products == PAIRS) __asm__ volatile("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0" : "+v"(*total), "=v"(sums) : "v"(codes), "v"(both));
  if (products == FUSED_PAIRS) __asm__ volatile("vpdpwssd %1, %2, %0" : "+v"(*total) : "v"(codes), "v"(both));
#else
  ivec low = (ivec)((uvec)codes << 16) >> 16, high = (ivec)codes >> 16;
  if (products != FLOATS) *total += low * (int16_t)inputs + high * (inputs >> 16);
#endif
}

// One row spends more on shifting its codes than on their products. With registers to spare, it masks them instead:
// each then counts 8 too much, and every other one sixteenfold.
INLINE int masks_codes(const int rows, const enum element type, const enum products products) {
  return HAS_SPARE_REGISTERS && rows == 1 && type == INT4 && products != FLOATS;
}

INLINE void multiply_group(const int pieces, const int rows, const int vectors, const enum element type,
                           const enum products products, const char *const *words, const float *const *inputs, int64_t lines,
                           struct totals *totals) {
  const int steps = 32 / bits_in(type) / (products == FLOATS ? 1 : 2), bits = bits_in(type);
  EACH(own, pieces * rows) EACH(vector, vectors) {
    totals->whole[own][vector] = totals->sixteenfold[own][vector] = (ivec){0}, totals->real[own][vector] = (vec){0};
  }
  int64_t line = 0;
  do {
    EACH(piece, pieces) {
      const char *from = words[piece] + line * WORD_ROW;
      EACH(part, (vectors * LANES + 15) / 16) __builtin_prefetch(from + (pieces > 1 ? NEAR_BYTES : FAR_BYTES) + 64 * part);
      EACH(step, steps) {
        // Loading the words again is cheaper than the spills that keeping them causes.
        if (!masks_codes(rows, type, products)) __asm__ volatile("" : "+r"(from));
        EACH(row, rows) EACH(vector, vectors) {
          const float *input = inputs[piece] + row * STAGED_STRIDE + line * steps + step;
          uvec loaded = (uvec)load(from + 4 * LANES * vector);
          if (masks_codes(rows, type, products)) {
            uvec codes = ((loaded >> step / 2 * 8) ^ 0x00880088) & 0x000f000f << step % 2 * 4;
            ivec *total = &(step % 2 ? totals->sixteenfold : totals->whole)[piece][vector];
            add_pair_products(products, total, (halves)codes, *(const input_pair *)input);
          } else if (products != FLOATS) {
            halves codes = (halves)((unsigned_halves)loaded << (16 - bits - step * bits)) >> (16 - bits);
            add_pair_products(products, &totals->whole[piece + row][vector], codes, *(const input_pair *)input);
          } else {
            totals->real[piece + row][vector] += *input * widen_codes(type, loaded, step);
          }
        }
      }
    }
  } while (++line < lines);
}

// A group's scales, and its zeros times those.
INLINE void widen_header(const struct format *format, const char *group, vec *scales, vec *offsets) {
  EACH(type, BF16 + 1) {
    if (type == (int)format->scale_type) EACH(at, VECTORS) scales[at] = load_first(type, group + at * LANES * size_of(type), LANES);
  }
  if (format->has_zeros) EACH(at, VECTORS) offsets[at] = scales[at] * load_int8(group + zeros_at(format) + at * LANES);
}

INLINE void multiply_all(const int pieces, const int rows, const enum element type, const enum products products,
                         const struct product *product) {
  const struct format format = *product->format;
  const int vectors = pieces * rows * VECTORS <= 2 * TILE_ROWS && rows < 3 ? VECTORS : 2;
  const int64_t lines = format.group * bits_in(type) / 32, header = codes_at(&format), stride = group_bytes(&format);
  const int64_t later_bytes = product->later.step * format.group;
  const char *weights[STREAMS], *words[STREAMS];
  const float *inputs[STREAMS];
  const struct summary *summaries[STREAMS];
  vec sums[GROUP_ROWS][VECTORS], scales[STREAMS][VECTORS], offsets[STREAMS][VECTORS];
  EACH(own, pieces * rows) EACH(at, VECTORS) sums[own][at] = splat(0);
  EACH(piece, pieces) EACH(at, VECTORS) scales[piece][at] = offsets[piece][at] = splat(0);
  EACH(piece, pieces) {
    weights[piece] = product->pieces[piece].weight;
    inputs[piece] = product->staged + product->pieces[piece].first * format.group;
    summaries[piece] = product->summaries + product->pieces[piece].first;
  }
  for (int64_t group = 0, groups = product->groups; group < groups; group++) {
    for (int64_t at = 0; rows > 1 && at < later_bytes; at += 64) __builtin_prefetch(product->later.at + group * later_bytes + at);
    EACH(piece, pieces) {
      EACH(part, 2) __builtin_prefetch(weights[piece] + (pieces > 1 ? NEAR_BYTES : FAR_BYTES) + 64 * part);
      widen_header(&format, weights[piece], scales[piece], offsets[piece]);
    }
    for (int first = 0; first < VECTORS; first += vectors) {
      struct totals totals;
      EACH(piece, pieces) words[piece] = weights[piece] + header + 4 * LANES * first;
      multiply_group(pieces, rows, vectors, type, products, words, inputs, lines, &totals);
      EACH(piece, pieces) EACH(row, rows) EACH(vector, vectors) {
        const struct summary *summary = summaries[piece] + row * ROW_GROUPS + group;
        ivec whole = totals.whole[piece + row][vector] + (totals.sixteenfold[piece + row][vector] >> 4);
        vec total = products == FLOATS ? totals.real[piece + row][vector] : __builtin_convertvector(whole, vec) * summary->unit;
        if (masks_codes(rows, type, products)) total -= 8 / zero_unit(type) * summary->sum;
        vec *sum = &sums[piece + row][first + vector];
        *sum = *sum - offsets[piece][first + vector] * summary->sum + total * scales[piece][first + vector];
      }
    }
    EACH(piece, pieces) weights[piece] += stride, inputs[piece] += format.group;
  }
  EACH(piece, pieces) EACH(row, rows) for (int at = 0; at < VECTORS; at++) {
    float *to = product->pieces[piece].sums + row * PANEL + at * LANES;
    store(to, load(to) + sums[piece + row][at]);
  }
}

// Everything that the loops depend on becomes a constant, so that the totals stay in registers.
INLINE void multiply_by_type(const int pieces, const int rows, const struct product *product) {
  enum element type = product->format->type;
  if (type == FP8) multiply_all(pieces, rows, FP8, FLOATS, product);
#define FOR_PRODUCTS(kind)                                                                                       \
  if (kind <= BEST_PRODUCTS && kind == product->format->products && type != FP8) {                               \
    type == INT4 ? multiply_all(pieces, rows, INT4, kind, product) : multiply_all(pieces, rows, INT8, kind, product); \
  }
  FOR_PRODUCTS(FLOATS) FOR_PRODUCTS(PAIRS) FOR_PRODUCTS(FUSED_PAIRS)
}

void multiply_groups(const struct format *format, int64_t rows, const float *staged, const struct summary *summaries,
                     const char *panel, int64_t groups, float *sums, struct prefetch later) {
  for (int64_t tile = 0, tiles = ceil_div(rows, GROUP_ROWS); tile < tiles; tile++) {
    struct share own = part_of(rows, tile, tiles);
    struct piece whole = {panel, 0, sums + own.first * PANEL};
    struct product product = {format, &whole, staged + own.first * STAGED_STRIDE, summaries + own.first * ROW_GROUPS, groups, later};
    later.step = 0;
#define FOR_ROWS(count) \
  if (count <= GROUP_ROWS && own.end - own.first == count) multiply_by_type(1, count, &product);
    FOR_ROWS(1) FOR_ROWS(2) FOR_ROWS(3) FOR_ROWS(4) FOR_ROWS(5) FOR_ROWS(6)
  }
}

void multiply_group_pieces(const struct format *format, const struct piece *pieces, const float *staged,
                           const struct summary *summaries, int64_t groups) {
  if (STREAMS == 1) {
    multiply_groups(format, 1, staged, summaries, pieces->weight, groups, pieces->sums, NOTHING);
  } else {
    multiply_by_type(STREAMS, 1, &(struct product){format, pieces, staged, summaries, groups, NOTHING});
  }
}
