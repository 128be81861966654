// RUN: kvpass-opt %s --inject-kv-cache="context=100 rings" | FileCheck %s
// RUN: kvpass-opt %s --inject-kv-cache=context=100 | FileCheck %s --check-prefix=WHOLE
// RUN: kvpass-opt %s --inject-kv-cache="context=100 rings" --lower-attention | FileCheck %s --check-prefix=LOWERED

// The window of 8 and a slack of 16; but a window of 90 leaves no room to go round.
// CHECK: cache = {capacity = 24 : i64, dtype = "f16", name = "cache.0", ring = true,
// CHECK: cache = {capacity = 100 : i64, dtype = "f16", name = "cache.1", slots
// WHOLE-NOT: ring = true
// LOWERED: util.global private mutable @cache.0.keys {{.*}} : tensor<24x1x8xf16>
!q = !torch.vtensor<[1,1,?,8],f32>
!list = !torch.vtensor<[?],si64>
func.func @two_windows(%q: !q, %indices: !list {kvpass.role = "indices"}) -> !q {
  %0 = torch.operator "kvpass.attention"(%q, %q, %q, %indices) {
      head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true, window = 8, optional_operands = ["indices"]}
      : (!q, !q, !q, !list) -> !q
  %1 = torch.operator "kvpass.attention"(%0, %0, %0, %indices) {
      head_map = [0], original_kv_heads = 1, scale = 0.5, causal = true, window = 90, optional_operands = ["indices"]}
      : (!q, !q, !q, !list) -> !q
  return %1 : !q
}
