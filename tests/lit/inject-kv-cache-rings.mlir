// RUN: kvpass-opt %s --inject-kv-cache="context=1000 rings" | FileCheck %s
// RUN: kvpass-opt %s --inject-kv-cache=context=1000 | FileCheck %s --check-prefix=WHOLE
// RUN: kvpass-opt %s --inject-kv-cache="context=1000 rings" --lower-attention | FileCheck %s --check-prefix=LOWERED
// RUN: kvpass-opt %s --inject-kv-cache="context=100 rings" --lower-attention | FileCheck %s --check-prefix=SHORT

// Each window has a pool of its own.
// CHECK: pools = [{page_tokens = 64 : i64, window = 8 : i64}, {page_tokens = 64 : i64, window = 90 : i64}]
// CHECK: "kvpass.write_cache"{{.*}} name = "cache.0", value_width = 8 : i64, window = 8 : i64}
// CHECK: "kvpass.write_cache"{{.*}} name = "cache.1", value_width = 8 : i64, window = 90 : i64}
// WHOLE: pools = [{page_tokens = 64 : i64, window = 0 : i64}]
// WHOLE-NOT: "kvpass.write_cache"{{.*}}window

// The 2 or 3 pages that a window can touch, and 8 for a call's new tokens; but never more than the context's.
// LOWERED: util.global.store %c10, @pages.count.0
// LOWERED: util.global.store %c11, @pages.count.1
// LOWERED: @cache.0.keys {{.*}} kvpass.cache_pool = 0 : i64} : tensor<?x64x1x8xf16>
// LOWERED: @cache.1.keys {{.*}} kvpass.cache_pool = 1 : i64} : tensor<?x64x1x8xf16>
// SHORT: util.global.store %c2, @pages.count.0
// SHORT: util.global.store %c2_0, @pages.count.1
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
