// Packs bf16 weights, [panels * PANEL][depth], as BF12. An export calls this on its own host.
#include "bf12.h"

#define memcpy __builtin_memcpy  // which is inlined, even in freestanding code
#define BIAS 127
#define BINADES 14  // that a nibble and the low byte reach

typedef union {
  uint32_t bits;
  float value;
} float_bits;

// One column's weights in one group, padded with zeros.
struct column {
  int16_t weights[CHUNK_ROWS];
  int16_t top, lowest;  // the largest biased exponent, and the least magnitude that is no exception
};

static inline void read_column(const int16_t *restrict from, int64_t count, struct column *restrict column) {
  int16_t absmax = 1 << 7;
  for (int64_t row = 0; row < count; row++) {
    int16_t magnitude = from[row] & 0x7fff;
    column->weights[row] = from[row], absmax = magnitude > absmax ? magnitude : absmax;
  }
  for (int64_t row = count; row < CHUNK_ROWS; row++) column->weights[row] = 0;
  column->top = absmax >> 7;
  column->lowest = (column->top < BINADES ? 1 : column->top - BINADES + 1) << 7;
}

static inline int is_exception(const struct column *column, int row) {
  return (uint16_t)((column->weights[row] & 0x7fff) - 1) < (uint16_t)(column->lowest - 1);
}

static inline int exceptions_in(const struct column *column) {
  int16_t count = 0;
  for (int row = 0; row < CHUNK_ROWS; row++) count += is_exception(column, row);
  return count;
}

// Of `rows` rows. Returns -1 if a weight is not finite.
int64_t kvpass_count_exceptions(const int16_t *weights, int64_t rows, int64_t depth, int64_t group) {
  int64_t count = 0;
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t first = 0; first < depth; first += group) {
      struct column column;
      read_column(weights + row * depth + first, depth - first < group ? depth - first : group, &column);
      if (column.top == 0xff) return -1;
      count += exceptions_in(&column);
    }
  }
  return count;
}

// The biased exponent of the largest power of two by which the scaled weights stay within WEIGHT_NORM.
static int factor_exponent(const uint16_t *scaled) {
  float parts[LINE_ROWS] = {0}, squares = 0;
  for (int row = 0; row < CHUNK_ROWS; row += LINE_ROWS) {
    for (int at = 0; at < LINE_ROWS; at++) {
      float value = (float_bits){(uint32_t)scaled[row + at] << 16}.value;
      parts[at] += value * value;
    }
  }
  for (int at = 0; at < LINE_ROWS; at++) squares += parts[at];
  return (float_bits){.value = WEIGHT_NORM / __builtin_sqrtf(squares < 1 ? 1 : squares)}.bits >> 23;
}

static void write_column(const struct column *restrict column, int number, int64_t rows, uint8_t *restrict group) {
  uint16_t scaled[CHUNK_ROWS];
  uint8_t lows[CHUNK_ROWS], nibbles[CHUNK_ROWS];
  for (int row = 0; row < CHUNK_ROWS; row++) {
    int16_t magnitude = column->weights[row] & 0x7fff;
    scaled[row] = magnitude < column->lowest ? 0 : magnitude + (BIAS - column->top) * 128;
    lows[row] = scaled[row], nibbles[row] = (scaled[row] >> 8 & 7) | (column->weights[row] >> 12 & 8);
  }
  group[number] = column->top, group[PANEL + number] = factor_exponent(scaled);
  uint8_t *line = group + BF12_HEADER + bf12_place(0, number);
  for (int64_t first = 0; first < rows; first += LINE_ROWS, line += BF12_LINE) {
    uint32_t planes[3], later;
    memcpy(planes, lows + first, LINE_ROWS), memcpy(&planes[2], nibbles + first, 4), memcpy(&later, nibbles + first + 4, 4);
    planes[2] |= later << 4;
    for (int plane = 0; plane < 3; plane++) {
      for (int row = 0; row < 4; row += 2) memcpy(line + plane * BF12_PLANE + bf12_place(row, 0), (char *)&planes[plane] + row, 2);
    }
  }
}

// `to` must have room for the exceptions that were counted. Returns their number.
int64_t kvpass_pack_bf12(const int16_t *weights, int64_t panels, int64_t depth, int64_t group, uint8_t *to) {
  int64_t groups = (depth + group - 1) / group, group_bytes = BF12_HEADER + group / LINE_ROWS * BF12_LINE;
  uint32_t *index = (uint32_t *)(to + panels * groups * group_bytes), listed = 0;
  struct exception *exceptions = (struct exception *)((char *)index + bf12_index_bytes(panels));
  for (int64_t panel = 0; panel < panels; panel++, weights += PANEL * depth) {
    index[panel] = listed;
    for (int64_t first = 0; first < depth; first += group, to += group_bytes) {
      for (int number = 0; number < PANEL; number++) {
        struct column column;
        read_column(weights + number * depth + first, depth - first < group ? depth - first : group, &column);
        write_column(&column, number, group, to);
        for (int row = 0, left = exceptions_in(&column); left; row++) {
          if (!is_exception(&column, row)) continue;
          float weight = (float_bits){(uint32_t)column.weights[row] << 16}.value;
          exceptions[listed++] = (struct exception){(first / group * CHUNK_ROWS + row) * PANEL + number, weight};
          left--;
        }
      }
    }
  }
  return index[panels] = listed;
}
