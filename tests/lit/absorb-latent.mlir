// RUN: kvpass-opt %s --absorb-latent -o %t 2>&1 | FileCheck %s --check-prefix=LOG
// RUN: FileCheck %s --input-file %t
// RUN: kvpass-opt %t --absorb-latent | diff - %t
// RUN: kvpass-opt %t --inject-kv-cache=context=10 --offload-to-kernels 2>&1 | FileCheck %s --check-prefix=KERNELS

// LOG: absorb-latent: 1 of 3 attention blocks
// The queries' first 3 columns become the latent's 5, and the RoPE part's 2 follow.
// CHECK: torch.aten.matmul {{.*}} !torch.vtensor<[1,2,?,3],f32>, !torch.vtensor<[2,3,5],f32>
// CHECK: "kvpass.attention"(%{{[0-9]+}}, %[[KEY:[0-9]+]], %[[KEY]], %arg4) {{.*}}head_map = [0, 0], latent_width = 5
// CHECK-SAME: (!torch.vtensor<[1,2,?,7],f32>, !torch.vtensor<[1,1,?,7],f32>,
// CHECK: torch.aten.matmul {{.*}} !torch.vtensor<[1,2,?,5],f32>, !torch.vtensor<[2,5,4],f32>
// CHECK-NOT: latent_width
// Pages of 64 tokens of 7 elements, and the two projections by head.
// KERNELS: util.global private mutable @cache.0 {{.*}} : tensor<?x448xf16>
// KERNELS-COUNT-2: flow.dispatch @kernels::@expert_linear_
!x = !torch.vtensor<[1,?,5],f32>
!q = !torch.vtensor<[1,2,?,5],f32>
!k = !torch.vtensor<[1,2,?,3],f32>
!v = !torch.vtensor<[1,2,?,4],f32>
!kv = !torch.vtensor<[1,2,?,7],f32>
!rope = !torch.vtensor<[1,1,?,2],f32>
!ropes = !torch.vtensor<[1,2,?,2],f32>
!list = !torch.vtensor<[?],si64>
func.func @latent(%x: !x, %q: !q, %rope: !rope, %own_ropes: !ropes, %indices: !list {kvpass.role = "indices"}) -> (!v, !v, !v) {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %int-1 = torch.constant.int -1
  %int0 = torch.constant.int 0
  %int1 = torch.constant.int 1
  %int2 = torch.constant.int 2
  %int3 = torch.constant.int 3
  %int7 = torch.constant.int 7
  %latent = torch.aten.tanh %x : !x -> !x
  %weight = torch.operator "kvpass.parameter"() {key = "kv_b"} : () -> !torch.vtensor<[14,5],f32>
  %row = torch.aten.linear %latent, %weight, %none : !x, !torch.vtensor<[14,5],f32>, !torch.none -> !torch.vtensor<[1,?,14],f32>
  %shape = torch.prim.ListConstruct %int1, %int-1, %int2, %int7 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %split = torch.aten.view %row, %shape : !torch.vtensor<[1,?,14],f32>, !torch.list<int> -> !torch.vtensor<[1,?,2,7],f32>
  %swap = torch.prim.ListConstruct %int0, %int2, %int1, %int3 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %kv = torch.aten.permute %split, %swap : !torch.vtensor<[1,?,2,7],f32>, !torch.list<int> -> !kv
  %k = torch.aten.slice.Tensor %kv, %int3, %int0, %int3, %int1 : !kv, !torch.int, !torch.int, !torch.int, !torch.int -> !k
  %v = torch.aten.slice.Tensor %kv, %int3, %int3, %int7, %int1 : !kv, !torch.int, !torch.int, !torch.int, !torch.int -> !v
  %both = torch.prim.ListConstruct %int1, %int2, %int-1, %int2 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %ropes = torch.aten.expand %rope, %both, %false : !rope, !torch.list<int>, !torch.bool -> !ropes
  %parts = torch.prim.ListConstruct %k, %ropes : (!k, !ropes) -> !torch.list<vtensor>
  %key = torch.aten.cat %parts, %int3 : !torch.list<vtensor>, !torch.int -> !q
  %absorbed = torch.operator "kvpass.attention"(%q, %key, %v, %indices) {
      head_map = [0, 1], original_kv_heads = 2, scale = 0.5, causal = true, optional_operands = ["indices"]} : (!q, !q, !v, !list) -> !v

  // Each head has a RoPE part of its own.
  %own_parts = torch.prim.ListConstruct %k, %own_ropes : (!k, !ropes) -> !torch.list<vtensor>
  %own_key = torch.aten.cat %own_parts, %int3 : !torch.list<vtensor>, !torch.int -> !q
  %unshared = torch.operator "kvpass.attention"(%q, %own_key, %v, %indices) {
      head_map = [0, 1], original_kv_heads = 2, scale = 0.5, causal = true, optional_operands = ["indices"]} : (!q, !q, !v, !list) -> !v

  // The queries come from the same projection, as in a fused QKV.
  %fused = torch.operator "kvpass.attention"(%k, %k, %v, %indices) {
      head_map = [0, 1], original_kv_heads = 2, scale = 0.5, causal = true, optional_operands = ["indices"]} : (!k, !k, !v, !list) -> !v
  return %absorbed, %unshared, %fused : !v, !v, !v
}
