// The projection of a few tokens, which is still memory-bound. A block takes one panel for BATCH_ROWS packed rows. As in
// decoding, its warps divide the depth, and load the weights straight into fragments.
#include "rows.cuh"

template <class F> INLINE void project_batch() {
  constexpr u32 TILES = BATCH_ROWS / 8, TERMS = F::Half::TERMS, AT_ONCE = F::IS_QUANTISED ? 4 : 2;
  const Linear p;
  const Weights<F> weights;
  Rows &rows = Rows::of_block();
  float *warp_sums = (float *)rows.memory_after();
  const u32 matrix = blockIdx.z, share = ceil_div(p.slabs, p.warps), end = min((warp() + 1) * share, p.slabs);
  const char *panel = weights.panel_at(matrix * p.panels + blockIdx.y);

  ROLLED for (u32 skipped = blockIdx.x * BATCH_ROWS; skipped < p.tokens * p.choices; skipped += gridDim.x * BATCH_ROWS) {
    const u32 count = rows.gather(p, matrix, skipped, BATCH_ROWS);
    if (!count) return;
    const char *packed_inputs[TILES];
    UNROLLED for (u32 tile = 0; tile < TILES; ++tile) packed_inputs[tile] = rows.packed_input_at(p, tile * 8 + quad(), count);

    float sums[TILES][8] = {};
    ROLLED for (u32 first = warp() * share; first < end; first += AT_ONCE) {
      uint4 pieces[AT_ONCE][F::PIECES];
      UNROLLED for (u32 i = 0; i < AT_ONCE; ++i)
        UNROLLED for (u32 j = 0; j < F::PIECES; ++j)
          pieces[i][j] = load_once(weights.first_piece(panel, j) + weights.slab_offset(first, i), first + i < end);
      UNROLLED for (u32 i = 0; i < AT_ONCE; ++i) {
        const u32 slab = min(first + i, end - 1);
        const uint4 stored = weights.load_scales(panel, slab);
        const auto fragment = weights.unpack(pieces[i], weights.load_zeros(panel, slab));
        float scales[4];
        UNROLLED for (u32 column = 0; column < 4; ++column) scales[column] = weights.scale_of(stored, column);
        UNROLLED for (u32 tile = 0; tile < TILES; ++tile) {
          uint4 terms[TERMS] = {};
          UNROLLED for (u32 term = 0; term < TERMS; ++term)
            if (term < p.terms && first + i < end && tile * 8 < count)
              terms[term] = __ldg((const uint4 *)(packed_inputs[tile] + p.term_at(slab, term)));
          add_products<F>(sums[tile], fragment, scales, terms, p.terms);
        }
      }
    }

    UNROLLED for (u32 tile = 0; tile < TILES; ++tile) store_sums(warp_sums + (warp() * BATCH_ROWS + tile * 8) * SUMS_STRIDE, sums[tile]);
    __syncthreads();
    ROLLED for (u32 at = warp(); at < count; at += p.warps) {
      float product = 0;
      for (u32 each = 0; each < p.warps; ++each) product += warp_sums[(each * BATCH_ROWS + at) * SUMS_STRIDE + lane()];
      apply_epilogue<1>(p, matrix, blockIdx.y, {rows.numbers[at]}, {product * rows.factors[at]});
    }
    if (count < BATCH_ROWS) return;
  }
}

FOR_EACH_FORMAT(project_batch)
