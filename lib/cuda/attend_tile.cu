// The attention of a prefill over a 16-bit cache, on the tensor cores, in the manner of FlashAttention-2.
//
// A block takes a run of one sequence's consecutive tokens, and each warp 16 of their queries. There is a block for every
// token, as the host does not know the runs; those whose token is inside a run end at once. Keys and values come
// through shared memory, PANEL at a time. Queries and the softmax's weights are each split into two 16-bit terms.
#include "attention.cuh"

constexpr u32 MAX_VALUE_PANELS = CUDA_HEAD_WIDTH / PANEL;
constexpr float WEIGHT_SCALE = 16384;  // keeps small weights out of f16's subnormals

// Lines of PANEL 16-bit elements: one for each column of the keys, then for each panel one for each value.
// A line's four pieces are swizzled, so that the same piece of eight lines falls in different banks.
INLINE uint4 *piece_of(uint4 *lines, u32 line, u32 piece) { return lines + 4 * line + (piece ^ line / 2 % 4); }

// Two B operands of an mma: 16 lines from `first`, in two pieces from `piece`.
INLINE uint4 load_fragments(uint4 *lines, u32 first, u32 piece) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"((u32)__cvta_generic_to_shared(piece_of(lines, first + lane() % 16, piece + lane() / 16)))
               : "memory");
  return words;
}

// sums[16][PANEL] += (high + low)[16][16] x 16 lines
template <class Half> INLINE void multiply_lines(float (&sums)[4][4], uint4 high, uint4 low, uint4 *lines, u32 first) {
  const uint4 right[] = {load_fragments(lines, first, 0), load_fragments(lines, first, 2)};
  UNROLLED for (u32 term = 0; term < 2; ++term)
    UNROLLED for (u32 piece = 0; piece < 4; ++piece)
      Half::multiply(sums[piece], term ? high : low, word_of(right[piece / 2], piece % 2 * 2), word_of(right[piece / 2], piece % 2 * 2 + 1));
}

// The tokens of the run that starts at `token`, or 0 if none does. Runs also end at multiples of `longest`.
INLINE u32 run_length(const Attention &p, u32 token, u32 longest) {
  auto continues = [&](u32 at) {
    return at % longest && at < p.tokens && __ldg(p.slots + at) == __ldg(p.slots + at - 1) &&
           __ldg(p.indices + at) == __ldg(p.indices + at - 1) + 1 && (u32)__ldg(p.indices + at) != 0;
  };
  if (continues(token)) return 0;
  ROLLED for (u32 length = 1;; length += WARP)
    if (const u32 ends = __ballot_sync(ALL_LANES, !continues(token + length + lane()))) return length + __popc((ends - 1) & ~ends);
}

// One of the two queries that a lane has a part of. A padding query repeats another, and stores nothing.
struct Query {
  u32 token, head, index;
  bool is_real;
  Span span;
  Softmax softmax;  // with the sum over this lane's keys
  float input_scale;
};

template <class Half> INLINE void attend_tile() {
  const Attention p;
  const u32 threads = p.warps * WARP, first_token = p.tokens - 1 - blockIdx.x;  // the longest work starts first
  const u32 length = run_length(p, first_token, 16 * p.warps / p.block_heads);
  if (!length) return;
  const Queries heads(p);
  if (!heads.count) return;
  const Sequence sequence(p, first_token);
  const Span span = {p.span_of(sequence, sequence.index).first,
                     p.span_of(sequence, min(sequence.index + length, sequence.context) - 1).end};

  const u32 steps = p.key_width / 16, value_panels = ceil_div(p.value_width, PANEL);
  const u32 stage_pieces = 4 * (p.key_width + value_panels * PANEL);
  auto lines_of = [&](u32 row) { return shared_memory + row / PANEL % 2 * stage_pieces; };
  auto query_term = [&](u32 step, u32 term) { return shared_memory + 2 * stage_pieces + (2 * step + term) * threads + threadIdx.x; };

  // Values that no query sees may be anything, even NaNs, so they become zeros.
  auto start_copies = [&](u32 first) {
    if (first < span.end) {
      const char *page = sequence.head_in_page(first, heads.kv_head);
      for (u32 at = threadIdx.x; at < 4 * p.key_width; at += threads)
        start_copy(piece_of(lines_of(first), at / 4, at % 4), page + p.key_at(first, 0) + 16 * at);
      for (u32 at = threadIdx.x; at < 4 * value_panels * PANEL; at += threads) {
        const u32 row = first + at / 4 % PANEL, column = at / (4 * PANEL) * PANEL + at % 4 * 8;
        const bool is_wanted = span.has(row) && column < p.value_width;
        start_copy(piece_of(lines_of(first), p.key_width + at / 4, at % 4), page + (is_wanted ? p.value_at(row, column) : 0), is_wanted);
      }
    }
    end_copy_group();
  };
  const u32 start = span.first / PANEL * PANEL;
  start_copies(start);

  // Each lane prepares the elements of its own fragments, in f32 at first, as their scale is not yet known.
  Query queries[2];
  float inverse_scales[2];
  UNROLLED for (u32 i = 0; i < 2; ++i) {
    const u32 place = 16 * warp() + 8 * i + quad(), in_run = place / p.block_heads, in_block = place % p.block_heads;
    Query &own = queries[i];
    own.is_real = in_run < length && in_block < heads.count;
    own.token = first_token + min(in_run, length - 1), own.head = heads.first + min(in_block, heads.count - 1);
    own.index = sequence.index + min(in_run, length - 1), own.span = p.span_of(sequence, own.index);
    const Head<QUERY, 4> head(p, own.token, own.head);
    u32 absmax = 0;
    _Pragma("unroll 2") for (u32 eight = 0; eight < 2 * steps; ++eight) {
      const float2 pair = {head[8 * eight + 2 * in_quad()], head[8 * eight + 2 * in_quad() + 1]};
      ((float2 *)query_term(eight / 2, eight % 2))[i] = pair;
      absmax = max(absmax, max(magnitude_bits(pair.x), magnitude_bits(pair.y)));
    }
    const InputScale input_scale(reduce_lanes<Max, 4>(absmax));
    own.input_scale = input_scale.size, inverse_scales[i] = input_scale.inverse;
  }
  ROLLED for (u32 step = 0; step < steps; ++step) {
    float values[8];
    UNROLLED for (u32 at = 0; at < 8; ++at) values[at] = ((float *)query_term(step, at / 4))[at % 4] * inverse_scales[at / 2 % 2];
    asm volatile("" ::: "memory");  // the terms take the floats' place
    UNROLLED for (u32 term = 0; term < 2; ++term) *query_term(step, term) = split_off_term<Half>(values);
  }

  float sums[MAX_VALUE_PANELS][4][4] = {};
  ROLLED for (u32 first = start; first < span.end; first += PANEL) {
    wait_for_copies<0>();
    __syncthreads();  // these keys have arrived, and the place of the last ones is free
    start_copies(first + PANEL);
    if (16 * warp() >= length * p.block_heads) continue;

    // [eight keys][2 query + key]
    float scores[4][4] = {}, decays[2];
    _Pragma("unroll 2") for (u32 step = 0; step < steps; ++step)
      multiply_lines<Half>(scores, *query_term(step, 0), *query_term(step, 1), lines_of(first), 16 * step);

    UNROLLED for (u32 i = 0; i < 2; ++i) {
      Query &own = queries[i];
      float row_max = own.softmax.row_max, exp_sum = 0;
      UNROLLED for (u32 at = 0; at < 8; ++at) {
        const u32 row = first + at / 2 * 8 + 2 * in_quad() + at % 2;
        float &score = scores[at / 2][2 * i + at % 2];
        score = p.score(score * own.input_scale, own.head, own.index, row);
        if (!own.span.has(row)) score = -__int_as_float(0x7F800000);
        row_max = max(row_max, score);
      }
      row_max = reduce_lanes<Max, 4>(row_max);
      UNROLLED for (u32 at = 0; at < 8; ++at) {
        float &score = scores[at / 2][2 * i + at % 2];
        score = __expf(score - row_max), exp_sum += score;
      }
      decays[i] = __expf(own.softmax.row_max - row_max);
      own.softmax = {row_max, own.softmax.exp_sum * decays[i] + exp_sum};
    }

    uint4 weights[2][2];  // [16 keys][term]: the scores already have the layout of an mma's A operand
    UNROLLED for (u32 step = 0; step < 2; ++step) {
      float values[8];
      UNROLLED for (u32 at = 0; at < 8; ++at) values[at] = scores[2 * step + at / 4][at % 4] * WEIGHT_SCALE;
      UNROLLED for (uint4 &term : weights[step]) term = split_off_term<Half>(values);
    }
    UNROLLED for (u32 panel = 0; panel < MAX_VALUE_PANELS; ++panel) {
      if (panel >= value_panels) continue;
      float products[4][4] = {};
      UNROLLED for (u32 step = 0; step < 2; ++step)
        multiply_lines<Half>(products, weights[step][0], weights[step][1], lines_of(first), p.key_width + panel * PANEL + 16 * step);
      UNROLLED for (u32 at = 0; at < 16; ++at) {
        float &sum = sums[panel][at / 4][at % 4];
        sum = sum * decays[at / 2 % 2] + products[at / 4][at % 4];
      }
    }
  }

  UNROLLED for (u32 i = 0; i < 2; ++i) {
    Query &own = queries[i];
    own.softmax.exp_sum = reduce_lanes<Sum, 4>(own.softmax.exp_sum);
    const float factor = p.normaliser(own.softmax, own.token, own.head, own.is_real && in_quad() == 0) / WEIGHT_SCALE;
    float2 *out = (float2 *)p.out_of(own.token, own.head) + in_quad();
    UNROLLED for (u32 eight = 0; eight < 4 * MAX_VALUE_PANELS; ++eight) {
      const float *pair = sums[eight / 4][eight % 4] + 2 * i;
      if (8 * eight < p.value_width && own.is_real) out[4 * eight] = {pair[0] * factor, pair[1] * factor};
    }
  }
}

KERNEL attend_tile_bf16() { attend_tile<Bf16>(); }
KERNEL attend_tile_f16() { attend_tile<Fp16>(); }
