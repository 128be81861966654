// One row's projection, straight from the packed weights.
//
// A Zen 3 core reads four long streams, which its own prefetcher follows, a third faster than one; a Zen 5 does best with one.
// So each panel is cut into STREAMS pieces, each stream takes a run of them, and the streams are interleaved in short segments.
// The pieces' sums are kept apart, and added in one order however the panels were divided.
#include "linear.h"

#define SEGMENT_ROWS INT8_GROUP
#define SECTION_CHUNKS 32  // packed at once
#define BATCH_PANELS 32

// Rows of one group. Offsets are from the start of a panel.
struct segment {
  const char *inputs;
  int64_t group, codes;
  int32_t rows;
  float input_scale, sum;  // of the inputs; a zero of 1 takes `sum` from a product. pack_inputs.h has what DOT_I8 makes of it.
};

struct section {
  const struct matrix *matrix;
  struct range chunks, panels;
  int64_t segment_count;
  struct segment segments[SECTION_CHUNKS * CHUNK_GROUPS];
  char records[SECTION_CHUNKS][4 * (CHUNK_ROWS + CHUNK_GROUPS)] ALIGNED;
  vec sums[BATCH_PANELS][STREAMS][VECTORS];
};

INLINE void prefetch_to_l1(const char *from, const int count) { EACH(line, (count + 63) / 64) __builtin_prefetch(from + PREFETCH_DISTANCE + 64 * line); }

INLINE void multiply_plain(const enum element type, const char *panel, const struct segment *segment, vec *sums) {
  const char *row = panel + segment->codes;
  vec totals[2][VECTORS], weights[VECTORS];
  EACH(at, VECTORS) totals[0][at] = totals[1][at] = splat(0);
  for (const float *input = (const float *)segment->inputs, *end = input + segment->rows; input < end;) {
    EACH(chain, 2) {
      if (chain && input == end) break;
      prefetch_to_l1(row, row_bytes(type));
      load_plain_row(type, row, weights);
      EACH(at, VECTORS) totals[chain][at] += *input * weights[at];
      input++, row += row_bytes(type);
    }
  }
  EACH(at, VECTORS) sums[at] += totals[0][at] + totals[1][at];
}

INLINE void multiply_bf12(const char *panel, const struct segment *segment, vec *sums) {
  const char *line = panel + segment->codes;
  vec totals[VECTORS][2];
  EACH(at, VECTORS) totals[at][0] = totals[at][1] = splat(0);
  prefetch_to_l1(line - BF12_HEADER, BF12_HEADER);
  for (const float *input = (const float *)segment->inputs, *end = input + segment->rows; input != end; line += BF12_LINE) {
    EACH(plane, 2) {
      vec inputs[4] = {splat(input[0]), splat(input[1]), splat(input[2]), splat(input[3])};
      prefetch_to_l1(line + plane * BF12_LINE / 2, BF12_LINE / 2);
      EACH(at, VECTORS) {
        uvec pairs[2];
        decode_plane(line, plane, at, pairs);
        EACH(pair, 2) {
          totals[at][0] += inputs[2 * pair] * even_row(pairs[pair]);
          totals[at][1] += inputs[2 * pair + 1] * odd_row(pairs[pair]);
        }
      }
      input += 4;
      __asm__ volatile("" : "+r"(line));  // loading the nibbles again is cheaper than the spills that keeping them causes
    }
  }
  EACH(at, VECTORS) sums[at] += (totals[at][0] + totals[at][1]) * powers_of_two(panel + segment->group, at);
}

INLINE void multiply_codes(const enum element type, const enum dot_kind dot, const struct format *format, const char *panel,
                           const struct segment *segment, vec *sums) {
  const int codes = 32 / bits_in(type), steps = codes / (dot == DOT_I8 ? 4 : dot == DOT_I16 ? 2 : 1);
  const char *words = panel + segment->codes, *input = segment->inputs, *group = panel + segment->group;
  const int from_start = dot == DOT_I8 && starts_below_bias(type);
  ivec whole[VECTORS];
  vec real[VECTORS], scales[VECTORS];
  EACH(at, VECTORS) whole[at] = from_start ? splat_word((const char *)&segment->sum) : (ivec){0}, real[at] = splat(0);
  prefetch_to_l1(words - WORD_ROW, WORD_ROW);
  UNROLL_4 for (int left = dot == DOT_I8 ? INT8_GROUP : segment->rows; left > 0; left -= codes, words += WORD_ROW, input += 4 * steps) {
    prefetch_to_l1(words, WORD_ROW);
    EACH(at, VECTORS) EACH(step, steps) {
      uvec loaded = load_words(words, at);
      if (dot == DOT_I8) whole[at] = dot_i8(whole[at], code_quads(type, loaded, step), splat_word(input + 4 * step));
      if (dot == DOT_I16) whole[at] = dot_i16(whole[at], (uvec)code_pairs(type, loaded, step), splat_word(input + 4 * step));
      if (dot == DOT_F32) real[at] += ((const float *)input)[step] * widen_codes(type, loaded, step);
    }
  }
  EACH(at, VECTORS) {
    if (dot != DOT_F32) real[at] = __builtin_convertvector(dot == DOT_I8 ? total_of_i8(whole[at]) : whole[at], vec) * segment->input_scale;
  }
  if (type != FP4 && format->has_zeros) {
    EACH(at, VECTORS) real[at] -= (load_zeros(type, format, group, at) + (float)(dot == DOT_I8 ? code_bias(type) : 0)) * segment->sum;
  } else if (dot == DOT_I8 && !from_start) {
    EACH(at, VECTORS) real[at] -= segment->sum;
  }
  load_scales(type, format, group, scales);
  EACH(at, VECTORS) sums[at] += real[at] * scales[at];
}

INLINE void multiply_section_as(const enum element type, const enum dot_kind dot, struct section *section) {
  const struct matrix matrix = *section->matrix;
  const struct format format = *matrix.format;
  int64_t panels = section->panels.end - section->panels.first, turns = ceil_div(section->segment_count, STREAMS);
  for (int64_t step = 0; step < panels; step++) {
    struct {
      const char *panel;
      const struct segment *segment, *end;
      vec *sums;
    } streams[STREAMS];
    EACH(stream, STREAMS) {
      int64_t panel = (stream * panels + step) / STREAMS, piece = (stream * panels + step) % STREAMS;
      struct range segments = split_range(section->segment_count, piece, STREAMS);
      streams[stream].panel = chunk_at(&matrix, section->panels.first + panel, 0), streams[stream].sums = section->sums[panel][piece];
      streams[stream].segment = section->segments + segments.first, streams[stream].end = section->segments + segments.end;
    }
    for (int64_t turn = 0; turn < turns; turn++) {
      for (__typeof__(*streams) *own = streams; own < streams + STREAMS; own++) {
        if (own->segment == own->end) continue;
        const struct segment *segment = own->segment++;
        if (is_plain(type)) multiply_plain(type, own->panel, segment, own->sums);
        if (type == BF12) multiply_bf12(own->panel, segment, own->sums);
        if (is_quantised(type)) multiply_codes(type, dot, &format, own->panel, segment, own->sums);
      }
    }
  }
}

// The types become constants, so that the totals stay in registers.
static void multiply_section(enum dot_kind dot, struct section *section) {
  enum element type = section->matrix->format->weight_type;
#define FOR(constant, kind) \
  if (has_dot(kind) && type == constant && dot == kind) multiply_section_as(constant, kind, section);
  FOR(F32, DOT_F32) FOR(F16, DOT_F32) FOR(BF16_PAIRS, DOT_F32) FOR(BF12, DOT_F32)
  FOR(INT8, DOT_F32) FOR(INT4, DOT_F32) FOR(FP8, DOT_F32) FOR(FP4, DOT_F32)
  FOR(INT8, DOT_I16) FOR(INT4, DOT_I16) FOR(FP4, DOT_I16) FOR(INT8, DOT_I8) FOR(INT4, DOT_I8) FOR(FP4, DOT_I8)
}

static float sum_of_inputs(enum dot_kind dot, const struct segment *segment) {
  typedef int16_t aliased_half __attribute__((may_alias));
  float sums[LINE_ROWS] = {0};
  for (int row = 0; row < segment->rows; row += LINE_ROWS) {
    if (dot == DOT_I16) EACH(at, LINE_ROWS) sums[at] += ((const aliased_half *)segment->inputs)[row + at];
    if (dot == DOT_F32) EACH(at, LINE_ROWS) sums[at] += ((const float *)segment->inputs)[row + at];
  }
  return ((sums[0] + sums[1]) + (sums[2] + sums[3]) + ((sums[4] + sums[5]) + (sums[6] + sums[7]))) * segment->input_scale;
}

static void list_segments(struct section *section, enum dot_kind dot, int64_t chunk, const char *record) {
  const struct format *format = section->matrix->format;
  int64_t rows = rows_in_chunk(format, chunk), group_rows = format->group == 1 ? rows : format->group;
  int64_t group = chunk * section->matrix->chunk_bytes, value_bytes = dot == DOT_I8 ? 1 : dot == DOT_I16 ? 2 : 4;
  int64_t header = codes_at(format), stride = row_bytes(format->weight_type);
  const float *input_scales = input_scales_of(dot, record);
  for (int64_t first = 0; first < rows; first += group_rows, group += header + group_rows * stride, input_scales += dot == DOT_I16) {
    for (int64_t row = 0; row < group_rows; row += SEGMENT_ROWS, input_scales += dot == DOT_I8) {
      struct segment *segment = &section->segments[section->segment_count++];
      *segment = (struct segment){record + (first + row) * value_bytes, group, group + header + row * stride,
                            min(SEGMENT_ROWS, group_rows - row), dot == DOT_F32 ? 1 : *input_scales, 0};
      segment->sum = dot == DOT_I8 ? input_scales[SUMS_AT] : format->has_zeros ? sum_of_inputs(dot, segment) : 0;
    }
  }
}

static void add_exceptions(struct section *section) {
  const struct matrix *matrix = section->matrix;
  for (int64_t panel = section->panels.first; panel < section->panels.end; panel++) {
    float *sums = (float *)section->sums[panel - section->panels.first];
    for (int64_t at = matrix->first_exceptions[panel]; at < matrix->first_exceptions[panel + 1]; at++) {
      struct exception each = matrix->exceptions[at];
      uint64_t chunk = each.place / PANEL / CHUNK_ROWS - section->chunks.first, row = each.place / PANEL % CHUNK_ROWS;
      if (chunk < (uint64_t)(section->chunks.end - section->chunks.first)) {
        sums[each.place % PANEL] += each.weight * ((const float *)section->records[chunk])[row];
      }
    }
  }
}

// Overlaps the first loads with packing the input. The streams' own prefetches start where these end.
INLINE void prefetch_streams(const struct matrix *matrix, struct range panels) {
  if (matrix->exceptions) __builtin_prefetch(matrix->first_exceptions + panels.first);
  for (int at = 0; at < PREFETCH_DISTANCE; at += 64) {
    EACH(stream, STREAMS) {
      __builtin_prefetch(chunk_at(matrix, panels.first, 0) + (panels.end - panels.first) * matrix->panel_bytes * stream / STREAMS + at);
    }
  }
}

void project_one_row(const struct linear *op, const struct matrix *matrix, struct place place, struct range panels) {
  enum dot_kind dot = !is_quantised(op->format.weight_type) ? DOT_F32 : op->format.dot == DOT_I8_SCALED ? DOT_I16 : op->format.dot;
  struct section section;
  section.matrix = matrix;
  for (int64_t batch = 0, batches = ceil_div(panels.end - panels.first, BATCH_PANELS); batch < batches; batch++) {
    struct range own = split_range(panels.end - panels.first, batch, batches);
    section.panels = (struct range){panels.first + own.first, panels.first + own.end};
    prefetch_streams(matrix, section.panels);
    const struct source source = source_of(op, place.row);
    for (int64_t panel = 0; panel < own.end - own.first; panel++) {
      EACH(piece, STREAMS) EACH(at, VECTORS) section.sums[panel][piece][at] = splat(0);
    }
    for (int64_t number = 0, sections = ceil_div(matrix->chunks, SECTION_CHUNKS); number < sections; number++) {
      section.chunks = split_range(matrix->chunks, number, sections), section.segment_count = 0;
      for (int64_t chunk = section.chunks.first; chunk < section.chunks.end; chunk++) {
        char *record = section.records[chunk - section.chunks.first];
        pack_chunk(op, matrix, dot, &source, chunk, record);
        list_segments(&section, dot, chunk, record);
      }
      if (matrix->exceptions) EACH(line, 2) __builtin_prefetch(matrix->exceptions + matrix->first_exceptions[section.panels.first] + 8 * line);
      multiply_section(dot, &section);
      if (matrix->exceptions) add_exceptions(&section);
    }
    for (int64_t panel = 0; panel < own.end - own.first; panel++) {
      vec(*sums)[VECTORS] = section.sums[panel];
      EACH(piece, STREAMS - 1) EACH(at, VECTORS) sums[0][at] += sums[piece + 1][at];
      apply_epilogue(op, &place, 1, section.panels.first + panel, (const float *)sums);
    }
  }
}
