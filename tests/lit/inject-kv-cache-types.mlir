// RUN: kvpass-opt %s --inject-kv-cache="context=100 kv-dtype=int8" | FileCheck %s
// RUN: kvpass-opt %s --inject-kv-cache=context=100 --lower-attention | FileCheck %s --check-prefix=LOWERED

// A layer's own type goes before the option.
// CHECK-NOT: cache_dtype
// CHECK: "kvpass.attention"{{.*}}cache = {dtype = "f32", {{.*}}name = "cache.0"
// CHECK-NOT: cache_dtype
// CHECK: "kvpass.attention"{{.*}}cache = {dtype = "int8", {{.*}}name = "cache.1"

// What f16 cannot hold is stored as a NaN.
// LOWERED-DAG: util.global private mutable @cache.0.keys {{.*}} : tensor<?x64x1x8xf32>
// LOWERED-DAG: util.global private mutable @cache.1.keys {{.*}} : tensor<?x64x1x8xf16>
// LOWERED-DAG: arith.constant 6.552000e+04 : f32
!q = !torch.vtensor<[1,1,?,8],f32>
!list = !torch.vtensor<[?],si64>
func.func @one_wide_layer(%q: !q, %indices: !list {kvpass.role = "indices"}) -> !q {
  %0 = torch.operator "kvpass.attention"(%q, %q, %q, %indices) {
      head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true, cache_dtype = "f32", optional_operands = ["indices"]}
      : (!q, !q, !q, !list) -> !q
  %1 = torch.operator "kvpass.attention"(%0, %0, %0, %indices) {
      head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true, optional_operands = ["indices"]}
      : (!q, !q, !q, !list) -> !q
  return %1 : !q
}
