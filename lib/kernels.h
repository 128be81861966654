// What the kernels compute, and the layout of their data. Their parameters are declared once, in
// python/kvpass/targets/kernels/abi.py, from which the build makes abi.h.
//
// The workgroups of one call may run in any order or at once, and any number of them gives the same result.
#ifndef KVPASS_KERNELS_H
#define KVPASS_KERNELS_H

#include "abi.h"

// Weights are cut into panels of PANEL output columns: [matrix][panel][depth][PANEL].
//
// F32, F16 and BF16_PAIRS have a `group` of 1, and `depth` groups. BF16_PAIRS stores a panel's row as columns
// 0, 16, 1, 17, ...: one load then widens into two vectors with a shift and a mask.
//
// A panel of INT8, INT4, FP8 (E4M3) or FP4 (E2M1) is `groups` groups of `group` rows, a multiple of LINE_ROWS up to CHUNK_ROWS:
//
//   scales [PANEL] of scale_type; if has_zeros, zeros [PANEL] of int8; 32-bit words [group * bits / 32][PANEL]
//
// A weight is scale * (code - zero), and INT4's zeros count sixteenths. A word holds one column's signed codes for
// consecutive rows: the even ones in its low half, and the odd ones in its high half. If `has_order`, a matrix's panels
// follow a uint32 for each row: the input column that it multiplies. Rows with a column from `depth` on are padding.
// FP8 and FP4 have no zeros. Only they may have E8M0 scales: an f32's exponent field, so that 2^-127 counts as 0.
//
// BF12 is bf16, exactly, in 12 bits. bf12.h describes it.

// kvpass_linear:
//
//   out[tokens][choices][width] = activation(norm(input[tokens][input_rows][depth]) x weight[expert] + bias[expert])
//                                 + residual
//
// `input_rows` is 1 or `choices`. The expert is experts[token][choice], or without `experts` the choice itself. Each of
// the `matrices` is read only if it is chosen, and a row whose expert is not one of them is left unwritten.
// `norm_weights` is the scale, followed for NORM_LAYER by the shift. `bias` is padded to whole panels. When `gated`, a
// panel holds 16 gate columns and their 16 up columns, and gives activation(gate) * up.
//
// For more than one token, kvpass_pack_inputs must first fill `packed_inputs`, given the same parameters. pack_inputs.h has its layout.
// The instruction set must have the `dot`, and those in 8 bits need INT8, INT4 or FP4 weights in groups that are
// multiples of INT8_GROUP. A matrix of floats that has only one row of input multiplies it in f32, whatever the `dot`.

// kvpass_embedding: out[token] = row ids[token] - first_id of a table packed like a weight, or zeros if it has no such row.

// What the two attention kernels share.
//
// A row of `qkv` holds a token's query heads, key heads and value heads, or with `queries_only` just the first.
// Any `norm_weights` RMS-normalise each query, each key and, if `has_value_norm`, each value; they have a head's width
// for each, in that order. RoPE follows the norms, or precedes them if `norms_last`. It rotates `rotary_width` elements of
// each query and key, from `rotary_start` on, by `cos` and `sin`, both [tokens][rotary_width]. An element is paired with
// its neighbour if `interleaved`, and else with the one half that width away.
//
// The cache is [page][kv head]{keys [block][key_columns][PANEL], values [panel][page_rows][panel's columns]}; only the
// last panel may be short, and `page_rows` is PANEL times a power of two. It holds the tokens whose index %
// token_parts is token_part. A `latent` head's value is its key's first columns: neither `qkv` nor the cache
// holds it again, and `value_columns` is 0.
//
// In an INT8 cache, each PANEL columns of a key or value share a bf16 scale. The scales' bytes, low one first, are
// further columns of that key or value.
//
// `table` is int32: the fields below, the pages of each of the `pools`, and [slots][pools][stride] page numbers.
// The cache has the pages of `pool`. A number beyond those is not written to, and reads as page 0.
enum table_field { TABLE_SLOTS, TABLE_CONTEXT, TABLE_STRIDE, TABLE_PAGE_COUNTS };

// A call of a few tokens divides their keys into parts (split-KV), if it has `partials`. The first kernel prepares those, and the
// second leaves them ready for another call of itself.
//
// kvpass_write_cache stores the new keys and values. A token whose slot or index is outside the table is left out.
//
// kvpass_attend gives out[tokens][query_heads][value_width]: each token attends to the cached tokens of its slot up to
// its own index. `head_map` never decreases. A `window` or `soft_cap` of 0 is none, and a `chunked` window starts at
// a multiple of its length. Any lse[tokens][query_heads] gets
// the scores' log-sum-exp. A token that sees nothing gets zeros and -FLT_MAX. `slopes` and `sinks` have an entry for
// each query head: ALiBi's penalty for each token of distance, and the score of one more key, whose value is zero.
// With a `dot` of DOT_I16, long runs of tokens use that where their heads fit it.

// What the two recurrent kernels share. They take each slot's tokens in the order of the call.
//
// `state` has the pages of `pool`. A slot's entries for it in `table` are its running page, and then STATE_SNAPSHOTS
// pairs of a length and a page; a length of 0 ends them. A token of index 0 starts from zeros, one whose index is a
// listed length from that page, and any other from the running page. The state after a token goes to the running page,
// and to any page that is listed for the length so far. A token without a slot, an index or a running page gets zeros.
//
// kvpass_convolve: out[token][channel] = activation(bias + the sum over taps of weight[tap][channel] times the input
// (taps - 1 - tap) * dilation tokens earlier). A page is the last (taps - 1) * dilation rows of input, the oldest first.
//
// kvpass_scan: a page is [heads][key_width][value_width]. With a head's matrix S, for each token:
//
//   S = decay S;  S += key (beta (value - key S, if `is_delta`));  out = query S
//
// `decay` is [tokens][heads][decay_width]: one factor, or one for each row. `query` and `key` are
// [tokens][key_heads][key_width], and head h takes number (group_start + h) / group of them.

#endif
