// Looks a token up in a 16-bit table that is packed like a projection's weight. A block takes one token.
#include "slabs.cuh"

struct Embedding {
  BUFFER(const u64, ids);
  BUFFER(float, out);
  CONSTANT(depth);
  CONSTANT(first_id);
  CONSTANT(rows);
};

KERNEL embedding() {
  const Embedding p;
  const Weights<Format<Fp16, 16>> table;  // both 16-bit types have one layout
  const u64 row = p.ids[blockIdx.x] - p.first_id;
  float *out = p.out + (u64)blockIdx.x * p.depth;
  for (u32 at = 2 * threadIdx.x; at < p.depth; at += 2 * blockDim.x) {
    const u32 column = row % PANEL, piece = at / SLAB * 4 + at % 8 / 4 * 2 + column % 4 / 2;
    const u32 word = (piece * WARP + column / 4 * 4 + at % SLAB / 8) * 4 + at % 4 + column % 2;
    const u32 pair = row < p.rows ? __ldg((const u32 *)table.panel_at(row / PANEL) + word) : 0;
    const float2 both = widen(pair, table.weight_type);
    out[at] = both.x;
    if (at + 1 < p.depth) out[at + 1] = both.y;
  }
}
