// RUN: kvpass-opt %s --share-caches --share-caches --inject-rows --inject-kv-cache="context=100 rings" | FileCheck %s

// The second has another window, and the third other values, so each has a cache of its own.
// CHECK: "kvpass.write_cache"{{.*}}name = "cache.0"
// CHECK: %[[SECOND:[^ ]*]] = torch.operator "kvpass.write_cache"{{.*}}name = "cache.1"
// CHECK: "kvpass.write_cache"{{.*}}name = "cache.2"
// CHECK-NOT: "kvpass.write_cache"
// The last reads the second's, for the wanted rows alone.
// CHECK: %[[INDICES:[^ ]*]] = torch.aten.index_select %arg3, {{.*}}, %arg4
// CHECK: %[[SLOTS:[^ ]*]] = torch.aten.index_select %arg5, {{.*}}, %arg4
// CHECK: "kvpass.attention"({{.*}}, %[[INDICES]], %[[SLOTS]], %[[SECOND]]){{.*}}name = "cache.1"{{.*}}reads_layer = 1
!q = !torch.vtensor<[1,1,?,8],f32>
!list = !torch.vtensor<[?],si64>
func.func @four_layers(%q: !q, %k: !q, %v: !q, %indices: !list {kvpass.role = "indices"}) -> !q {
  %0 = torch.operator "kvpass.attention"(%q, %k, %v, %indices) {
      head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true, optional_operands = ["indices"]}
      : (!q, !q, !q, !list) -> !q
  %1 = torch.operator "kvpass.attention"(%0, %k, %v, %indices) {
      head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true, window = 8, optional_operands = ["indices"]}
      : (!q, !q, !q, !list) -> !q
  %2 = torch.operator "kvpass.attention"(%1, %k, %q, %indices) {
      head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true, optional_operands = ["indices"]}
      : (!q, !q, !q, !list) -> !q
  %3 = torch.operator "kvpass.attention"(%2, %k, %v, %indices) {
      head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true, window = 8, optional_operands = ["indices"]}
      : (!q, !q, !q, !list) -> !q
  return %3 : !q
}

// One that needs a wider cache cannot read the other's.
// RUN: sed 's/%%3 = \(.*\){$/%%3 = \1{cache_dtype = "f32",/' %s | kvpass-opt --share-caches | not grep reads_layer
