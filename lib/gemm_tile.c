#include "gemm_tile.h"

#include "mmla.h"

#define LINES (CHUNK_ROWS / LINE_ROWS)
#define EACH_TOTAL EACH(row, rows) EACH(half, 2)

struct prefetches {
  const char *records, *ahead;
  int64_t step;
};

// The prefetches that go with that many `lines` of a strip. They are spread out, as a burst would stall the loads behind it.
INLINE void prefetch_for(const int lines, const enum dot_kind dot, struct prefetches *prefetch) {
  const int record_lines = (lines * tile_rows(dot) * RECORD_BYTES[dot] / 64 + STRIPS * LINES - 1) / (STRIPS * LINES);
  EACH(line, record_lines) __builtin_prefetch(prefetch->records + 64 * line);
  EACH(line, 2) __builtin_prefetch(prefetch->ahead + 64 * line, 0, 2);
  prefetch->records += 64 * record_lines, prefetch->ahead += lines * prefetch->step;
}

INLINE void multiply_f32(const int rows, const struct gemm_tile *tile, int strip, struct prefetches *prefetch) {
  const uvec(*words)[2] = tile->weights->words[strip];
  vec totals[TILE_ROWS][2];
  EACH_TOTAL totals[row][half] = splat(0);
  for (const char *input = tile->records, *end = input + 4 * tile->weights->group_rows; input < end;) {
    prefetch_for(1, DOT_F32, prefetch);
    EACH(step, LINE_ROWS) {
      EACH_TOTAL totals[row][half] += *(const float *)(input + row * RECORD_BYTES[DOT_F32]) * (vec)(*words)[half];
      input += 4, words++;
    }
  }
  vec(*sums)[VECTORS] = tile->sums;
  EACH_TOTAL sums[row][2 * strip + half] += totals[row][half];
}

INLINE void multiply_i16(const int rows, const struct gemm_tile *tile, int strip, struct prefetches *prefetch) {
  const struct unpacked *weights = tile->weights;
  const uvec(*words)[2] = weights->words[strip];
  const char *input = tile->records;
  for (int64_t group = 0; group < weights->groups; group++) {
    ivec totals[TILE_ROWS][2];
    EACH_TOTAL totals[row][half] = (ivec){0};
    const char *end = input + 2 * weights->group_rows;
    do {
      prefetch_for(1, DOT_I16, prefetch);
      EACH(step, LINE_ROWS / 2) {
        uvec own[2] = {(*words)[0], (*words)[1]};
        EACH(row, rows) {
          ivec inputs = splat_word(input + row * RECORD_BYTES[DOT_I16]);
          EACH(half, 2) totals[row][half] = dot_i16(totals[row][half], own[half], inputs);
        }
        input += 4, words++;
      }
    } while (input != end);
    vec(*sums)[VECTORS] = tile->sums, scales[2] = {weights->scales[group][2 * strip], weights->scales[group][2 * strip + 1]};
    const char *records = tile->records;
    EACH(row, rows) {
      float input_scale = input_scales_of(DOT_I16, records + row * RECORD_BYTES[DOT_I16])[group];
      EACH(half, 2) sums[row][2 * strip + half] += __builtin_convertvector(totals[row][half], vec) * scales[half] * input_scale;
    }
  }
}

#if HAS_MMLA
INLINE void multiply_bf16(const int rows, const struct gemm_tile *tile, int strip, struct prefetches *prefetch) {
  ivec totals[TILE_ROWS][2];
  for (int64_t row = 0; row < tile->weights->group_rows; row += LINE_ROWS) prefetch_for(1, DOT_BF16, prefetch);
  multiply_blocks(DOT_BF16, rows, tile->records, tile->weights->words[strip], tile->weights->group_rows / 2, totals);
  EACH_TOTAL tile->sums[row][2 * strip + half] += (vec)totals[row][half];
}
#endif

INLINE void multiply_i8_group(const int rows, const char *input, const uvec (*words)[2], ivec (*totals)[2]) {
#if HAS_MMLA
  multiply_blocks(DOT_I8, rows, input, words, INT8_GROUP / 4, totals);
#elif defined(__ARM_FEATURE_DOTPROD)
  EACH(pair, INT8_GROUP / 8) EACH_TOTAL {
    totals[row][half] = dot_i8_twice(totals[row][half], words[2 * pair][half], words[2 * pair + 1][half], input + row * RECORD_BYTES[DOT_I8] + 8 * pair);
  }
#else
  EACH(step, INT8_GROUP / 4) {
    uvec own[2] = {words[step][0], words[step][1]};
    EACH(row, rows) {
      ivec inputs = splat_word(input + row * RECORD_BYTES[DOT_I8] + 4 * step);
      EACH(half, 2) totals[row][half] = dot_i8(totals[row][half], own[half], inputs);
    }
  }
#endif
}

INLINE void multiply_i8(const int rows, const enum correction correction, const struct gemm_tile *tile, int strip, struct prefetches *prefetch) {
  const struct unpacked *weights = tile->weights;
  const uvec(*words)[2] = weights->words[strip];
  const char *input = tile->records;
  const float *input_scales = input_scales_of(DOT_I8, input);
  vec *sums = tile->sums[0] + 2 * strip;
  for (int64_t group = 0, groups = weights->groups; group < groups; group++, input_scales++, input += INT8_GROUP, words += INT8_GROUP / 4) {
    ivec totals[TILE_ROWS][2];
    prefetch_for(INT8_GROUP / LINE_ROWS, DOT_I8, prefetch);
    EACH_TOTAL {
      totals[row][half] = correction == FROM_START ? splat_word((const char *)(input_scales + SUMS_AT) + row * RECORD_BYTES[DOT_I8]) : (ivec){0};
    }
    multiply_i8_group(rows, input, words, totals);
    EACH(row, rows) {
      float input_scale = input_scales[row * RECORD_BYTES[DOT_I8] / 4], sum = input_scales[row * RECORD_BYTES[DOT_I8] / 4 + SUMS_AT];
      EACH(half, 2) {
        vec total = __builtin_convertvector(total_of_i8(totals[row][half]), vec) * input_scale;
        if (correction != FROM_START) total -= correction == BY_ZEROS ? weights->zeros[group][2 * strip + half] * sum : splat(sum);
        sums[row * VECTORS + half] += total * weights->scales[group][2 * strip + half];
      }
    }
    __asm__ volatile("" ::: "memory");  // keeps the sums out of registers, which the totals need
  }
}

// Each half of a lane sums four products, and dot_i16 then applies those sums' multipliers.
INLINE void multiply_i8_scaled(const int rows, const struct gemm_tile *tile, int strip, struct prefetches *prefetch) {
  const struct unpacked *weights = tile->weights;
  const uvec(*words)[2] = weights->words[strip];
  const char *input = tile->records;
  for (int64_t group = 0; group < weights->groups; group++) {
    ivec totals[TILE_ROWS][2];
    EACH_TOTAL totals[row][half] = (ivec){0};
    const char *end = input + weights->group_rows / LINE_ROWS * SCALED_LINE;
    do {
      prefetch_for(INT8_GROUP / LINE_ROWS, DOT_I8_SCALED, prefetch);
      EACH(line, INT8_GROUP / LINE_ROWS) {
        uvec own[2][2] = {{words[0][0], words[0][1]}, {words[1][0], words[1][1]}};
        EACH(row, rows) {
          const char *from = input + row * RECORD_BYTES[DOT_I8_SCALED];
          ivec sums[2] = {{0}, {0}};
          EACH(step, 2) {
            ivec inputs = splat_word(from + 4 * step);
            EACH(half, 2) sums[half] = dot_i8(sums[half], own[step][half], inputs);
          }
          ivec multipliers = splat_word(from + LINE_ROWS);
          EACH(half, 2) totals[row][half] = dot_i16(totals[row][half], (uvec)sums[half], multipliers);
        }
        input += SCALED_LINE, words += 2;
      }
    } while (input != end);
    vec(*sums)[VECTORS] = tile->sums;
    const float *input_scales = input_scales_of(DOT_I8_SCALED, tile->records) + group;
    EACH(row, rows) {
      float input_scale = input_scales[row * RECORD_BYTES[DOT_I8_SCALED] / 4], sum = input_scales[row * RECORD_BYTES[DOT_I8_SCALED] / 4 + SUMS_AT];
      EACH(half, 2) {
        vec total = __builtin_convertvector(totals[row][half], vec) * input_scale - weights->zeros[group][2 * strip + half] * sum;
        sums[row][2 * strip + half] += total * weights->scales[group][2 * strip + half];
      }
    }
  }
}

INLINE void multiply_tile_as(const enum dot_kind dot, const int rows, struct gemm_tile *tile) {
  struct prefetches prefetch = {tile->next_records, tile->ahead, tile->ahead_step};
  for (int strip = 0; strip < STRIPS; strip++) {
    if (dot == DOT_F32) multiply_f32(rows, tile, strip, &prefetch);
    if (dot == DOT_I16) multiply_i16(rows, tile, strip, &prefetch);
#if HAS_MMLA
    if (dot == DOT_BF16) multiply_bf16(rows, tile, strip, &prefetch);
#endif
    if (dot == DOT_I8_SCALED) multiply_i8_scaled(rows, tile, strip, &prefetch);
    if (dot == DOT_I8) {
      if (tile->weights->correction == BY_ZEROS) multiply_i8(rows, BY_ZEROS, tile, strip, &prefetch);
      else if (starts_below_bias(FP4) && tile->weights->correction == FROM_START) multiply_i8(rows, FROM_START, tile, strip, &prefetch);
      else multiply_i8(rows, BY_SUM, tile, strip, &prefetch);
    }
  }
  tile->ahead = prefetch.ahead;
}

// A function for each dot and count of rows, so that its totals stay in registers.
#if TILE_ROWS == 4
#define FOR_ROWS(each, dot) each(dot, 1) each(dot, 2) each(dot, 3) each(dot, 4)
#elif TILE_ROWS == 6
#define FOR_ROWS(each, dot) each(dot, 1) each(dot, 2) each(dot, 3) each(dot, 4) each(dot, 5) each(dot, 6)
#else
#define FOR_ROWS(each, dot) \
  each(dot, 1) each(dot, 2) each(dot, 3) each(dot, 4) each(dot, 5) each(dot, 6) each(dot, 7) each(dot, 8) each(dot, 9) each(dot, 10) each(dot, 11) each(dot, 12)
#endif
#define FOR_TILES(each) \
  FOR_ROWS(each, DOT_F32) FOR_ROWS(each, DOT_I16) FOR_ROWS(each, DOT_I8) FOR_ROWS(each, DOT_I8_SCALED) FOR_ROWS(each, DOT_BF16)

#define DEFINE(dot, count) \
  static void tile_##dot##_##count(struct gemm_tile *tile) { multiply_tile_as(dot, count, tile); }
FOR_TILES(DEFINE)

tile_function *choose_tile(enum dot_kind dot, int64_t rows) {
#define CHOOSE(kind, count) \
  if (has_dot(kind) && count <= tile_rows(kind) && dot == kind && rows == count) return tile_##kind##_##count;
  FOR_TILES(CHOOSE)
  __builtin_trap();
}
