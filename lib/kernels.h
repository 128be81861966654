// The kernels that an IREE module calls.
//
// Each takes its buffers, then the token count, its workgroup, and its constants. The workgroups of one
// call may run in any order or at once, and any number of them gives the same result.
// python/kvpass/targets/kernels/abi.py mirrors these declarations.
#ifndef KVPASS_KERNELS_H
#define KVPASS_KERNELS_H

#include <stdint.h>

// IREE passes a buffer as its allocation and a byte offset.
#define BUFFER(name) char *name##_base, int64_t name##_offset
#define DATA(type, name) ((type *)(name##_base + name##_offset))
#define WORK int64_t tokens, int64_t workgroup, int64_t workgroups

// Work is divided best with this many workgroups for each worker. From 8, IREE hands them out in batches.
#define ROUNDS 7
#define ROUNDS_FOR_ONE_TOKEN 4

// Weights are cut into panels of this many output columns, [panel][depth][PANEL], and keys into blocks
// of this many tokens.
#define PANEL 32
#define MAX_HEAD_WIDTH 576

// BF16_PAIRS stores a panel's row as columns 0, 16, 1, 17, ...: one load then widens into two vectors
// with a shift and a mask. FP8 is E4M3.
enum element { F32, F16, BF16, BF16_PAIRS, INT8, INT4, FP8 };
// How inputs meet integer weights: as they are, or each group rounded to 16-bit integers, for x86's instructions that
// multiply pairs of those. FUSED_PAIRS needs VNNI.
enum products { FLOATS, PAIRS, FUSED_PAIRS };
enum norm { NO_NORM, RMS_NORM, LAYER_NORM };
enum activation { IDENTITY, SILU, GELU, GELU_TANH, RELU };

// A panel of INT8, INT4 or FP8 is `groups` groups of `group` rows, a multiple of MIN_GROUP up to MAX_GROUP:
//
//   scales [PANEL] of scale_type; if has_zeros, zeros [PANEL] of int8; 32-bit words [group * bits / 32][PANEL]
//
// A weight is scale * (code - zero), and INT4's zeros count sixteenths. A word holds one column's signed codes for
// consecutive rows: the even ones in its low half, and the odd ones in its high half. If `has_order`, the panels
// follow a uint32 for each row: the input's column that it meets. Rows that meet none below `depth` are padding.
//
// Other types have a `group` of 1, and `depth` groups.
#define MIN_GROUP 8
#define MAX_GROUP 256
#define WEIGHT_CONSTANTS                                                                                \
  int64_t weight_type, int64_t group, int64_t groups, int64_t scale_type, int64_t has_zeros, int64_t has_order, \
      int64_t products

// out[tokens][width] = activation(norm(input[tokens][depth]) x weight + bias) + residual
//
// `norm_weights` is the scale, followed for LAYER_NORM by the shift. `bias` is padded to whole panels.
// When `gated`, a panel holds 16 gate columns and their 16 up columns, and gives activation(gate) * up.
void kvpass_linear(BUFFER(input), BUFFER(norm_weights), BUFFER(weight), BUFFER(bias), BUFFER(residual),
                   BUFFER(out), WORK, int64_t depth, int64_t width, WEIGHT_CONSTANTS, int64_t norm,
                   int64_t has_bias, int64_t activation, int64_t gated, int64_t has_residual,
                   float epsilon);

// out[tokens][choices][width] = activation(input[tokens][input_rows][depth] x weight[expert] + bias[expert])
//
// `input_rows` is 1 or `choices`. The expert is experts[token][choice], or without `has_experts` the choice itself.
// Each of the `matrices` is laid out as for kvpass_linear, and is read only if it is chosen. A row whose expert
// is not one of them is left unwritten.
void kvpass_expert_linear(BUFFER(input), BUFFER(experts), BUFFER(weight), BUFFER(bias), BUFFER(out), WORK,
                          int64_t depth, int64_t width, WEIGHT_CONSTANTS, int64_t has_bias, int64_t activation,
                          int64_t gated, int64_t matrices, int64_t choices, int64_t input_rows, int64_t has_experts);

// out[token] = row ids[token] - first_id of a table packed like a weight, or zeros if it has no such row.
void kvpass_embedding(BUFFER(ids), BUFFER(weight), BUFFER(out), WORK, int64_t depth, int64_t first_id,
                      int64_t rows, WEIGHT_CONSTANTS);

// What the two attention kernels share.
//
// A row of `qkv` holds a token's query heads, key heads and value heads. Queries and keys are
// RMS-normalised if `has_norm`, by the two halves of `norm_weights`, and their first `rotary_width`
// elements are rotated by `cos` and `sin`, both [tokens][rotary_width].
//
// The cache is [page][kv head]{keys [block][key_width][PANEL], values [panel][page_rows][panel's columns]}; only the
// last panel may be short, and `page_rows` is PANEL times a power of two. It holds the tokens whose index %
// token_parts is token_part. A `latent` head's value is its key's first columns: neither `qkv` nor the cache
// holds it again.
//
// `table` is int32: the fields below, the pages of each of the `pools`, and [slots][pools][stride] page numbers.
// The cache has the pages of `pool`. A number beyond those is not written to, and reads as page 0.
enum table_field { TABLE_SLOTS, TABLE_CONTEXT, TABLE_STRIDE, TABLE_PAGE_COUNTS };

// In an INT8 cache, each PANEL columns of a key or value share a bf16 scale. The scales' bytes, low one first, are
// further columns of that key or value.
//
// A call of one token may divide its keys into as many as `parts` runs. If that is above 1, `partials` has room for
// query_heads * (1 + parts * (value_width + 2)) floats, which the first kernel prepares and the second uses up.
#define HEAD_BUFFERS \
  BUFFER(qkv), BUFFER(norm_weights), BUFFER(cos), BUFFER(sin), BUFFER(slots), BUFFER(indices), BUFFER(table), \
      BUFFER(cache), BUFFER(partials)
#define HEAD_CONSTANTS                                                                             \
  int64_t query_heads, int64_t kv_heads, int64_t key_width, int64_t value_width, int64_t has_norm, \
      int64_t rotary_width, int64_t cache_type, int64_t pool, int64_t pools, int64_t page_rows,    \
      int64_t token_part, int64_t token_parts, int64_t latent, int64_t parts

// Stores the new keys and values. A token whose slot or index is outside the table is left out.
void kvpass_write_cache(HEAD_BUFFERS, WORK, HEAD_CONSTANTS, float epsilon);

// out[tokens][query_heads][value_width]: each token attends to the cached tokens of its slot up to its
// own index. `head_map` never decreases. A `window` or `soft_cap` of 0 is none. With `has_lse`,
// lse[tokens][query_heads] is the scores' log-sum-exp. A token that sees nothing gets zeros and -FLT_MAX.
// `slopes` and `sinks` have an entry for each query head: what a score loses for each token of distance, and
// the score of one more key, whose value is zero.
void kvpass_attend(HEAD_BUFFERS, BUFFER(head_map), BUFFER(slopes), BUFFER(sinks), BUFFER(out), BUFFER(lse), WORK,
                   HEAD_CONSTANTS, int64_t window, int64_t has_slopes, int64_t has_sinks, int64_t has_lse,
                   float epsilon, float scale, float soft_cap);

#endif
