// The projection of decoding. A block takes a panel, or a part of one, for one row, and its warps divide the depth.
//
// Weights go from memory straight into fragments. A warp takes eight slabs at a time, and quad i splits the inputs of
// slab i into terms. Only that one of a slab's eight products is of use, but the tensor cores have the time, and so
// the inputs need neither shared memory nor a barrier.
//
// A narrow matrix has too few panels to fill a card, so each is cut into `panel_parts` of fewer columns. The quads that
// this leaves spare take the same columns of the next slabs, and so a step multiplies `panel_parts` slabs.
#include "linear.cuh"

template <class F> INLINE void project_row() {
  using Half = typename F::Half;
  constexpr u32 RUN = 8, AT_ONCE = RUN / F::PIECES;  // slabs and steps; a lane has up to eight loads in flight
  const Linear p;
  CONSTANT(panel_parts);  // 1, 2 or 4; 1 if it is gated
  const u32 panel_number = blockIdx.x / panel_parts, part = blockIdx.x % panel_parts;
  const u32 in_step = panel_parts == 1 ? 0 : quad() * panel_parts / 8;  // this lane's slab
  auto is_odd = [&](u32 step) { return panel_parts == 1 ? step % 2 : in_step % 2; };
  const Weights<F> weights((part * 8 + quad() * panel_parts % 8) / panel_parts);
  float *warp_sums = (float *)shared_memory, *warp_squares = warp_sums + p.warps * PANEL;

  const u32 row = blockIdx.y;
  const u64 matrix = p.has_experts ? p.experts[row] : row % p.choices;
  if (matrix >= p.matrices) return;
  const char *panel = weights.panel_at((u32)matrix * p.panels + panel_number);
  Input input(p, p.input_of(row), warp_squares);

  const u32 share = ceil_div(p.slabs, p.warps), end = min((warp() + 1) * share, p.slabs);
  float sums[4] = {};
  ROLLED for (u32 run = warp() * share; run < end; run += RUN) {
    uint4 terms[Half::TERMS];
    float factors[2][4];  // for the slabs whose products this lane gets, in even steps and in odd ones
    UNROLLED for (u32 first = 0; first < RUN; first += AT_ONCE) {
      if (first * panel_parts >= RUN || run + first * panel_parts >= end) break;
      uint4 pieces[AT_ONCE][F::PIECES];
      u32 zeros[AT_ONCE];
      UNROLLED for (u32 i = 0; i < AT_ONCE; ++i) {
        const u32 later = (first + i) * panel_parts, slab = run + in_step + later;
        UNROLLED for (u32 j = 0; j < F::PIECES; ++j)
          pieces[i][j] = load_once(weights.first_piece(panel, j) + weights.slab_offset(run + in_step, later), later < RUN && slab < end);
        zeros[i] = weights.load_zeros(panel, min(slab, end - 1));
      }
      if (first == 0) {  // while those loads are on their way
        uint4 scales[2];
        UNROLLED for (u32 i = 0; i < 2; ++i) scales[i] = weights.load_scales(panel, min(run + 2 * in_quad() + is_odd(i), end - 1));
        float values[8], size = 1;
        input.load(run * SLAB + lane() * 8, end * SLAB, values);
        if (Half::IS_NARROW) {
          InputScale input_scale(reduce_lanes<Max>(absmax_bits(values)));
          UNROLLED for (float &value : values) value *= input_scale.inverse;
          size = input_scale.size;
        }
        UNROLLED for (uint4 &term : terms) term = split_off_term<Half>(values);
        UNROLLED for (u32 i = 0; i < 8; ++i) factors[i / 4][i % 4] = weights.scale_of(scales[i / 4], i % 4) * size;
      }
      UNROLLED for (u32 i = 0; i < AT_ONCE; ++i) {
        const u32 later = (first + i) * panel_parts;
        if (later >= RUN) continue;
        const auto fragment = weights.unpack(pieces[i], zeros[i]);
        float products[8] = {};
        UNROLLED for (u32 term = Half::TERMS; term--;) fragment.multiply(products, terms[term]);
        UNROLLED for (u32 column = 0; column < 4; ++column) {
          const float product = is_odd(i) ? products[2 * column + 1] : products[2 * column];
          const float sum = sums[column] + product * factors[i % 2][column];
          sums[column] = in_quad() == (later + in_step) / 2 ? sum : sums[column];  // not a branch, between products
        }
      }
    }
  }

  UNROLLED for (float &sum : sums) sum = reduce_lanes<Sum, 4>(sum);
  const float squares = reduce_lanes<Sum>(input.squares);
  if (in_quad() == 0) ((float4 *)(warp_sums + warp() * PANEL))[quad()] = {sums[0], sums[1], sums[2], sums[3]};
  if (lane() == 0) warp_squares[warp()] = squares;
  __syncthreads();
  if (warp()) return;
  float product = 0, all_squares = 0;
  for (u32 each = 0; each < p.warps; ++each) product += warp_sums[each * PANEL + lane()], all_squares += warp_squares[each];
  UNROLLED for (u32 parts = 2; parts <= 4; parts *= 2)
    if (parts <= panel_parts) product += __shfl_xor_sync(ALL_LANES, product, PANEL / parts);
  const bool is_in_part = lane() * panel_parts / PANEL == part;
  apply_epilogue<1>(p, matrix, panel_number, {is_in_part ? row : NO_ROW}, {product * input.late_factor(all_squares)});
}

FOR_EACH_FORMAT(project_row)
