// The projection of a prefill, which is compute-bound. A block takes several panels for up to PREFILL_ROWS packed rows.
//
// Slabs and their inputs are copied into a ring of `stages` in shared memory, ahead of their use. There they lie in
// pieces of 16 bytes for each lane, so that a warp reads a fragment with no bank conflict.
#include "rows.cuh"

// The warps stand in a grid, `warps_across` wide. Each takes `warp_panels`, for `warp_eights` times eight rows.
struct Tiling {
  CONSTANT(warps_across);
  CONSTANT(warp_panels);
  CONSTANT(warp_eights);
  CONSTANT(stages);  // 3 or 4
  static constexpr u32 MAX_PANELS = 2, MAX_EIGHTS = 8;
  static constexpr u32 MAX_COPIES = 4;  // by one warp: of a slab's pieces, and of eights of rows
};

template <class F> INLINE void project_tile() {
  constexpr u32 TERMS = F::Half::TERMS, PANELS = Tiling::MAX_PANELS, EIGHTS = Tiling::MAX_EIGHTS, COPIES = Tiling::MAX_COPIES;
  const Linear p;
  const Weights<F> weights;
  const Tiling t;
  Rows &rows = Rows::of_block();
  const u32 matrix = blockIdx.z, block_panels = t.warps_across * t.warp_panels;
  const u32 block_eights = p.warps / t.warps_across * t.warp_eights, block_rows = 8 * block_eights;
  const u32 weight_pieces = block_panels * F::PIECES, stage_pieces = weight_pieces + block_eights * p.terms;
  const u32 first_panel = warp() % t.warps_across * t.warp_panels, first_eight = warp() / t.warps_across * t.warp_eights;

  // The last block may reach beyond the matrix. It reads the last panel again, and drops those products.
  auto panel_at = [&](u32 in_block) {
    return weights.panel_at(matrix * p.panels + min(blockIdx.y * block_panels + in_block, p.panels - 1));
  };
  auto stage_of = [&](u32 slab) { return rows.memory_after() + slab % t.stages * stage_pieces * WARP + lane(); };
  // Copies go to the warps round-robin. For most rounds this folds to a constant.
  auto has_turn = [&](u32 turn, u32 count) {
    return turn * p.warps < count && ((turn + 1) * p.warps <= count || turn * p.warps + warp() < count);
  };

  ROLLED for (u32 skipped = blockIdx.x * block_rows; skipped < p.tokens * p.choices; skipped += gridDim.x * block_rows) {
    const u32 count = rows.gather(p, matrix, skipped, block_rows);
    if (!count) return;
    const char *pieces_from[COPIES], *packed_inputs[COPIES];
    UNROLLED for (u32 turn = 0; turn < COPIES; ++turn) {
      const u32 own = turn * p.warps + warp();
      pieces_from[turn] = weights.first_piece(panel_at(own / F::PIECES), own % F::PIECES);
      packed_inputs[turn] = rows.packed_input_at(p, own * 8 + quad(), count);
    }

    auto start_copies = [&](u32 slab) {
      if (slab < p.slabs) {
        uint4 *pieces_to = stage_of(slab) + warp() * WARP, *terms_to = stage_of(slab) + (weight_pieces + warp() * p.terms) * WARP;
        UNROLLED for (u32 turn = 0; turn < COPIES; ++turn) {
          if (has_turn(turn, weight_pieces)) start_copy(pieces_to + turn * p.warps * WARP, pieces_from[turn] + weights.slab_offset(slab));
          UNROLLED for (u32 term = 0; term < TERMS; ++term)
            if (term < p.terms && has_turn(turn, block_eights))
              start_copy(terms_to + turn * p.warps * p.terms * WARP + term * WARP, packed_inputs[turn] + p.term_at(slab, term));
        }
      }
      end_copy_group();
    };
    uint4 next_scales[PANELS];
    u32 next_zeros[PANELS];
    auto load_headers = [&](u32 slab) {
      UNROLLED for (u32 panel = 0; panel < PANELS; ++panel) {
        next_scales[panel] = weights.load_scales(panel_at(first_panel + panel), slab);
        next_zeros[panel] = weights.load_zeros(panel_at(first_panel + panel), slab);
      }
    };

    ROLLED for (u32 slab = 0; slab < t.stages - 1; ++slab) start_copies(slab);
    load_headers(0);
    float sums[PANELS][EIGHTS][8] = {};
    ROLLED for (u32 slab = 0; slab < p.slabs; ++slab) {
      t.stages == 3 ? wait_for_copies<1>() : wait_for_copies<2>();
      __syncthreads();  // this slab has arrived, and the place of the last one is free
      start_copies(slab + t.stages - 1);
      if (first_eight * 8 >= count) continue;

      const uint4 *own_pieces = stage_of(slab) + first_panel * F::PIECES * WARP;
      const uint4 *own_terms = stage_of(slab) + (weight_pieces + first_eight * p.terms) * WARP;
      Fragment<typename F::Half> fragments[PANELS];
      float scales[PANELS][4];
      UNROLLED for (u32 panel = 0; panel < PANELS; ++panel) {
        uint4 pieces[F::PIECES] = {};
        if (panel < t.warp_panels)
          UNROLLED for (u32 j = 0; j < F::PIECES; ++j) pieces[j] = own_pieces[(panel * F::PIECES + j) * WARP];
        fragments[panel] = weights.unpack(pieces, next_zeros[panel]);
        UNROLLED for (u32 column = 0; column < 4; ++column) scales[panel][column] = weights.scale_of(next_scales[panel], column);
      }
      load_headers(min(slab + 1, p.slabs - 1));
      UNROLLED for (u32 eight = 0; eight < EIGHTS; ++eight) {
        if (eight >= t.warp_eights) continue;
        uint4 terms[TERMS] = {};
        UNROLLED for (u32 term = 0; term < TERMS; ++term)
          if (term < p.terms) terms[term] = own_terms[(eight * p.terms + term) * WARP];
        UNROLLED for (u32 panel = 0; panel < PANELS; ++panel)
          if (panel < t.warp_panels) add_products<F>(sums[panel][eight], fragments[panel], scales[panel], terms, p.terms);
      }
    }

    // Through the ring's memory, so that a lane has a column and one copy of the epilogue serves all rows.
    __syncthreads();
    float *own_sums = (float *)rows.memory_after() + warp() * t.warp_panels * t.warp_eights * 8 * SUMS_STRIDE;
    UNROLLED for (u32 panel = 0; panel < PANELS; ++panel)
      UNROLLED for (u32 eight = 0; eight < EIGHTS; ++eight)
        if (panel < t.warp_panels && eight < t.warp_eights)
          store_sums(own_sums + (panel * t.warp_eights + eight) * 8 * SUMS_STRIDE, sums[panel][eight]);
    __syncwarp();
    ROLLED for (u32 part = 0; part < t.warp_panels * t.warp_eights; ++part) {
      const u32 panel = blockIdx.y * block_panels + first_panel + part / t.warp_eights;
      const u32 first_row = (first_eight + part % t.warp_eights) * 8;
      if (panel >= p.panels || first_row >= count) continue;
      u32 numbers[8];
      float products[8];
      UNROLLED for (u32 i = 0; i < 8; ++i) {
        numbers[i] = rows.numbers[first_row + i];
        products[i] = own_sums[(part * 8 + i) * SUMS_STRIDE + lane()] * rows.factors[first_row + i];
      }
      apply_epilogue(p, matrix, panel, numbers, products);
    }
    if (count < block_rows) return;
  }
}

FOR_EACH_FORMAT(project_tile)
