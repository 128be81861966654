// RUN: kvpass-opt %s --inject-kv-cache="context=100 max-sequences=3 kv-dtype=bf16" \
// RUN:   --split-input-file --verify-diagnostics 2>%t | FileCheck %s
// RUN: FileCheck %s --check-prefix=LOG --input-file %t

// 3 slots x 2 pages x 64 tokens x 2 KV heads, not 4 query heads, x (8 + 8) x 2 bytes
// LOG: 1 caches, 24,576 bytes
// CHECK: kvpass.cache_sizes = {context = 100 : i64, pools = [{page_tokens = 64 : i64, window = 0 : i64}], slots = 3 : i64}
// CHECK-LABEL: @softmax_along_the_width
// CHECK-SAME: %arg4: !torch.vtensor<[?],si64> {kvpass.role = "slots"}
// CHECK: %[[WRITTEN:[0-9]+]] = torch.operator "kvpass.write_cache"(%arg3, %arg4, %arg1, %arg2)
// CHECK-SAME: cache = {dtype = "bf16", key_width = 8 : i64, kv_heads = 2 : i64, name = "cache.0", value_width = 8 : i64}
// CHECK: "kvpass.attention"(%arg0, %arg3, %arg4, %[[WRITTEN]])
// CHECK-SAME: cache = {dtype = "bf16", key_width = 8 : i64, kv_heads = 2 : i64, name = "cache.0", value_width = 8 : i64}
!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
!list = !torch.vtensor<[?],si64>
func.func @softmax_along_the_width(%q: !q, %k: !kv, %v: !kv, %indices: !list {kvpass.role = "indices"}) -> !q {
  %out = torch.operator "kvpass.attention"(%q, %k, %v, %indices) {
      head_map = [0, 0, 1, 1], original_kv_heads = 2, scale = 0.5, causal = true, optional_operands = ["indices"]}
      : (!q, !kv, !kv, !list) -> !q
  %none = torch.constant.none
  %int3 = torch.constant.int 3
  %result = torch.aten.softmax.int %out, %int3, %none : !q, !torch.int, !torch.none -> !q
  return %result : !q
}

// -----

!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
!list = !torch.vtensor<[?],si64>
func.func @softmax_along_the_tokens(%q: !q, %k: !kv, %v: !kv, %indices: !list {kvpass.role = "indices"}) -> !q {
  %out = torch.operator "kvpass.attention"(%q, %k, %v, %indices) {
      head_map = [0, 0, 1, 1], original_kv_heads = 2, scale = 0.5, causal = true, optional_operands = ["indices"]}
      : (!q, !kv, !kv, !list) -> !q
  %none = torch.constant.none
  %int2 = torch.constant.int 2
  // expected-error @below {{kvpass has no support for aten.softmax.int across tokens}}
  %result = torch.aten.softmax.int %out, %int2, %none : !q, !torch.int, !torch.none -> !q
  return %result : !q
}

// -----

!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
!list = !torch.vtensor<[?],si64>
func.func @scaled_by_the_length(%q: !q, %k: !kv, %v: !kv, %indices: !list {kvpass.role = "indices"}) -> !q {
  %out = torch.operator "kvpass.attention"(%q, %k, %v, %indices) {
      head_map = [0, 0, 1, 1], original_kv_heads = 2, scale = 0.5, causal = true, optional_operands = ["indices"]}
      : (!q, !kv, !kv, !list) -> !q
  %int2 = torch.constant.int 2
  // expected-error @below {{kvpass has no support for aten.size.int of the token count}}
  %tokens = torch.aten.size.int %q, %int2 : !q, !torch.int -> !torch.int
  %result = torch.aten.mul.Scalar %out, %tokens : !q, !torch.int -> !q
  return %result : !q
}

// -----

!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
!list = !torch.vtensor<[?],si64>
func.func @view_across_the_tokens(%q: !q, %k: !kv, %v: !kv, %indices: !list {kvpass.role = "indices"}) -> !torch.vtensor<[1,?,32],f32> {
  %out = torch.operator "kvpass.attention"(%q, %k, %v, %indices) {
      head_map = [0, 0, 1, 1], original_kv_heads = 2, scale = 0.5, causal = true, optional_operands = ["indices"]}
      : (!q, !kv, !kv, !list) -> !q
  %int-1 = torch.constant.int -1
  %int1 = torch.constant.int 1
  %int32 = torch.constant.int 32
  %shape = torch.prim.ListConstruct %int1, %int-1, %int32 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  // expected-error @below {{kvpass has no support for aten.view across tokens}}
  %result = torch.aten.view %out, %shape : !q, !torch.list<int> -> !torch.vtensor<[1,?,32],f32>
  return %result : !torch.vtensor<[1,?,32],f32>
}

// -----

!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
!list = !torch.vtensor<[?],si64>
func.func @unknown_op(%q: !q, %k: !kv, %v: !kv, %indices: !list {kvpass.role = "indices"}) -> !q {
  %out = torch.operator "kvpass.attention"(%q, %k, %v, %indices) {
      head_map = [0, 0, 1, 1], original_kv_heads = 2, scale = 0.5, causal = true, optional_operands = ["indices"]}
      : (!q, !kv, !kv, !list) -> !q
  %none = torch.constant.none
  %int2 = torch.constant.int 2
  // expected-error @below {{kvpass has no support for aten.cumsum}}
  %result = torch.aten.cumsum %out, %int2, %none : !q, !torch.int, !torch.none -> !q
  return %result : !q
}

// -----

!q = !torch.vtensor<[1,4,?,8],f32>
!kv = !torch.vtensor<[1,2,?,8],f32>
func.func @not_yet_causal(%q: !q, %k: !kv, %v: !kv) -> !q {
  // expected-error @below {{run inject-causal-mask first}}
  %out = torch.operator "kvpass.attention"(%q, %k, %v) {
      head_map = [0, 0, 1, 1], original_kv_heads = 2, scale = 0.5}
      : (!q, !kv, !kv) -> !q
  return %out : !q
}

// -----

// expected-error @below {{run raise-attention first}}
module {
}
